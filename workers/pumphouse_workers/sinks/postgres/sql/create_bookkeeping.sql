create table if not exists pumphouse.checkpoints (
  pipeline_id text not null,
  sink text not null,
  pipeline text not null,
  format int not null,
  placement bigint not null,
  epoch bigint not null,
  nonce text not null,
  position text,
  primary key (pipeline_id, sink)
);

-- The key is the target alone, so that no two pipelines can write to one table.
create table if not exists pumphouse.tables (
  target text primary key,
  pipeline_id text not null,
  sink text not null,
  state text not null,
  foreign key (pipeline_id, sink) references pumphouse.checkpoints on delete cascade
);
