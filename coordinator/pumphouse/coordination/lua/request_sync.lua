#!lua flags=allow-oom
-- Asks capture to check the catalog and write a marker, for `wait`.
-- Checks:  the pipeline is here, and is not being moved.
-- Changes: raises the request number, and wakes capture. Numbers start from the clock, so that a
--          Redis that has lost writes does not issue one again.
-- Returns: {sync}, the request's number, or {missing} or {moving}.
local last = redis.call('HGET', keys.pipeline, 'sync')
if not last then return cjson.encode({missing = true}) end
if redis.call('HEXISTS', keys.pipeline, 'moving_to') == 1 then return cjson.encode({moving = true}) end

local sync = math.max(last + 1, now_ms)
redis.call('HSET', keys.pipeline, 'sync', sync)
wake(args.pipeline)
for _, role in ipairs(catch_up_roles(keys)) do wake(args.pipeline .. '/' .. role) end
return cjson.encode({sync = sync})
