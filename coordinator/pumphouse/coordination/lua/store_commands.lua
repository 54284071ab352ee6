#!lua flags=allow-oom
-- Adds an operator's commands to the checkpoint that Redis keeps for a sink, and deletes those in
-- `args.dropped`. A sink with a checkpoint store has commands here only while it is unreachable.
-- Checks:  the partition exists, and the pipeline is not being moved.
-- Changes: the sink's checkpoint hash.
-- Returns: {}, {missing} or {moving}.
if redis.call('HEXISTS', keys.lease .. args.role, 'digest') == 0 then return cjson.encode({missing = true}) end
if redis.call('HEXISTS', keys.pipeline, 'moving_to') == 1 then return cjson.encode({moving = true}) end
set_fields(keys.checkpoint .. args.role, args.fields)
for _, field in ipairs(args.dropped or {}) do redis.call('HDEL', keys.checkpoint .. args.role, field) end
return '{}'
