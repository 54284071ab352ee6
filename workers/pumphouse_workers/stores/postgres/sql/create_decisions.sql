-- By name and not by id, since the last row of a removed pipeline says that it was removed.
create table if not exists pumphouse.decisions (
  pipeline text not null,
  sink text not null,
  pipeline_id text not null,
  revision bigint not null,
  body text not null,
  primary key (pipeline, sink)
);
