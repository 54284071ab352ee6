#!lua
-- On the home group: stores a service, whose shards are leased by the workers that have what it
-- needs. One that is stored already is changed only if `args.replace` says so.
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
