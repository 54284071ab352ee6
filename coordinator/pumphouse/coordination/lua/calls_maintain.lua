#!lua flags=allow-oom
-- Requeues failed calls (`args.revive`), deletes ended ones (`args.forget`), or releases some of
-- those that are kept until `args.mark`. The payload has {key, shard, mark, record, bytes} for
-- each.
-- Checks:  the queue is still `args.queue`.
-- Changes: the calls, their sets and the totals. Wakes the shard of a requeued call.
-- Returns: {more}, which is true if more may be left to release, or {}.
local AT_ONCE = 5000
if redis.call('HGET', keys.pipeline, 'queue') ~= args.queue then return '{}' end
local calls = cmsgpack.unpack(ARGV[3])

local function release_bytes(key)
  if args.weighed then redis.call('HINCRBY', keys.queue, 'kept', 0 - redis.call('HSTRLEN', keys.calls, key)) end
end

for _, call in ipairs(args.revive and calls or {}) do
  if redis.call('SREM', keys.failed, call[1]) == 1 then
    release_bytes(call[1])
    redis.call('HSET', keys.calls, call[1], call[4])
    redis.call('ZREM', keys.ended, call[3] .. ' ' .. call[1])
    local number = redis.call('HINCRBY', keys.queue, 'number', 1)
    if redis.call('ZADD', keys.shard .. call[2], 'NX', number, call[1]) == 1 then
      redis.call('HINCRBY', keys.queue, 'pending', 1)
      redis.call('HINCRBY', keys.queue, 'bytes', call[5])
    end
    wake(args.pipeline .. '/shard/' .. call[2])
  end
end

for _, call in ipairs(args.forget and calls or {}) do
  if not redis.call('ZSCORE', keys.shard .. call[2], call[1]) then
    release_bytes(call[1])
    redis.call('HDEL', keys.calls, call[1])
    redis.call('SREM', keys.failed, call[1])
    redis.call('ZREM', keys.ended, call[3] .. ' ' .. call[1])
  end
end

if not args.mark then return '{}' end
if before(redis.call('HGET', keys.queue, 'floor') or '', args.mark) then
  redis.call('HSET', keys.queue, 'floor', args.mark)
end
local due = redis.call('ZRANGE', keys.ended, '-', '(' .. args.mark .. '!', 'BYLEX', 'LIMIT', 0, AT_ONCE)
if #due == 0 then return '{}' end
for index, member in ipairs(due) do
  due[index] = member:match(' (.*)')
  release_bytes(due[index])
end
redis.call('HDEL', keys.calls, unpack(due))
redis.call('SREM', keys.failed, unpack(due))
redis.call('ZREMRANGEBYRANK', keys.ended, 0, #due - 1)
return cjson.encode({more = #due == AT_ONCE})
