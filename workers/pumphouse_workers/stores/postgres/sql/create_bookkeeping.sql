create table if not exists pumphouse.checkpoints (
  pipeline_id text not null,
  sink text not null,
  pipeline text not null,
  format int not null,
  placement bigint not null,
  epoch bigint not null,
  nonce text not null,
  position text,
  resume text not null default '',
  primary key (pipeline_id, sink)
);

create table if not exists pumphouse.orders (
  pipeline_id text not null,
  sink text not null,
  id text not null,
  body text not null,
  primary key (pipeline_id, sink, id)
);

create table if not exists pumphouse.schema_changes (
  number bigint generated always as identity primary key,
  pipeline_id text not null,
  sink text not null,
  applied_at timestamptz not null default clock_timestamp(),
  approved_by text,
  change jsonb not null
);

-- The key is the target alone, so that no two source tables can write to one.
create table if not exists pumphouse.tables (
  target text primary key,
  pipeline_id text not null,
  sink text not null,
  source text not null,
  retired boolean not null,
  state text not null
);

create table if not exists pumphouse.dead_letters (
  pipeline_id text not null,
  sink text not null,
  id text not null,
  position text collate "C" not null,
  letter text not null,
  change text not null,
  event bytea not null,
  primary key (pipeline_id, sink, id)
);
