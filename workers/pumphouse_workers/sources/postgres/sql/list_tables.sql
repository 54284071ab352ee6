-- Every table that a pattern could match, with the table that it is a partition of.
select c.oid, n.nspname, c.relname, i.inhparent
from pg_class c
join pg_namespace n on n.oid = c.relnamespace
left join pg_inherits i on i.inhrelid = c.oid and c.relispartition
where c.relkind in ('r', 'p', 'f')
  and n.nspname not in ('information_schema', 'pumphouse')
  and n.nspname !~ '^pg_'
