#!lua flags=allow-oom
-- Asks capture to reset the outbox, for a delivery that needs batches which are gone.
-- Checks:  the caller holds the claim. A request is ignored if it is against an older reset number,
--          or an outbox that the sink no longer reads.
-- Changes: marks a reset as wanted, and wakes capture. The sink's checkpoint counts again, if it had
--          skipped its backlog.
-- Returns: {}, or a refusal.
local refused = check_claim()
if refused then return refused end

local outbox = outbox_read_by(keys, args.role:match('^delivery/(.*)'))
local is_same_outbox = (outbox.sink ~= nil) == args.detached
if is_same_outbox and tonumber(redis.call('HGET', outbox.tail, 'reset')) == args.reset then
  redis.call('HSET', outbox.tail, 'wanted', 1)
  redis.call('HDEL', keys.lease .. args.role, 'skipped_from')
  wake_writer(outbox)
end
return '{}'
