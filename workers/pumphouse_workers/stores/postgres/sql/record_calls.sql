-- Replaces queued calls if the token is the shard's, and returns whether it was.
-- The lock makes a successor's fence wait until this has committed.
with fence as (
  select from pumphouse.call_shards where (queue, shard, epoch, nonce) = ($1, $2, $3, $4) for share
), recorded as (
  update pumphouse.calls c
  set queued = given.queued, failed = given.failed, mark = given.mark, record = given.record
  from unnest($5::text[], $6::boolean[], $7::boolean[], $8::text[], $9::bytea[])
    as given (key, queued, failed, mark, record)
  where c.queue = $1 and c.key = given.key and c.queued is not false and exists (select from fence)
)
select exists (select from fence)
