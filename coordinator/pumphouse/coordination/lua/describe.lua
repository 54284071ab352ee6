#!lua flags=no-writes
-- Reads the pipelines in `args.names` with their leases, outboxes and sinks, for status.
-- Checks:  nothing.
-- Changes: nothing.
-- Returns: {pipelines, now_ms}. A lease that has lapsed shows no owner.
local described = {}
for _, name in ipairs(args.names) do
  local k = keys_of(prefix .. '{' .. name .. '}:')
  local pipeline = hash(k.pipeline)
  if pipeline.id then
    pipeline.leases, pipeline.waiting_ms, pipeline.pending, pipeline.own_bytes = {}, {}, {}, {}
    for _, role in ipairs(leased_roles(k)) do
      local lease = hash(k.lease .. role)
      if lease.owner and lapse(lease) then lease.owner, lease.status = nil, nil end
      lease.nonce, lease.completed, lease.pin = nil, nil, pin_of(lease)
      lease.frozen = lease.frozen or pipeline.moving_to
      pipeline.leases[role] = lease
    end
    for sink, position in pairs(hash(k.applied)) do
      local outbox = outbox_read_by(k, sink)
      local waiting = members_after(outbox, position, 1)[1]
      if waiting then pipeline.waiting_ms[sink] = now_ms - index_entry(waiting).born_ms end
      pipeline.pending[sink] = count_after(outbox, position)
      if outbox.sink then pipeline.own_bytes[sink] = redis.call('HGET', outbox.tail, 'bytes') end
    end
    pipeline.tail, pipeline.committed = hash(k.tail), hash(k.committed)
    pipeline.reports, pipeline.detached = hash(k.reports), hash(k.detached)
    described[name] = pipeline
  end
end
return cjson.encode({pipelines = described, now_ms = now_ms})
