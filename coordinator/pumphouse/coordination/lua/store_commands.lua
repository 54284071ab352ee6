#!lua flags=allow-oom
-- Adds an operator's commands to the checkpoint that Redis keeps for a sink.
-- Checks:  the partition exists, and the pipeline is not being moved.
-- Changes: the sink's checkpoint hash.
-- Returns: {}, {missing} or {moving}.
if redis.call('HEXISTS', keys.lease .. args.role, 'digest') == 0 then return cjson.encode({missing = true}) end
if redis.call('HEXISTS', keys.pipeline, 'moving_to') == 1 then return cjson.encode({moving = true}) end
set_fields(keys.checkpoint .. args.role, args.fields)
return '{}'
