#!lua flags=allow-oom
-- Starts a session, without taking the lease. This is where a takeover ends the old owner's epoch.
-- Checks:  the partition is on this group, and is not frozen or moving.
-- Changes: if the lease is forfeit, ends its epoch, marks its owner for probation, and may lengthen
--          later leases.
-- Returns: {id, placement, epoch}, which the session sends with every later call, or a refusal.
local pipeline = hash(keys.pipeline)
local key = keys.lease .. args.role
local lease = hash(key)
local name = args.pipeline .. '/' .. args.role
if not pipeline.id or not lease.digest then return moved(name .. ' is not on this group.') end
if lease.frozen or pipeline.moving_to then return frozen(name .. ' is frozen.') end

-- Work that holds up a whole process, such as one huge row, would cost each owner its lease in
-- turn. So the lease doubles whenever two expiries have no progress between them.
local MAX_EXTENSION = 64
local REMEMBERED_PERIODS = 100
local function note_expiry()
  -- A pump that is paused or in trouble makes no progress whatever its lease is.
  local status = cjson.decode(lease.status or '{}')
  local is_stopped = lease.paused or (status.error and status.error_code ~= 'stalled')
  if not lease.progress or is_stopped then return end
  local is_recent = lease.late_ms and now_ms < lease.late_ms + REMEMBERED_PERIODS * period_ms(lease)
  if is_recent and lease.progress == lease.expired_progress then
    redis.call('HSET', key, 'extension', math.min(2 * (lease.extension or 1), MAX_EXTENSION))
  end
  redis.call('HSET', key, 'expired_progress', lease.progress, 'late_ms', now_ms)
end

if lease.owner and lease.run ~= run_id() then note_run() end
local cause = forfeit(lease)
if cause then
  if lease.run == run_id() and lease.channel ~= '' then
    if present(lease.channel) then note_expiry() end
    -- If that process comes back, heartbeat.lua puts it on probation.
    redis.call('HSET', probation_key(lease.channel), 'lost', 1)
    redis.call('PEXPIRE', probation_key(lease.channel), PROBATION_KEPT_MS)
  end
  end_epoch(args.role, cause)
end
return cjson.encode({
  id = pipeline.id,
  placement = tonumber(pipeline.placement),
  epoch = tonumber(redis.call('HGET', key, 'epoch')),
})
