#!lua flags=allow-oom
-- Marks a worker as one that takes no partitions, or lifts that. The mark lasts as long as the
-- worker's process.
-- Checks:  the worker is known.
-- Changes: the worker's record. Wakes the workers.
-- Returns: {} or {missing}.
local worker = worker_record(args.worker)
if not worker then return cjson.encode({missing = true}) end

worker.drained = args.drained
redis.call('HSET', prefix .. 'workers', args.worker, cjson.encode(worker))
wake('')
return '{}'
