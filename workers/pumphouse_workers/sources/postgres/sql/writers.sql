-- Transactions that may have written to the tables in $1. They keep this lock until their
-- commit is visible.
select distinct virtualtransaction from pg_locks
where locktype = 'relation' and relation = any($1::oid[]) and granted
  and database = (select oid from pg_database where datname = current_database())
  and mode in ('RowExclusiveLock', 'AccessExclusiveLock')
