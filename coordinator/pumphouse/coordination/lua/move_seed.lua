#!lua
-- Step 2 of a move. Runs on the new group.
-- Checks:  this group has not had this placement or a later one, and no other pipeline has the
--          name.
-- Changes: stores what move_freeze.lua returned. The outbox starts empty, as after a reset.
-- Returns: {} or {taken}.
local from, here = args.frozen.pipeline, hash(keys.pipeline)
local placement = tonumber(from.moving_placement)
if (here.id or here.moved_id) == from.id and tonumber(here.placement) >= placement then
  return '{}'
end
if here.id and here.id ~= from.id then return cjson.encode({taken = true}) end

delete_pipeline()
for _, entry in ipairs(cjson.decode(args.frozen.history)) do
  redis.call('XADD', keys.history, entry[1], unpack(entry[2]))
end
for role, lease in pairs(args.frozen.leases) do set_fields(keys.lease .. role, lease) end
for role, fields in pairs(args.frozen.checkpoints) do set_fields(keys.checkpoint .. role, fields) end
set_fields(keys.committed, args.frozen.committed)
set_fields(keys.applied, args.frozen.committed)
set_fields(keys.reports, args.frozen.reports)
redis.call('HSET', keys.tail, 'reset', 1, 'sequence', 0, 'bytes', 0, 'furthest', args.frozen.furthest)
for sink, state in pairs(args.frozen.detached or {}) do
  redis.call('HSET', keys.detached, sink, state)
  redis.call('HSET', outbox_of(keys, sink).tail, 'furthest', args.frozen.furthest)
  reset_outbox(outbox_of(keys, sink))
end
redis.call('HSET', keys.pipeline, 'id', from.id, 'placement', placement, 'spec', from.spec,
  'limit', from.limit, 'sync', from.sync, 'excluded', from.excluded or '')
set_fields(keys.pipeline, {revision = from.revision, reviewed = from.reviewed, addresses = from.addresses})
redis.call('ZADD', prefix .. 'pipelines', 0, args.pipeline)
wake('')
return '{}'
