#!lua flags=allow-oom
-- Ends the epoch of an owner whose sink holds a later fencing token than its own.
-- Checks:  the caller holds the claim, and this does not keep happening, which would mean that two
--          clusters feed the sink.
-- Changes: ends the epoch. The next one is above `args.seen`, if that is given.
-- Returns: {}, {contested} or a refusal.
local MAX_ATTEMPTS, WINDOW_MS = 5, 60000
local refused, lease = check_claim()
if refused then return refused end

local recent = now_ms - tonumber(lease.bid_ms or 0) < WINDOW_MS and tonumber(lease.bids) or 0
if recent >= MAX_ATTEMPTS then return cjson.encode({contested = true}) end
end_epoch(args.role, args.cause)
redis.call('HSET', keys.lease .. args.role, 'epoch', math.max(args.epoch, args.seen or 0) + 1,
  'bids', recent + 1, 'bid_ms', now_ms)
return '{}'
