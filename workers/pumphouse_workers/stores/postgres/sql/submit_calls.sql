-- Adds the calls that are new to queue $1, unless it is full.
-- Returns whether it had room, and the shards of the calls.
with new as (
  select * from unnest($2::text[], $3::int[], $4::text[], $5::int[], $6::bytea[])
    with ordinality as given (key, shard, mark, size, record, place)
  where (mark = '' or mark collate "C" > coalesce((select mark from pumphouse.call_floors where queue = $1), ''))
    and not exists (select from pumphouse.calls where queue = $1 and key = given.key)
), room as (
  select not exists (select from new) or (
    select count(*) < $7 and coalesce(sum(size), 0) < $8 from pumphouse.calls where queue = $1 and queued
  ) and (
    select count(*) < $9 and coalesce(sum(size), 0) < $10 from pumphouse.calls where queue = $1 and failed
  ) as enough
), added as (
  insert into pumphouse.calls (queue, key, shard, mark, size, record)
  select $1, key, shard, mark, size, record from new where (select enough from room) order by place
  on conflict do nothing returning shard
)
select enough, array(select distinct shard from added) from room
