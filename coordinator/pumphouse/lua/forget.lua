#!lua flags=allow-oom
-- Deletes every key of the pipeline with id `args.id`.
if redis.call('HGET', keys.pipeline, 'id') ~= args.id then return '{}' end

for _, roles in ipairs({roles_of(keys), redis.call('SMEMBERS', keys.retired)}) do
  for _, role in ipairs(roles) do redis.call('UNLINK', keys.lease .. role) end
end
for _, key in pairs(keys) do redis.call('UNLINK', key) end
redis.call('ZREM', prefix .. 'pipelines', args.pipeline)
wake('')
return '{}'
