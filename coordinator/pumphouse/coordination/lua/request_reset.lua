#!lua flags=allow-oom
-- Asks capture to reset the outbox, for a delivery that needs batches which are gone.
-- Checks:  the caller holds the claim. A request against an older reset number is ignored.
-- Changes: marks a reset as wanted, and wakes capture.
-- Returns: {}, or a refusal.
local refused = check_claim()
if refused then return refused end

if tonumber(redis.call('HGET', keys.tail, 'reset')) == args.reset then
  redis.call('HSET', keys.tail, 'wanted', 1)
  wake(args.pipeline)
end
return '{}'
