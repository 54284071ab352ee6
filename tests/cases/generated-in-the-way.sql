-- A column is widened under a generated one, whose input has a collation of its own.
create table t (id int primary key, v varchar(8) collate "C", g text generated always as (upper(v)) stored);
insert into t values (1, 'größe');
-- live
begin;
alter table t drop g; alter table t alter v type varchar(50) collate "C"; update t set v = 'größer als acht';
alter table t add g text generated always as (upper(v)) stored; alter table t add w int;
commit;
