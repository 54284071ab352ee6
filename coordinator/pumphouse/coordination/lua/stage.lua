#!lua
-- Appends the payload to the outbox as the batch (after, through]. It is the only call of an owner
-- that a full Redis refuses.
-- Checks:  the caller holds the claim, the batch continues the tail, and the outbox and Redis have
--          room.
-- Changes: the caller's outbox, its index and its tail. The main capture also adds to its totals,
--          and publishes the batch if anybody listens.
-- Returns: {outcome}, which is staged, full or broken, or a refusal.
local refused = check_claim()
if refused then return refused end

local outbox = outbox_written_by(args.role)
local tail = hash(outbox.tail)
if tail.position == args.through then return cjson.encode({outcome = 'staged'}) end
-- No tail, for a session that has staged, is a rollback. This batch must not pass for a first one.
if (tail.position or args.continuing) and tail.position ~= args.after then
  return cjson.encode({outcome = 'broken'})
end
local held, limit = tonumber(tail.bytes), tonumber(redis.call('HGET', keys.pipeline, 'limit'))
if held > 0 and held + args.bytes > limit then return cjson.encode({outcome = 'full'}) end
-- All outboxes together leave a fifth of maxmemory for the leases and for other users.
local memory = redis.call('INFO', 'memory')
-- Some managed services leave these out.
local most = tonumber(memory:match('\nmaxmemory:(%d+)') or 0)
local used = tonumber(memory:match('\nused_memory:(%d+)') or 0)
if held > 0 and most > 0 and used + args.bytes > most * 0.8 then
  return cjson.encode({outcome = 'full'})
end

local is_new = before(furthest_staged(outbox), args.through)
-- Number 1 tells a sink that the source has nothing earlier, so no other batch may have it.
local sequence = math.max(tail.sequence + 1, args.earliest and 1 or 2)
local id = tail.reset .. '-' .. sequence
redis.call('XADD', outbox.stream, id, 'batch', ARGV[3])
redis.call('ZADD', outbox.index, 0,
  table.concat({args.through, id, args.bytes, now_ms - args.age_ms}, ' '))
redis.call('HSET', outbox.tail, 'sequence', sequence, 'bytes', held + args.bytes,
  'position', args.through)
if tail.run ~= run_id() then redis.call('HSET', outbox.tail, 'run', run_id(), 'run_after', args.after) end
if args.boundary then redis.call('HSET', outbox.tail, 'boundary', args.boundary, 'resume', args.resume) end
if outbox.sink then return cjson.encode({outcome = 'staged'}) end

local lease = keys.lease .. args.role
if not is_new then
  redis.call('HINCRBY', lease, 'total_replayed', args.changes)
elseif args.changes + args.rows > 0 then
  local totals = {changes = args.changes, rows_copied = args.rows, batches = 1, bytes = args.bytes}
  for name, more in pairs(totals) do redis.call('HINCRBY', lease, 'total_' .. name, more) end
  if args.changes > 0 then redis.call('HSET', lease, 'changed_ms', now_ms - args.age_ms) end
end
local listeners = KEYS[1] .. 'passing'
if present(listeners) then redis.call('PUBLISH', listeners, ARGV[3]) end
return cjson.encode({outcome = 'staged'})
