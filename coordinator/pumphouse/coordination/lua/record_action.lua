#!lua flags=allow-oom
-- Records an operator's action in a pipeline's history or, given `args.subject`, in the cluster's.
-- Checks:  the pipeline exists, unless there is a subject.
-- Changes: adds one event to the history.
-- Returns: {}.
if args.subject or redis.call('HEXISTS', keys.pipeline, 'id') == 1 then
  redis.call('XADD', keys.history, 'MAXLEN', '~', HISTORY_LENGTH, '*',
    'role', args.subject or '', 'epoch', 0, 'event', 'acted', 'worker', '', 'cause', args.what, 'actor', args.actor)
end
return '{}'
