#!lua flags=allow-oom
-- Stores the outcomes of a shard's calls. The payload has {key, queued, failed, mark, record,
-- bytes} for each.
-- Checks:  the caller holds the claim. A call that is no longer queued is skipped.
-- Changes: the calls' records, the shard's queue, the failed and ended sets, and the totals.
-- Returns: {}, or a refusal.
local refused = check_claim()
if refused then return refused end
local shard, calls = keys.shard .. args.shard, cmsgpack.unpack(ARGV[3])
local queued = call_with_all('ZMSCORE', shard, firsts(calls))
local records, failed, ended, marks, bytes, kept = {}, {}, {}, {}, 0, 0
for index, call in ipairs(calls) do
  if queued[index] then
    push(records, call[1], call[5])
    if call[3] then push(failed, call[1]) end
    if not call[2] then
      push(ended, call[1])
      bytes, kept = bytes + call[6], kept + #call[5]
      if call[4] ~= '' then push(marks, '0', call[4] .. ' ' .. call[1]) end
    end
  end
end
call_with_all('HSET', keys.calls, records)
call_with_all('SADD', keys.failed, failed)
call_with_all('ZREM', shard, ended)
call_with_all('ZADD', keys.ended, marks)
if #ended > 0 then
  redis.call('HINCRBY', keys.queue, 'pending', 0 - #ended)
  redis.call('HINCRBY', keys.queue, 'bytes', 0 - bytes)
  if args.weighed then redis.call('HINCRBY', keys.queue, 'kept', kept) end
end
return '{}'
