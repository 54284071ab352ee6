#!lua flags=allow-oom
-- Asks capture for a reset. A request against an older reset number is ignored.
local refused = check_claim()
if refused then return refused end

if tonumber(redis.call('HGET', keys.tail, 'reset')) == args.reset then
  redis.call('HSET', keys.tail, 'wanted', 1)
  wake(args.pipeline)
end
return '{}'
