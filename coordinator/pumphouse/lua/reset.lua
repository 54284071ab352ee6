#!lua flags=allow-oom
-- Drops the outbox, if it is still at reset number `args.reset`.
local refused = check_claim()
if refused then return refused end
if tonumber(redis.call('HGET', keys.tail, 'reset')) ~= args.reset then return '{}' end

local furthest = furthest_staged()
redis.call('UNLINK', keys.outbox, keys.index, keys.tail)
redis.call('HSET', keys.tail, 'reset', args.reset + 1, 'sequence', 0, 'bytes', 0,
  'furthest', furthest)
-- An open transaction may have died with its owner, so only checkpoints count from here.
for sink, position in pairs(hash(keys.committed)) do
  redis.call('HSET', keys.applied, sink, position)
end
return '{}'
