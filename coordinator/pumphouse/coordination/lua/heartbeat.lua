#!lua flags=allow-oom
-- Records that `args.worker` is alive, if it is given, and lists the live workers.
-- Checks:  no other live process has the worker's id.
-- Changes: the worker's record and probation. Deletes the records of dead workers, and notes when
--          this run of Redis was first reached.
-- Returns: {workers} or {taken}.
local key = prefix .. 'workers'

-- A worker that has lost a lease must stay responsive for a time, which doubles with each loss.
local MAX_PROBATION_MS = 300000
local function on_probation(channel, was_silent)
  local probation = hash(probation_key(channel))
  local serving = tonumber(probation.until_ms or 0) > now_ms
  if not (probation.lost or (serving and was_silent)) then return serving end
  local length_ms = math.min(2 * (probation.length_ms or args.lease_ms), MAX_PROBATION_MS)
  redis.call('HDEL', probation_key(channel), 'lost')
  redis.call('HSET', probation_key(channel), 'length_ms', length_ms, 'until_ms', now_ms + length_ms)
  redis.call('PEXPIRE', probation_key(channel), PROBATION_KEPT_MS)
  return true
end

note_run()
local live = {}
for id, stored in pairs(hash(key)) do
  local worker = cjson.decode(stored)
  if alive(worker) then
    live[id] = worker
  elseif worker.expires_ms <= now_ms and not present(worker.channel) then
    redis.call('HDEL', key, id)
  end
end

local me = args.worker
if me then
  local known = worker_record(me.id)
  if live[me.id] and known.channel ~= me.channel then return cjson.encode({taken = true}) end
  -- A drain is stored on home. The worker carries it to other groups, and through a loss of keys.
  if args.home and known and known.channel == me.channel then me.drained = known.drained end
  -- `wary` tells the balancer to give this worker no more partitions.
  me.wary = on_probation(me.channel, not known or known.expires_ms <= now_ms) or me.wary
  me.expires_ms = now_ms + args.lease_ms
  redis.call('HSET', key, me.id, cjson.encode(me))
  live[me.id] = alive(me) and me or nil
end
return cjson.encode({workers = live})
