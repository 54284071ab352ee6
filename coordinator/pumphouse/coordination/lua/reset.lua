#!lua flags=allow-oom
-- Drops the outbox, if it is still at reset number `args.reset`.
local refused = check_claim()
if refused then return refused end
if tonumber(redis.call('HGET', keys.tail, 'reset')) ~= args.reset then return '{}' end

reset_outbox()
return '{}'
