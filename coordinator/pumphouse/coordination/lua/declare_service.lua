#!lua
-- Stores a service, whose shards are leased by the workers that have what it needs. Runs on the
-- home group.
-- Checks:  a service that is stored already is changed only with `args.replace`.
-- Changes: stores the settings, and ends every shard's epoch. Deletes the calls if the queue is a
--          different one.
-- Returns: {service}, the settings now in force.
local stored = hash(keys.pipeline)
if stored.id and (stored.service == args.service or not args.replace) then
  return cjson.encode({service = stored.service})
end
if stored.id and stored.queue ~= args.queue then delete_calls() end
redis.call('HSET', keys.pipeline, 'id', args.id, 'placement', 1, 'spec', '', 'service', args.service,
  'shards', args.shards, 'needs', args.needs, 'queue', args.queue)
for _, role in ipairs(roles_of(keys)) do
  end_epoch(role, 'its settings changed')
  redis.call('HSET', keys.lease .. role, 'digest', 'service')
end
redis.call('ZADD', prefix .. 'services', 0, args.pipeline)
return cjson.encode({service = args.service})
