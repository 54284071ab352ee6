#!lua flags=allow-oom
-- Records how far a sink is, which may be lower than before, and says where to read next. That is
-- found by position, since a Redis that rolls back issues entry ids again.
-- Checks:  the caller holds the claim.
-- Changes: the sink's positions, resume token and report. Trims the outbox, and wakes capture if
--          the report is new.
-- Returns: {reset, sequence, counts, bytes} for the next two reads, or a refusal.
local MAX_BATCHES = 512
local refused = check_claim()
if refused then return refused end

redis.call('HSET', keys.committed, args.sink, args.committed)
redis.call('HSET', keys.lease .. args.role, 'resume', args.resume)
redis.call('HSET', keys.applied, args.sink, args.applied)
if args.report and args.report ~= redis.call('HGET', keys.reports, args.sink) then
  redis.call('HSET', keys.reports, args.sink, args.report)
  wake(args.pipeline)
end
trim()

-- How many batches make up the next read, and the one after it.
local reset, last = unpack(redis.call('HMGET', keys.tail, 'reset', 'sequence'))
local counts, read, bytes, readable = {0, 0}, 1, 0, 0
for number, member in ipairs(members_after(keys, args.applied, MAX_BATCHES)) do
  local entry = index_entry(member)
  if number == 1 then last = entry.id:match('-(%d+)') - 1 end
  if bytes > 0 and bytes + entry.bytes > args.max_bytes then read, bytes = read + 1, 0 end
  if read > 2 then break end
  counts[read], bytes = counts[read] + 1, bytes + entry.bytes
  readable = readable + entry.bytes
end
return cjson.encode({
  reset = tonumber(reset), sequence = tonumber(last), counts = counts, bytes = readable,
})
