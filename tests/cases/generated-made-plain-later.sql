-- When the log is read, the catalog has one more plain column, in the middle.
create table t (id int primary key, g text generated always as (id::text) stored, v text);
insert into t (id, v) values (1, 'one');
-- live
begin; insert into t (id, v) values (2, 'two'); alter table t alter g drop expression; commit;
