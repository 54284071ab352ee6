-- The type grows in the transaction that first uses it in this table.
create type address as (city text);
create table old (id int primary key, a address);
create table new (id int primary key);
insert into old values (1, row('x')); insert into new values (1);
-- live
begin;
alter type address add attribute zip int; alter table new add a address; update new set a = ('y', 2);
commit;
