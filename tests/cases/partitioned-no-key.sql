-- Every partition of a table with no key must log whole rows.
create table event (day int, note text) partition by list (day);
create table event_1 partition of event for values in (1);
create table event_2 partition of event for values in (2);
alter table event replica identity full;
alter table event_1 replica identity full;
alter table event_2 replica identity full;
insert into event values (1, 'a'), (1, 'a'), (2, null);
-- live
update event set day = 2 where ctid = (select min(ctid) from event_1) and day = 1;
delete from event where note is null;
