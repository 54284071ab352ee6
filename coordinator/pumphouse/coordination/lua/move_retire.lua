#!lua flags=allow-oom
-- The last step of a move. Runs on the old group.
-- Checks:  the copy here is not, and is not about to become, later than `args.placement`.
-- Changes: replaces the pipeline with a MOVED marker, which also stops a late move_seed.lua.
-- Returns: {}.
local here = hash(keys.pipeline)
if not here.id or tonumber(here.moving_placement or here.placement) > args.placement then
  return '{}'
end

delete_pipeline()
redis.call('HSET', keys.pipeline, 'moved_id', here.id, 'placement', here.placement)
wake('')
return '{}'
