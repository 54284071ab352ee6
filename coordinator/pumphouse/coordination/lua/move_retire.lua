#!lua flags=allow-oom
-- The last step of a move, on the old group: leaves only a MOVED marker, which also stops a late
-- move_seed. Does nothing to a copy that is, or is about to become, later than `args.placement`.
local here = hash(keys.pipeline)
if not here.id or tonumber(here.moving_placement or here.placement) > args.placement then
  return '{}'
end

delete_pipeline()
redis.call('HSET', keys.pipeline, 'moved_id', here.id, 'placement', here.placement)
wake('')
return '{}'
