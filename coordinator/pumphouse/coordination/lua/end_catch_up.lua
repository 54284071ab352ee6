#!lua flags=allow-oom
-- Ends a detached sink's own capture, in the way that `args.outcome` names:
--   rejoin   attaches the sink, if the main outbox has all that comes after its checkpoint
--   rewind   attaches it, and has the main capture read again from the oldest checkpoint
--   skip     attaches it without the changes in between, since it is to be backfilled
--   stop     leaves it detached, with `args.gap` if that is given
-- Checks:  the caller holds the claim of that capture.
-- Changes: ends the epoch and removes the partition, unless it is too early for that outcome.
-- Returns: {ended}, or a refusal.
local STAY_MS = 60000
local key = keys.lease .. args.role
if redis.call('HGET', key, 'completed') == args.nonce then return cjson.encode({ended = true}) end
local refused, lease = check_claim()
if refused then return refused end

local sink, main = args.role:match('^catchup/(.*)'), outbox_of(keys)
local delivery, tail = keys.lease .. 'delivery/' .. sink, hash(main.tail)
local committed = redis.call('HGET', keys.committed, sink)
if args.outcome == 'rejoin' then
  local first = redis.call('ZRANGE', main.index, 0, 0)[1]
  local earliest = first and index_entry(first).through or tail.position
  if not earliest or tail.wanted or before(committed, earliest) then return '{}' end
elseif args.outcome == 'rewind' then
  if args.must_stay then
    -- That holds the others up, so a sink that makes no progress waits longer and longer for it.
    local last = hash(delivery)
    local is_stuck = last.rewound_from == committed
    if is_stuck and now_ms < tonumber(last.rewind_after_ms) then return '{}' end
    local wait_ms = is_stuck and math.min(2 * last.rewind_wait_ms, 16 * STAY_MS) or STAY_MS
    redis.call('HSET', delivery, 'stay_until_ms', now_ms + STAY_MS, 'rewound_from', committed,
      'rewind_wait_ms', wait_ms, 'rewind_after_ms', now_ms + wait_ms)
  end
  redis.call('HSET', main.tail, 'wanted', 1)
elseif args.outcome == 'skip' then
  if not tail.boundary or not before(committed, tail.boundary) then return '{}' end
  -- It counts as a new sink, which begins wherever the main outbox does.
  redis.call('HSET', delivery, 'skipped_from', committed, 'origin', cjson.encode({tail.boundary, tail.resume}))
  redis.call('HSET', keys.committed, sink, '')
elseif args.gap then
  set_gap(sink, args.gap)
end

if args.outcome == 'stop' then
  -- A sink that fails to write must first get past the batches that it has.
  stop_catch_up(sink, args.cause, not args.gap)
  redis.call('HSET', outbox_of(keys, sink).tail, 'stopped_at', committed)
else
  attach(sink, args.cause)
  record('delivery/' .. sink, redis.call('HGET', delivery, 'epoch'), 'rejoined', lease.owner, args.cause)
end
redis.call('HSET', key, 'completed', args.nonce)
return cjson.encode({ended = true})
