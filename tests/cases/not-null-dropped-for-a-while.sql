-- The NULL is in the log, and the catalog never shows that it was allowed.
create table t (id int primary key, v int not null);
insert into t values (1, 1);
-- live
begin;
alter table t alter v drop not null; insert into t values (2, null);
alter table t add w int; update t set v = 2 where id = 2; alter table t alter v set not null;
commit;
