#!lua flags=allow-oom
-- Reads the checkpoint that Redis keeps for a sink or, given `args.fields`, advances it. One from
-- another run of Redis is `old`: a later one may have been lost after the source was told of it. It
-- stays old until it has passed a batch that was staged in this run.
-- Checks:  the caller holds the claim. For a write, the stored position is `args.expected`, or
--          already the new one.
-- Changes: the sink's checkpoint hash, for a write.
-- Returns: {fields, old} for a read, {old} or {rolled_back} for a write, or a refusal.
local refused = check_claim()
if refused then return refused end
local key = keys.checkpoint .. args.role
local position, run = unpack(redis.call('HMGET', key, 'position', 'run'))
if not args.fields then
  return cjson.encode({fields = hash(key), old = position and run ~= run_id()})
end

if (position or '') ~= args.expected and position ~= args.fields.position then
  return cjson.encode({rolled_back = true})
end
set_fields(key, args.fields)
for _, field in ipairs(args.dropped) do redis.call('HDEL', key, field) end
local tail = hash(outbox_read_by(keys, args.role:match('^delivery/(.*)')).tail)
if tail.run == run_id() and before(tail.run_after, args.fields.position) then
  run = run_id()
  redis.call('HSET', key, 'run', run)
end
return cjson.encode({old = run ~= run_id()})
