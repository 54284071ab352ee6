#!lua flags=allow-oom
-- Extends the live claim, and stores the owner's status if it gives one.
-- A late renewal counts: the epoch stands until somebody ends it.
local refused, lease = check_claim()
if refused then return refused end

extend(args.role, lease.channel, tonumber(lease.lease_ms))
if args.status then
  local key, status = keys.lease .. args.role, cjson.decode(args.status)
  redis.call('HSET', key, 'status', args.status)
  if not status.cut_off then
    redis.call('HDEL', key, 'cut_off')
  elseif redis.call('HSETNX', key, 'cut_off', 1) == 1 then
    wake('')
  end
  -- These two outlive the owner, since they matter most while there is none.
  if status.lag_seconds then
    redis.call('HSET', key, 'read_ms', now_ms - math.floor(status.lag_seconds * 1000))
  end
  if status.retained_bytes then redis.call('HSET', key, 'retained_bytes', status.retained_bytes) end
end
return '{}'
