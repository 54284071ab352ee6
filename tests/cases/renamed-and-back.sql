-- By the next look at the catalog, nothing seems to have happened.
create table t (id int primary key, v int);
create table c (id int primary key, v int);
create table d (id int primary key, gone int, v int);
alter table d drop gone;
insert into t values (1, 0); insert into c values (1, 0); insert into d values (1, 0);
-- live
begin;
alter table t rename to t2; update t2 set v = 1; alter table t2 rename to t;
alter table c rename v to x; update c set x = 1; alter table c rename x to v;
alter table d rename v to x; update d set x = 1; alter table d rename x to v;
commit;
