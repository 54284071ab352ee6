-- Changing a composite type changes how every value of it reads.
-- expect: approval
create type point2 as (x int, y int);
create table t (id int primary key, p point2);
insert into t values (1, (1, 2));
-- live
alter type point2 add attribute z int;
insert into t values (2, (1, 2, 3));
-- live
alter type point2 drop attribute x, add attribute w text;
insert into t values (3, (2, 3, 'w'));
