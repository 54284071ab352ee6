-- The columns look the same afterwards. VACUUM FULL and CLUSTER change nothing.
create table t (id int primary key, cents int);
insert into t values (1, 1), (2, 2);
-- live
alter table t alter cents type int using cents * 100;
-- live
vacuum full t; cluster t using t_pkey; update t set cents = 0 where id = 1;
