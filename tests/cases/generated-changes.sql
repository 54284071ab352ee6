-- A generated column is added, redefined, made plain and dropped.
create table t (id int primary key, n int, twice int generated always as (n * 2) stored);
insert into t values (1, 1);
-- live
alter table t drop twice, add twice int generated always as (n * 3) stored;
insert into t values (2, 2);
-- live
alter table t rename n to m;
alter table t add next int generated always as (m + 1) stored;
-- live
alter table t alter twice drop expression;
update t set twice = 99 where id = 1;
-- live
alter table t drop next;
insert into t values (3, 3, 3);
