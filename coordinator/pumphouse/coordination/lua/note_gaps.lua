#!lua flags=allow-oom
-- Shows the gaps in `args.gaps`, by sink, for detached sinks that are stopped, and so have no
-- capture of their own to find them.
-- Checks:  the caller holds the claim of the main capture.
-- Changes: the state of each such sink.
-- Returns: {}, or a refusal.
local refused = check_claim()
if refused then return refused end

for sink, gap in pairs(args.gaps) do
  local delivery = hash(keys.lease .. 'delivery/' .. sink)
  local is_stopped = delivery.paused or delivery.frozen or cjson.decode(delivery.status or '{}').error
  if is_stopped and not is_catching_up(keys, sink) then set_gap(sink, gap) end
end
return '{}'
