#!lua flags=allow-oom
-- Empties the outbox, so that capture reads again from the sinks' checkpoints.
-- Checks:  the caller holds the claim. Does nothing unless the outbox is still at reset number
--          `args.reset`.
-- Changes: drops every batch, raises the reset number, and sets each sink's applied position back
--          to its checkpoint.
-- Returns: {}, or a refusal.
local refused = check_claim()
if refused then return refused end
local outbox = outbox_written_by(args.role)
if tonumber(redis.call('HGET', outbox.tail, 'reset')) ~= args.reset then return '{}' end

reset_outbox(outbox)
return '{}'
