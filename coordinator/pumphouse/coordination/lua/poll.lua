#!lua flags=allow-oom
-- Reads all that capture needs at one instant: above all, the sinks and their oldest checkpoint.
-- Checks:  the caller holds the claim.
-- Changes: nothing.
-- Returns: the fields of `OutboxState` in outbox.py, or a refusal.
local refused, lease = check_claim()
if refused then return refused end

local tail, committed = hash(keys.tail), hash(keys.committed)
local sync, limit = unpack(redis.call('HMGET', keys.pipeline, 'sync', 'limit'))
local resumes = {}
for sink in pairs(committed) do
  resumes[sink] = redis.call('HGET', keys.lease .. 'delivery/' .. sink, 'resume') or ''
end
return cjson.encode({
  unchecked_run = unchecked_run(lease),
  reset = tonumber(tail.reset),
  reset_wanted = tail.wanted ~= nil,
  tail = tail.position,
  boundary = tail.boundary,
  resume = tail.resume,
  resumes = resumes,
  origin = lease.origin,
  furthest = furthest_staged(),
  held_bytes = tonumber(tail.bytes),
  limit_bytes = tonumber(limit),
  sync = tonumber(sync),
  checkpoints = committed,
  oldest_checkpoint = oldest(committed),
  promoted = lease.promoted ~= nil,
  reports = hash(keys.reports),
})
