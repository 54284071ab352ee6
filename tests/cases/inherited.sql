-- A parent's copy must not take in its children's rows.
create table animal (id int primary key, name text);
create table dog (tricks int, primary key (id)) inherits (animal);
insert into animal values (1, 'any'); insert into dog values (1, 'rex', 2), (2, 'bo', 0);
-- live
update animal set name = upper(name);
alter table animal add legs int default 4;
delete from only animal;
-- live
truncate only dog;
