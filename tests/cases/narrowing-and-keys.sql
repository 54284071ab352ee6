-- Each of these could lose something at the sink, so each waits for approval.
-- expect: approval
create table t (id int primary key, code text not null, flag text default 'no', note varchar(40));
insert into t values (1, 'a', 'ja', 'a long note'), (2, 'b', 'nein', 'b');
-- live
alter table t alter note type varchar(4) using left(note, 4);
-- live
alter table t alter flag drop default, alter flag type bool using flag = 'ja';
-- live
begin; alter table t drop constraint t_pkey, add primary key (code); update t set id = 7; commit;
-- live
alter table t alter code type uuid using md5(code)::uuid;
-- live
begin; alter table t replica identity full, drop constraint t_pkey; insert into t select * from t; commit;
