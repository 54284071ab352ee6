#!lua flags=no-writes
-- The pipelines on this group, with their placements and any move that is under way.
local pipelines = {}
for _, name in ipairs(args.names or redis.call('ZRANGE', prefix .. 'pipelines', 0, -1)) do
  local id, placement, moving_to = unpack(redis.call('HMGET',
    keys_of(prefix .. '{' .. name .. '}:').pipeline, 'id', 'placement', 'moving_to'))
  if id then
    pipelines[name] = {id = id, placement = tonumber(placement), moving_to = moving_to or nil}
  end
end
return cjson.encode({pipelines = pipelines})
