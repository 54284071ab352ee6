#!lua flags=allow-oom
-- Records `args.worker`, if given, and returns the workers that have both their presence and
-- a fresh heartbeat. One of the two is not enough: a frozen worker stays subscribed.
local key = prefix .. 'workers'
local live = {}
for id, stored in pairs(hash(key)) do
  local worker = cjson.decode(stored)
  if worker.expires_ms <= now_ms then
    redis.call('HDEL', key, id)
  elseif present(worker.channel) then
    live[id] = worker
  end
end

local me = args.worker
if me then
  if live[me.id] and live[me.id].channel ~= me.channel then return cjson.encode({taken = true}) end
  me.expires_ms = now_ms + args.lease_ms
  redis.call('HSET', key, me.id, cjson.encode(me))
  live[me.id] = present(me.channel) and me or nil
end
return cjson.encode({workers = live})
