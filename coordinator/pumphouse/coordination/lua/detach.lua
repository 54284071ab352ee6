#!lua flags=allow-oom
-- Detaches the sinks in `args.causes`, so that they no longer count for the main outbox.
-- Checks:  the caller holds the claim of the main capture. One sink always stays attached.
-- Changes: marks each sink as detached, and trims the main outbox.
-- Returns: {detached}, with each of those sinks that is now detached, or a refusal.
local refused, lease = check_claim()
if refused then return refused end

local main, done = outbox_of(keys), {}
for sink, cause in pairs(args.causes) do
  local stored = redis.call('HGET', keys.detached, sink)
  local attached = redis.call('HLEN', keys.committed) - redis.call('HLEN', keys.detached)
  local applied, key = redis.call('HGET', keys.applied, sink), keys.lease .. 'delivery/' .. sink
  if applied and not stored and attached > 1 then
    stored = cjson.encode({since_ms = now_ms, cause = cause})
    redis.call('HSET', keys.detached, sink, stored)
    local waiting = applied ~= '' and members_after(main, applied, 1)[1]
    if waiting then redis.call('HSET', key, 'behind_ms', index_entry(waiting).born_ms) end
    if args.origin then redis.call('HSETNX', key, 'origin', args.origin) end
    redis.call('HDEL', key, 'skipped_from', 'stay_until_ms')
    local own = outbox_of(keys, sink)
    redis.call('HSET', own.tail, 'furthest', later(furthest_staged(own), furthest_staged(main)))
    reset_outbox(own)
    record('delivery/' .. sink, redis.call('HGET', key, 'epoch'), 'detached', lease.owner, cause)
  end
  done[sink] = stored and true or nil
end
trim(main)
return cjson.encode({detached = done})
