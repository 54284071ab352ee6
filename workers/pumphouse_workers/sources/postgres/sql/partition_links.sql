-- How each of the tables in $1 hangs in its parent, if it is a partition.
-- One that was made with PARTITION OF has had no rows but those that the log gave the parent.
-- ATTACH rewrites the row of every column, so none is then as old as the table's row type.
select c.oid, i.xmin::text,
  i.xmin = t.xmin and c.relfilenode in (0, c.oid) and exists (
    select from pg_attribute a
    where a.attrelid = c.oid and a.attnum > 0 and a.xmin = t.xmin and a.cmin = t.cmin)
from pg_class c
join pg_inherits i on i.inhrelid = c.oid
join pg_type t on t.oid = c.reltype
where c.oid = any($1::oid[]) and c.relispartition
