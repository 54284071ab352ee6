#!lua flags=allow-oom
-- Gives the partition up: the epoch rises and waiting workers are woken.
local key = keys.lease .. args.role
if redis.call('HGET', key, 'completed') == args.nonce then return '{}' end
local refused = check_claim()
if refused then return refused end

end_epoch(args.role, args.cause)
redis.call('HSET', key, 'completed', args.nonce)
return '{}'
