-- Types that are built from other types are made at the sink in the right order.
create schema kinds;
create type kinds.mood as enum ('ok', 'sad');
create domain kinds.code as varchar(4);
create type kinds.pair as (m kinds.mood, codes kinds.code[], note text);
create type kinds.span as range (subtype = float8);
create table base (id int primary key, v text);
create table built (m kinds.mood primary key, p kinds.pair, ps kinds.pair[], s kinds.span,
                    ms kinds.span_multirange, r tstzrange, b box[], whole base, which regclass,
                    bits bit(3), c char(3), "char" "char", price money, ip inet);
insert into built values ('ok', ('sad', '{ab,NULL}', 'q"\\'), array[('ok', '{}', null)::kinds.pair], '[1.5,2)',
  '{[1,2),[3,4)}', '[2026-01-01,)', '{(1,1),(0,0);(2,2),(1,1)}', (1, 'a b'), 'base', '101', 'a', 'z', 1.5, '10.0.0.1');
-- live
insert into built select 'sad', p, ps, s, ms, r, b, whole, which, bits, c, "char", price, ip from built;
-- live
update built set c = 'b';
