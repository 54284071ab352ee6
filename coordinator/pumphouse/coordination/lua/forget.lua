#!lua flags=allow-oom
-- Deletes a pipeline.
-- Checks:  the pipeline here, or its MOVED marker, has the id `args.id`.
-- Changes: deletes all its keys, and wakes the workers.
-- Returns: {}.
local here = hash(keys.pipeline)
if (here.id or here.moved_id) ~= args.id then return '{}' end

delete_pipeline()
wake('')
return '{}'
