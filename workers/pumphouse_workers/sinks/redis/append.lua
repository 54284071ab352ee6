#!lua
-- Checks the fence, appends entries and moves the checkpoint, all in one step.
-- KEYS: the checkpoint, then each stream. ARGV[1]: the arguments as JSON. ARGV[2]: msgpack of the
-- values' shared heads and of the entries, each {stream, id, key, head, body}.
local args, checkpoint = cjson.decode(ARGV[1]), KEYS[1]
local token = redis.call('HGET', checkpoint, 'token') or ''
if token ~= args.seen_token then return 'fenced' end
if (redis.call('HGET', checkpoint, 'appended') or '') ~= args.seen_appended then return 'fenced' end
if (redis.call('HGET', checkpoint, 'position') or '') ~= args.seen_position then return 'fenced' end
-- A script that fails keeps its earlier writes, so nothing may fail after the first.
for index = 2, #KEYS do
  local kind = redis.call('TYPE', KEYS[index]).ok
  if kind ~= 'none' and kind ~= 'stream' then return 'occupied ' .. KEYS[index] end
  if not redis.acl_check_cmd('XADD', KEYS[index], '*', 'id', '') then return 'denied' end
end
for _, command in ipairs({{'HSET', checkpoint, 'a', 'b'}, {'HDEL', checkpoint, 'a'}}) do
  if not redis.acl_check_cmd(unpack(command)) then return 'denied' end
end

local heads, entries = cmsgpack.unpack(ARGV[2])
for _, entry in ipairs(entries) do
  local stream, value = KEYS[entry[1]], heads[entry[4]] .. entry[5]
  if args.max_length > 0 then
    redis.call('XADD', stream, 'MAXLEN', '~', args.max_length, '*', 'id', entry[2], 'key', entry[3], 'value', value)
  else
    redis.call('XADD', stream, '*', 'id', entry[2], 'key', entry[3], 'value', value)
  end
end
for field, value in pairs(args.fields) do redis.call('HSET', checkpoint, field, value) end
for _, field in ipairs(args.dropped) do redis.call('HDEL', checkpoint, field) end
return 'done'
