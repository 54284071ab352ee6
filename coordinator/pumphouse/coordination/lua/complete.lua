#!lua flags=allow-oom
-- Gives a partition up.
-- Checks:  the caller holds the claim, or has completed already.
-- Changes: ends the epoch, which wakes the workers.
-- Returns: {}, or a refusal.
local key = keys.lease .. args.role
if redis.call('HGET', key, 'completed') == args.nonce then return '{}' end
local refused = check_claim()
if refused then return refused end

end_epoch(args.role, args.cause)
redis.call('HSET', key, 'completed', args.nonce)
return '{}'
