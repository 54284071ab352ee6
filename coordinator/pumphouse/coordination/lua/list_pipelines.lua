#!lua flags=no-writes
-- Lists the pipelines on this group, or those of them in `args.names`.
-- Checks:  nothing.
-- Changes: nothing.
-- Returns: {pipelines}: each one's id and placement, and the target of any move under way.
local pipelines = {}
for _, name in ipairs(args.names or redis.call('ZRANGE', prefix .. 'pipelines', 0, -1)) do
  local id, placement, moving_to = unpack(redis.call('HMGET',
    keys_of(prefix .. '{' .. name .. '}:').pipeline, 'id', 'placement', 'moving_to'))
  if id then
    pipelines[name] = {id = id, placement = tonumber(placement), moving_to = moving_to or nil}
  end
end
return cjson.encode({pipelines = pipelines})
