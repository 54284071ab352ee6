-- None of these logs a row.
create table p (id int primary key, v int) partition by range (id);
create table p1 partition of p for values from (0) to (10);
create table p2 partition of p for values from (10) to (20) partition by range (id);
create table p2a partition of p2 default;
insert into p values (1, 0), (11, 0);
-- live
begin; create table p3 (like p including all); insert into p3 values (21, 0);
alter table p attach partition p3 for values from (20) to (30); commit;
-- live
begin; alter table p detach partition p1; update p1 set v = 1; insert into p1 values (2, 2);
alter table p attach partition p1 for values from (0) to (10); commit;
-- live
begin; alter table p detach partition p2; update p2 set v = 5;
alter table p attach partition p2 for values from (10) to (20); commit;
-- live
truncate p3;
-- live
begin; create table p4 partition of p for values from (30) to (40);
insert into p values (31, 0); drop table p4; commit;
-- live
begin; alter table p detach partition p1; drop table p1; commit;
-- live
alter table p add tier int default 7;
