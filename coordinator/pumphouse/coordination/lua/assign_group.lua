#!lua flags=allow-oom
-- Records which group a pipeline lives on. Runs on the home group.
-- Checks:  no equal or later placement is recorded.
-- Changes: the pipeline's entry in the topology.
-- Returns: {entry}, as it is recorded now.
local key = args.topology
local known = redis.call('HGET', key, args.name)
if not known or tonumber(known:match('%d+$')) < args.placement then
  known = args.group .. ' ' .. args.placement
  redis.call('HSET', key, args.name, known)
end
return cjson.encode({entry = known})
