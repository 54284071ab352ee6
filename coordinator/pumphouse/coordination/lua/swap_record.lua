#!lua flags=allow-oom
-- Replaces a service's opaque record, as a compare-and-swap.
-- Checks:  the record is still `args.expected`. A caller that is a session holds the claim.
-- Changes: the record. A change by anybody but the owner wakes the owner.
-- Returns: {}, {changed} or a refusal.
local refused = args.role and check_claim()
if refused then return refused end
local id, stored = unpack(redis.call('HMGET', keys.pipeline, 'id', 'record'))
if stored == args.record then return '{}' end
if not id or (stored or '') ~= args.expected then return cjson.encode({changed = true}) end
redis.call('HSET', keys.pipeline, 'record', args.record)
if not args.role then wake(args.pipeline .. '/shard/0') end
return '{}'
