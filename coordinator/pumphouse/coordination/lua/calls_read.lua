#!lua flags=no-writes
-- Reads a function's queue.
-- Checks:  nothing.
-- Changes: nothing.
-- Returns: a list, not JSON: the calls with `args.keys`, the failed calls, or the oldest calls of
--          `args.shard`. With none of these, the totals: pending, failed and the last receipt.
if args.keys or args.failed then
  return call_with_all('HMGET', keys.calls, args.keys or redis.call('SMEMBERS', keys.failed))
end
if not args.shard then
  local totals = hash(keys.queue)
  return {tonumber(totals.pending or 0), redis.call('SCARD', keys.failed), tonumber(totals.number or 0)}
end
local oldest_keys = redis.call('ZRANGE', keys.shard .. args.shard, 0, args.limit - 1)
if tonumber(redis.call('HGET', keys.queue, 'bytes') or 0) <= args.most_bytes then
  return call_with_all('HMGET', keys.calls, oldest_keys)
end
local records, bytes = {}, 0
for index, key in ipairs(oldest_keys) do
  records[index] = redis.call('HGET', keys.calls, key)
  bytes = bytes + #records[index]
  if bytes > args.most_bytes then break end
end
return records
