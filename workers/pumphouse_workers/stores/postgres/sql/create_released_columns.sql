-- The columns that a removed sink wrote, so that a later pipeline can still erase their values.
create table if not exists pumphouse.released_columns (
  target regclass not null,
  name text not null,
  primary key (target, name)
);
