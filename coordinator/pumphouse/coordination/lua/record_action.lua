#!lua flags=allow-oom
-- Records in a pipeline's history what an operator did, or in the cluster's for `args.subject`.
if args.subject or redis.call('HEXISTS', keys.pipeline, 'id') == 1 then
  redis.call('XADD', keys.history, 'MAXLEN', '~', HISTORY_LENGTH, '*',
    'role', args.subject or '', 'epoch', 0, 'event', 'acted', 'worker', '', 'cause', args.what, 'actor', args.actor)
end
return '{}'
