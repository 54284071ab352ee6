#!lua flags=allow-oom
-- Ends a lease that has lapsed, and returns what a new session is pinned to. Takes no lease.
local pipeline = hash(keys.pipeline)
local key = keys.lease .. args.role
local lease = hash(key)
local name = args.pipeline .. '/' .. args.role
if not pipeline.id or not lease.digest then return moved(name .. ' is not on this group.') end
if lease.frozen or pipeline.moving_to then return frozen(name .. ' is frozen.') end

if lease.owner and lease.run ~= run_id() then
  -- Redis has restarted, so the owner gets one lease period to find it again.
  extend(args.role, '', tonumber(lease.lease_ms))
elseif lease.owner then
  local cause = lapse(lease)
  if cause then end_epoch(args.role, cause) end
end
return cjson.encode({
  id = pipeline.id,
  placement = tonumber(pipeline.placement),
  epoch = tonumber(redis.call('HGET', key, 'epoch')),
})
