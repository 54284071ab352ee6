#!lua flags=allow-oom
-- Reads what operators have decided about a pipeline, at one instant.
-- Checks:  the pipeline is here, and is not being moved.
-- Changes: with `args.advance`, raises the revision. A repeat only skips a number.
-- Returns: {id, spec, revision, reviewed, paused, frozen, promoted, addresses, commands},
--          {missing} or {moving}.
local pipeline = hash(keys.pipeline)
if not pipeline.id then return cjson.encode({missing = true}) end
if pipeline.moving_to then return cjson.encode({moving = true}) end

local revision = tonumber(pipeline.revision or 0)
if args.advance then revision = redis.call('HINCRBY', keys.pipeline, 'revision', 1) end
local paused, frozen_roles, commands = {}, {}, {}
for _, role in ipairs(roles_of(keys)) do
  local lease = hash(keys.lease .. role)
  paused[role], frozen_roles[role] = lease.paused, lease.frozen or lease.freezing
  for _, field in ipairs(redis.call('HKEYS', keys.checkpoint .. role)) do
    if field:find('^order:') then
      commands[role] = commands[role] or {}
      commands[role][field] = redis.call('HGET', keys.checkpoint .. role, field)
    end
  end
end
return cjson.encode({
  id = pipeline.id,
  spec = pipeline.spec,
  revision = revision,
  reviewed = pipeline.reviewed,
  addresses = pipeline.addresses,
  commands = commands,
  paused = paused,
  frozen = frozen_roles,
  promoted = redis.call('HEXISTS', keys.lease .. 'capture', 'promoted') == 1,
})
