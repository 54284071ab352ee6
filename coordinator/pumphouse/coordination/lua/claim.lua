#!lua flags=allow-oom
-- Takes the lease if the epoch still stands and has had no other claim.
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
