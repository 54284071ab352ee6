-- Makes a sink record each write to its bookkeeping, in the transaction that makes it.
create schema chaos;
create table chaos.journal (
  number bigint generated always as identity, at float8, kind text, backend int,
  placement bigint, epoch bigint, nonce text, position text
);

create function chaos.record() returns trigger language plpgsql as $$
begin
  insert into chaos.journal (at, kind, backend, placement, epoch, nonce, position)
  select extract(epoch from clock_timestamp()), tg_argv[0], pg_backend_pid(),
         placement, epoch, nonce, position
  from pumphouse.checkpoints;
  return null;
end $$;

create trigger fence after update of nonce on pumphouse.checkpoints
  for each row execute function chaos.record('fence');
create trigger commit after update of position on pumphouse.checkpoints
  for each row execute function chaos.record('commit');
create trigger copy after insert or update on pumphouse.tables
  for each row when (new.state::jsonb ->> 'status' <> 'followed' or new.state::jsonb ? 'copy') execute function chaos.record('copy');

alter table pumphouse.checkpoints enable always trigger fence, enable always trigger commit;
alter table pumphouse.tables enable always trigger copy;
