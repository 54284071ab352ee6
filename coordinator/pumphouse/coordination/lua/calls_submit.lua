#!lua
-- Queues calls. The payload has {key, shard, mark, record, bytes} for each.
-- Checks:  the queue is still `args.queue`, and is within its limits. A call is skipped if it is
--          known already, or if its mark has been released.
-- Changes: adds the calls, updates the totals, and wakes each shard that had none.
-- Returns: {receipt}, {} if the queue is full, or {missing}.
if redis.call('HGET', keys.pipeline, 'queue') ~= args.queue then return cjson.encode({missing = true}) end
local calls, totals = cmsgpack.unpack(ARGV[3]), hash(keys.queue)
local known, floor = call_with_all('HMGET', keys.calls, firsts(calls)), totals.floor or ''
local number, count, bytes, records, shards = tonumber(totals.number or 0), 0, 0, {}, {}
for index, call in ipairs(calls) do
  -- Marks are digits and lower-case letters, which every locale sorts alike.
  if not known[index] and (call[3] == '' or call[3] > floor) then
    count, bytes = count + 1, bytes + call[5]
    shards[call[2]] = shards[call[2]] or {}
    push(shards[call[2]], string.format('%d', number + count), call[1])
    push(records, call[1], call[4])
  end
end
if count == 0 then return cjson.encode({receipt = number}) end
if tonumber(totals.pending or 0) >= args.most_calls or tonumber(totals.bytes or 0) >= args.most_bytes
  or redis.call('SCARD', keys.failed) >= args.most_failed or tonumber(totals.kept or 0) >= args.most_kept then
  return '{}'
end

call_with_all('HSET', keys.calls, records)
for shard, members in pairs(shards) do
  if redis.call('EXISTS', keys.shard .. shard) == 0 then wake(args.pipeline .. '/shard/' .. shard) end
  call_with_all('ZADD', keys.shard .. shard, members)
end
redis.call('HINCRBY', keys.queue, 'pending', count)
redis.call('HINCRBY', keys.queue, 'bytes', bytes)
return cjson.encode({receipt = redis.call('HINCRBY', keys.queue, 'number', count)})
