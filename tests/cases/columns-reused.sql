-- Names are swapped, and a dropped column's name is used again with another type.
create table t (id int primary key, a text, b text, x text not null, y int);
insert into t values (1, 'a', 'b', 'x', 1), (2, 'a', 'b', 'x', 2);
-- live
begin;
update t set a = 'A' where id = 1;
alter table t rename a to z; alter table t rename b to a; alter table t rename z to b;
update t set a = 'B' where id = 2;
alter table t rename id to key;
commit;
-- live
alter table t drop x;
insert into t values (3, 'b', 'a', 3);
-- live
alter table t add x int default 5;
-- live
begin; update t set y = 9 where key = 1; alter table t drop y; alter table t add y int; commit;
