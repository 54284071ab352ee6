-- Type $1: how to create it elsewhere, its members, and the types that it is built from.
-- A domain loses its constraints: the source has already checked them.
with members as (
  select enumsortorder as place, oid::int8 as id, enumlabel as name, '' as type, 0::oid as type_oid
  from pg_enum where enumtypid = $1
  union all
  select attnum, attnum, attname, format_type(atttypid, atttypmod), atttypid
  from pg_attribute
  where attrelid = (select typrelid from pg_type where oid = $1) and attnum > 0 and not attisdropped
)
select n.nspname, t.typname,
  case
    when e.extname is not null then 'extension'
    when t.typtype = 'e' then 'enum'
    when t.typtype = 'c' and c.relkind = 'c' then 'composite'
    when t.typtype in ('d', 'r') then 'other'
    when t.typtype = 'm' or t.typcategory = 'A' then 'derived'
    -- A table's row type, or a base type that no extension brings.
    else 'foreign'
  end,
  case
    when e.extname is not null then
      format('create extension if not exists %I schema %I', e.extname, n.nspname)
    when t.typtype = 'e' then
      format('create type %s as enum (%s)', t.oid::regtype,
             (select string_agg(quote_literal(name), ', ' order by place) from members))
    when t.typtype = 'd' then
      format('create domain %s as %s', t.oid::regtype, format_type(t.typbasetype, t.typtypmod))
    when t.typtype = 'c' then
      format('create type %s as (%s)', t.oid::regtype,
             (select string_agg(format('%I %s', name, type), ', ' order by place) from members))
    when t.typtype = 'r' then
      format('create type %s as range (subtype = %s, multirange_type_name = %s)',
             t.oid::regtype, r.rngsubtype::regtype, r.rngmultitypid::regtype)
  end,
  (select coalesce(json_agg(json_build_array(name, type, id) order by place), '[]') from members),
  array[t.typelem, t.typbasetype, r.rngsubtype,
        (select rngtypid from pg_range where rngmultitypid = t.oid)]
    || array(select type_oid from members order by place)
from pg_type t
join pg_namespace n on n.oid = t.typnamespace
left join pg_class c on c.oid = t.typrelid
left join pg_range r on r.rngtypid = t.oid
left join pg_depend d on d.classid = 'pg_type'::regclass and d.objid = t.oid and d.deptype = 'e'
left join pg_extension e on e.oid = d.refobjid
where t.oid = $1
