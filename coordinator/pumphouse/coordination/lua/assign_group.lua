#!lua flags=allow-oom
-- On the home group: records where a pipeline lives, unless a later placement is known.
-- Returns what is recorded now.
local key = args.topology
local known = redis.call('HGET', key, args.name)
if not known or tonumber(known:match('%d+$')) < args.placement then
  known = args.group .. ' ' .. args.placement
  redis.call('HSET', key, args.name, known)
end
return cjson.encode({entry = known})
