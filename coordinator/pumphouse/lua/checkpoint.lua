#!lua flags=allow-oom
-- Records how far a sink is, which may be lower than before, and trims the outbox.
-- Returns where to read on. That is found by position, since a rollback issues entry ids again.
local MOST_BATCHES = 256
local refused = check_claim()
if refused then return refused end

redis.call('HSET', keys.committed, args.sink, args.committed)
redis.call('HSET', keys.applied, args.sink, args.applied)
if args.report and args.report ~= redis.call('HGET', keys.reports, args.sink) then
  redis.call('HSET', keys.reports, args.sink, args.report)
  wake(args.pipeline)
end
trim()

local reset, last = unpack(redis.call('HMGET', keys.tail, 'reset', 'sequence'))
local count, bytes = 0, 0
for _, member in ipairs(members_after(keys, args.applied, MOST_BATCHES)) do
  local entry = index_entry(member)
  if count == 0 then last = entry.id:match('-(%d+)') - 1 end
  bytes = bytes + entry.bytes
  if count > 0 and bytes > args.max_bytes then break end
  count = count + 1
end
return cjson.encode({after_id = reset .. '-' .. last, count = math.max(count, 1)})
