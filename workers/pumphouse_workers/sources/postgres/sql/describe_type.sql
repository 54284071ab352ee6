-- How to create type $1 elsewhere, and the types that it is built from.
-- A domain loses its constraints: the source has already checked them.
select n.nspname, t.typname,
  case
    when e.extname is not null then
      format('create extension if not exists %I schema %I', e.extname, n.nspname)
    when t.typtype = 'e' then
      format('create type %s as enum (%s)', t.oid::regtype, (
        select string_agg(quote_literal(enumlabel), ', ' order by enumsortorder)
        from pg_enum where enumtypid = t.oid))
    when t.typtype = 'd' then
      format('create domain %s as %s', t.oid::regtype, format_type(t.typbasetype, t.typtypmod))
    when t.typtype = 'c' then
      format('create type %s as (%s)', t.oid::regtype, (
        select string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), ', '
                          order by attnum)
        from pg_attribute where attrelid = t.typrelid and attnum > 0 and not attisdropped))
    when t.typtype = 'r' then
      format('create type %s as range (subtype = %s, multirange_type_name = %s)',
             t.oid::regtype, r.rngsubtype::regtype, r.rngmultitypid::regtype)
  end,
  array[t.typelem, t.typbasetype, r.rngsubtype,
        (select rngtypid from pg_range where rngmultitypid = t.oid)]
    || array(select atttypid from pg_attribute
             where attrelid = t.typrelid and attnum > 0 and not attisdropped order by attnum)
from pg_type t
join pg_namespace n on n.oid = t.typnamespace
left join pg_range r on r.rngtypid = t.oid
left join pg_depend d on d.classid = 'pg_type'::regclass and d.objid = t.oid and d.deptype = 'e'
left join pg_extension e on e.oid = d.refobjid
where t.oid = $1
