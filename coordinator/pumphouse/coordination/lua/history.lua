#!lua flags=no-writes
-- The latest `args.limit` events of a pipeline, oldest first, and then each lapse that nobody has
-- recorded yet, since only a successor does that.
local events = {}
local entries = redis.call('XREVRANGE', keys.history, '+', '-', 'COUNT', args.limit)
for index = #entries, 1, -1 do
  local id, flat = unpack(entries[index])
  local event = {at_ms = id:match('%d+')}
  for i = 1, #flat, 2 do event[flat[i]] = flat[i + 1] end
  events[#events + 1] = event
end
for _, role in ipairs(roles_of(keys)) do
  local lease = hash(keys.lease .. role)
  if lease.owner then
    local cause, at_ms = lapse(lease)
    events[#events + 1] = cause and {
      role = role, epoch = lease.epoch, event = 'ended', worker = lease.owner, cause = cause,
      at_ms = at_ms,
    }
  end
end
return cjson.encode({events = events})
