#!lua flags=allow-oom
-- Takes a partition's lease. In a takeover, this follows open.lua.
-- Checks:  the session's epoch is current, nobody else has claimed it, and the partition is not
--          pinned to another worker that can take it.
-- Changes: sets the lease's owner, nonce, presence channel and expiry, and adds to the history.
--          Drops a pin to a worker that cannot take the partition.
-- Returns: {spec, service, paused, reviewed, unchecked_run}, or a refusal.
local refused, lease = check_epoch()
if refused then return refused end
if lease.nonce and lease.nonce ~= args.nonce then
  return moved(lease.owner .. ' holds ' .. args.pipeline .. '/' .. args.role .. '.')
end

if not lease.nonce then
  local pin = pin_of(lease)
  if pin and pin ~= args.owner then
    local chosen = worker_record(pin)
    if alive(chosen) and not chosen.leaving and not chosen.drained then
      return moved(args.pipeline .. '/' .. args.role .. ' is kept for ' .. pin .. '.')
    end
    redis.call('HDEL', keys.lease .. args.role, 'pin', 'pin_until_ms')
  end
  redis.call('HSET', keys.lease .. args.role, 'owner', args.owner, 'nonce', args.nonce,
    'channel', args.channel, 'lease_ms', args.lease_ms)
  record(args.role, args.epoch, 'claimed', args.owner, lease.cause or 'it had no owner')
end
lease.lease_ms = args.lease_ms
extend(args.role, args.channel, period_ms(lease))
return cjson.encode({
  spec = redis.call('HGET', keys.pipeline, 'spec'),
  service = redis.call('HGET', keys.pipeline, 'service') or '',
  paused = lease.paused ~= nil,
  reviewed = redis.call('HGET', keys.pipeline, 'reviewed') or 'null',
  unchecked_run = unchecked_run(lease),
})
