-- The keys are equal, and their texts are not. The sweep must not take the row for an extra one.
create table k (id numeric primary key, v text);
insert into k values (1.0, 'source');
-- sink
create table k (id numeric primary key, v text);
insert into k values (1, 'stale'), (2, 'extra');
-- live
update k set id = 1.00;
