-- The table named $1, as one JSON object. No row if there is none.
select json_build_object(
  'partitioned', c.relkind = 'p',
  'writable', c.relkind in ('r', 'p') and (
    select bool_and(has_table_privilege(c.oid, p))
    from unnest(array['select', 'insert', 'update', 'delete']) as p),
  'columns', (
    select coalesce(json_object_agg(a.attname, json_build_object(
      'type', format_type(a.atttypid, a.atttypmod),
      -- A cast to a type with a length would cut a value short in silence.
      'cast', format_type(a.atttypid, -1),
      'computed', a.attgenerated <> '',
      'always_identity', a.attidentity = 'a'
    )), '{}')
    from pg_attribute a where a.attrelid = c.oid and a.attnum > 0 and not a.attisdropped),
  -- For each unique index, its columns and the schema of each one's = operator.
  'unique_keys', (
    select coalesce(json_agg((
      select json_object_agg(a.attname, o.opcnamespace::regnamespace::text)
      from generate_series(0, i.indnkeyatts - 1) as n
      join pg_attribute a on a.attrelid = c.oid and a.attnum = i.indkey[n]
      join pg_opclass o on o.oid = i.indclass[n])), '[]')
    from pg_index i
    where i.indrelid = c.oid and i.indisunique and i.indimmediate and i.indisvalid
      and i.indpred is null and i.indexprs is null)
)::text
from pg_class c where c.oid = to_regclass($1)
