#!lua flags=allow-oom
-- An operator's action on one partition. None of them can write as its owner.
local key = keys.lease .. args.role
local lease = hash(key)
if not lease.digest then return cjson.encode({missing = true}) end

if args.action == 'pause' then
  redis.call('HSET', key, 'paused', 1)
elseif args.action == 'resume' then
  redis.call('HDEL', key, 'paused')
elseif args.action == 'freeze' and not lease.frozen then
  end_epoch(args.role, args.cause)
  redis.call('HSET', key, 'frozen', 1)
elseif args.action == 'thaw' then
  redis.call('HDEL', key, 'frozen')
elseif args.action == 'revoke' and tonumber(lease.epoch) == args.epoch then
  end_epoch(args.role, args.cause)
  redis.call('HDEL', key, 'bids', 'bid_ms')
end
wake('')
return '{}'
