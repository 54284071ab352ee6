-- A key can itself be a large value that the log calls unchanged.
create table t (k text primary key, n int);
alter table t alter k set storage external;
insert into t values (repeat('k', 2500), 0);
create table f (id int primary key, n int, body text);
alter table f replica identity full, alter body set storage external;
insert into f values (1, 0, repeat('a', 9000));
-- live
update t set n = 1;
update f set n = 1, id = 2;
