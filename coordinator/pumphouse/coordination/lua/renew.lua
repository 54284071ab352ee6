#!lua flags=allow-oom
-- Extends a lease, and stores the owner's status if it gives one.
-- Checks:  the caller holds the claim. A late renewal counts, since an epoch lasts until somebody
--          ends it.
-- Changes: the lease's expiry, progress and status. Wakes the workers when the owner first reports
--          that it is cut off.
-- Returns: {}, or a refusal.
local refused, lease = check_claim()
if refused then return refused end

local key = keys.lease .. args.role
if args.progress and args.progress ~= lease.progress then
  lease.progress = args.progress
  redis.call('HSET', key, 'progress', args.progress)
end
-- A lease that open.lua has extended returns to its normal length once there is progress, and
-- renewals have been on time for a while.
local PUNCTUAL_PERIODS = 20
if lease.extension then
  if now_ms > lease.expires_ms - period_ms(lease) + lease.lease_ms then
    redis.call('HSET', key, 'late_ms', now_ms)
  elseif lease.progress ~= lease.expired_progress
    and now_ms > lease.late_ms + PUNCTUAL_PERIODS * lease.lease_ms then
    lease.extension = nil
    redis.call('HDEL', key, 'extension')
  end
end

extend(args.role, lease.channel, period_ms(lease))
if args.status then
  local status = cjson.decode(args.status)
  redis.call('HSET', key, 'status', args.status)
  if not status.cut_off then
    redis.call('HDEL', key, 'cut_off')
  elseif redis.call('HSETNX', key, 'cut_off', 1) == 1 then
    wake('')
  end
  -- The rest outlives the owner, since it matters most while there is none.
  if status.lag_seconds then
    redis.call('HSET', key, 'read_ms', now_ms - math.floor(status.lag_seconds * 1000))
  end
  if status.state == 'running' then redis.call('HDEL', key, 'failing_ms') end
  if status.error then
    redis.call('HSETNX', key, 'failing_ms', now_ms)
    redis.call('HSET', key, 'error', status.error, 'error_code', status.error_code or '', 'error_ms', now_ms)
  end
  if status.retention_window_seconds then
    redis.call('HSET', key, 'retention_window_seconds', status.retention_window_seconds)
  end
end
return '{}'
