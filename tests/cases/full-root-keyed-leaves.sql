-- FULL on the root alone makes the log give NULL for old values that it does not have.
create table p (id int primary key, n int, body text) partition by hash (id);
alter table p alter body set storage external;
create table p0 partition of p for values with (modulus 1, remainder 0);
alter table p replica identity full;
insert into p values (1, 0, repeat('a', 9000)), (2, 0, 'b');
-- live
update p set n = 1;
update p set id = 10 where id = 1;
delete from p where id = 2;
