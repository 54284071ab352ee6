#!lua flags=allow-oom
-- Deletes every key of the pipeline with id `args.id`, or its MOVED marker.
local here = hash(keys.pipeline)
if (here.id or here.moved_id) ~= args.id then return '{}' end

delete_pipeline()
wake('')
return '{}'
