-- A new or renamed label is in the rows with no word of it before.
create type status as enum ('new', 'done');
create table a (id int primary key, s status);
create table b (id int primary key, s status[]);
insert into a values (1, 'new'); insert into b values (1, '{new}');
-- live
update a set s = 'done';
-- live
alter type status add value 'held' before 'done';
insert into a values (2, 'held'); insert into b values (2, '{held,new}');
-- live
insert into a values (3, 'new');
alter type status rename value 'new' to 'open';
insert into a values (4, 'open');
