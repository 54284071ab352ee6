-- The log's columns can only be matched by name, and two have swapped theirs.
create table t (id int primary key, gone int, a text, b text, c int);
alter table t drop gone;
insert into t values (1, 'a', 'b', 0);
-- live
begin;
alter table t rename a to z; alter table t rename b to a; alter table t rename z to b;
insert into t values (2, 'first', 'second', 0); alter table t drop c;
commit;
