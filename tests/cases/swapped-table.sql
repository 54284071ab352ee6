-- The name stays, and the table behind it is another.
create table t (id int primary key, v text);
insert into t values (1, 'old'), (2, 'old');
-- live
begin;
update t set v = 'last' where id = 1;
create table fresh (v text, id int primary key, extra int);
insert into fresh values ('new', 2, 0), ('new', 3, 0);
drop table t; alter table fresh rename to t;
commit;
insert into t values ('later', 4, 1);
