-- Changes whenever a label or an attribute of one of the types named in $1 does.
select array(
  select e.xmin::text from pg_enum e where e.enumtypid = t.oid
  union all
  select a.xmin::text from pg_attribute a where a.attrelid = t.typrelid
  order by 1)::text
from unnest($1::text[]) as name left join pg_type t on t.oid = to_regtype(name)
