#!lua flags=allow-oom
-- Step 1 of moving a pipeline to another group. Runs on the old group.
-- Checks:  the pipeline has the given id and placement, and there is a target.
-- Changes: ends every epoch, and marks the pipeline as moving, which refuses claims. Naming another
--          target takes a higher placement, since the first target may have been seeded.
-- Returns: the pipeline's state for move_seed.lua, or {stale}.
local pipeline = hash(keys.pipeline)
if pipeline.id ~= args.id or tonumber(pipeline.placement) ~= args.placement then
  return cjson.encode({stale = true})
end

local roles = roles_of(keys)
local target = args.target or pipeline.moving_to
if not target then return cjson.encode({stale = true}) end
if target ~= pipeline.moving_to then
  for _, role in ipairs(roles) do end_epoch(role, 'the pipeline moved to group ' .. target) end
  stop_every_catch_up('the pipeline moved to group ' .. target)
  redis.call('HSET', keys.pipeline, 'moving_to', target,
    'moving_placement', (pipeline.moving_placement or pipeline.placement) + 1)
end

local leases, checkpoints = {}, {}
for _, role in ipairs(roles) do
  leases[role], checkpoints[role] = hash(keys.lease .. role), hash(keys.checkpoint .. role)
end
local furthest = furthest_staged(outbox_of(keys))
for _, sink in ipairs(redis.call('HKEYS', keys.detached)) do
  furthest = later(furthest, furthest_staged(outbox_of(keys, sink)))
end
return cjson.encode({
  pipeline = hash(keys.pipeline),
  leases = leases,
  checkpoints = checkpoints,
  committed = hash(keys.committed),
  reports = hash(keys.reports),
  detached = hash(keys.detached),
  furthest = furthest,
  history = cjson.encode(redis.call('XRANGE', keys.history, '-', '+')),
})
