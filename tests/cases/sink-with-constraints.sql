-- The user made the targets, with a unique key, foreign keys and columns of their own.
create table team (id int primary key);
create table seat (id int generated always as identity primary key, holder text unique,
                   team int references team on update cascade, price numeric(6, 2));
insert into team values (1);
insert into seat (holder, team, price) values ('a', 1, 1), ('b', 1, 2);
-- sink
create table team (id bigint primary key);
create table seat (seen timestamptz not null default now(), price numeric(6, 2), holder text unique,
                   team int references team on delete cascade,
                   id int generated always as identity primary key);
-- live
begin;
update seat set holder = 'tmp' where id = 1;
update seat set holder = 'a' where id = 2;
update seat set holder = 'b' where id = 1;
update team set id = 2;
commit;
