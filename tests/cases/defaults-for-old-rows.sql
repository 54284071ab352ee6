-- Old rows keep the value from when the column was added, whatever the default is by now.
create table t (id int primary key);
insert into t values (1), (2);
-- live
begin;
alter table t add at timestamptz not null default now(), add tags text[] default '{a,"b c"}',
  add quote text default E'it''s \\ 50%', add empty text default '';
alter table t alter tags set default '{}';
insert into t (id) values (3);
commit;
-- live
alter table t add token float8 not null default random(), add n serial;
-- live
alter table t add later int default 3;
vacuum full t;
