-- Changes with nearly any DDL that concerns publication $1, and costs far less than describing it.
with recursive published (oid) as (
  select r.prrelid from pg_publication_rel r join pg_publication p on p.oid = r.prpubid
  where p.pubname = $1
  union
  select inhrelid from pg_inherits join published on inhparent = published.oid)
select count(*), sum(hashtext(version)) from (
  select xmin::text from pg_class where relkind in ('r', 'p', 'f', 'c') and relpersistence <> 't'
  union all select xmin::text from pg_namespace
  union all select xmin::text from pg_enum
  union all select oid::text from published
  union all select r.oid::text from pg_publication_rel r where prrelid = any(array(table published))
  union all select xmin::text from pg_attribute where attrelid = any(array(table published))
  union all select xmin::text from pg_attrdef where adrelid = any(array(table published))
  union all select xmin::text from pg_index where indrelid = any(array(table published))
) rows (version)
