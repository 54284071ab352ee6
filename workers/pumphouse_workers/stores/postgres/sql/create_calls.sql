create table if not exists pumphouse.calls (
  queue text not null,
  key text not null,
  number bigserial,
  shard int not null,
  queued boolean not null default true,
  failed boolean not null default false,
  mark text collate "C" not null,
  size int not null,
  record bytea not null,
  primary key (queue, key)
);
create index if not exists calls_queued on pumphouse.calls (queue, shard, number) include (size) where queued;
create index if not exists calls_failed on pumphouse.calls (queue) where failed;
create index if not exists calls_ended on pumphouse.calls (queue, mark) where not queued;

create table if not exists pumphouse.call_floors (
  queue text primary key,
  mark text collate "C" not null
);

create table if not exists pumphouse.call_shards (
  queue text not null,
  shard int not null,
  epoch bigint not null,
  nonce text not null,
  primary key (queue, shard)
);
