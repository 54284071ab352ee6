"""Queries an instance's state and logs. In a container database, that is done at the root."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

from pydantic import BaseModel

from pumphouse.errors import Blocked
from pumphouse.formats import Added, Format, JsonCodec
from pumphouse_workers.sources.oracle.connection import Connection, quoted
from pumphouse_workers.sources.oracle.logs import LogFile, Thread
from pumphouse_workers.sources.read_only.offsets import Point

RANK_BITS = 32
_VIEWS = ("v$database", "v$thread", "v$log", "v$logfile", "v$archived_log", "gv$transaction")
_FILES = """
select thread#, sequence#, first_change#, next_change#, 1, name from v$archived_log
where status = 'A' and standby_dest = 'NO' and name is not null and next_change# > :since
  and resetlogs_change# = (select resetlogs_change# from v$database)
union all
select l.thread#, l.sequence#, l.first_change#, nvl(l.next_change#, 9223372036854775807), 0,
  min(f.member)
from v$log l join v$logfile f on f.group# = l.group#
where l.sequence# > 0 and l.status not in ('UNUSED', 'CLEARING') and f.status is null
group by l.thread#, l.sequence#, l.first_change#, l.next_change#
"""
_START = """
begin sys.dbms_logmnr.start_logmnr(startscn => :first_scn, endscn => :last_scn,
  options => sys.dbms_logmnr.dict_from_online_catalog + sys.dbms_logmnr.no_rowid_in_stmt); end;
"""


@dataclass(frozen=True)
class Commit:
    """Identifies a commit, so that a restore which reuses its SCN is noticed."""

    scn: int
    #: Its address in the redo log, and its time.
    record: str

    @classmethod
    def of(cls, scn: int, rs_id: str, at: str) -> "Commit":
        return cls(scn, f"{rs_id.strip()} {at}")


class Resume(BaseModel):
    """Oracle's resume token."""

    #: No transaction that commits later has a change at or before this SCN.
    restart: int
    incarnation: str
    #: The container's last commit up to the token's offset, in any table. None until one has been
    #: read.
    last_commit: Commit | None = None


RESUME = JsonCodec[Resume](
    Resume,
    Format(
        "Oracle's resume token",
        {"Resume": ("restart", "incarnation", Added("last_commit")), "Commit": ("scn", "record")},
    ),
)


def offset_after(scn: int) -> int:
    """Return the offset that follows every commit at that SCN."""
    return (scn + 1 << RANK_BITS) - 1


class Server:
    """Runs LogMiner, and reads the views that describe the logs."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.container: str | None
        self._user, self.container = connection.rows(
            "select user, case when sys_context('userenv', 'cdb_name') is not null"
            " then sys_context('userenv', 'con_name') end from dual"
        )[0]
        self._is_at_root = not self.container

    def enter(self) -> Connection:
        """Return the connection, after moving it to the root container if it is not there yet."""
        if not self._is_at_root:
            self.connection.move_to_root()
            self._is_at_root = True
        return self.connection

    def problems(self) -> Iterator[Blocked]:
        try:
            root = self.enter()
            for view in _VIEWS:
                root.rows(f"select 1 from {view} where 1 = 0")
            root.run("begin if 1 = 0 then sys.dbms_logmnr.end_logmnr; end if; end;")
            may_mine = root.rows("select 1 from session_privs where privilege = 'LOGMINING'")
        except Blocked:
            may_mine = []
        if not may_mine:
            rights, user = (
                "logmining, select_catalog_role, execute_catalog_role",
                quoted(self._user),
            )
            fix = f"grant {rights} to {user};"
            if self.container:
                fix = f"grant set container, {rights} to {user} container = all;"
            remedy = (
                "Let it. In a container database it must be a common user, and this is run "
                "at the root:"
            )
            yield Blocked(
                "source_denied", "This user may not use LogMiner.", remedy, sql=fix, recheck=True
            )
            return
        ((mode, minimal),) = root.rows("select log_mode, supplemental_log_data_min from v$database")
        if mode != "ARCHIVELOG":
            fix = (
                "shutdown immediate\nstartup mount\nalter database archivelog;\nalter "
                "database open;"
            )
            yield Blocked(
                "bad_setting",
                "The database keeps no archive logs.",
                "That takes a restart:",
                sql=fix,
                recheck=True,
            )
        if minimal == "NO":
            fix = "alter database add supplemental log data;"
            yield Blocked(
                "bad_setting",
                "The database has no supplemental logging.",
                "Turn it on, at the root:",
                sql=fix,
                recheck=True,
            )

    def logs_everything(self) -> tuple[bool, bool]:
        """Return whether every table logs all its columns, and whether each logs direct loads."""
        ((columns, loads),) = self.enter().rows(
            "select supplemental_log_data_all, force_logging from v$database"
        )
        return columns == "YES", loads == "YES"

    def scn(self) -> int:
        return int(self.enter().one("select current_scn from v$database"))

    def incarnation(self) -> str:
        return "{} {}".format(
            *self.enter().rows("select dbid, resetlogs_change# from v$database")[0]
        )

    def end(self, beside_tables: Connection) -> Point:
        """Return the current point, with a restart SCN before every open transaction.

        Whatever commits after the second SCN was open in between, or began after the first.
        """
        before = self.scn()
        # The root shows no other container's transactions.
        oldest = beside_tables.one("select min(start_scn) from gv$transaction where start_scn > 0")
        resume = Resume(restart=min(before, oldest or before) - 1, incarnation=self.incarnation())
        return Point(offset_after(self.scn()), RESUME.dump_text(resume))

    def threads(self) -> list[Thread]:
        rows = self.enter().rows(
            "select thread#, status, nvl(enable_change#, 0), nvl(last_redo_change#, 0) from "
            "v$thread"
        )
        return [Thread(number, status == "OPEN", *rest) for number, status, *rest in rows]

    def files(self, since: int) -> list[LogFile]:
        return [LogFile(*each) for each in self.enter().rows(_FILES, since=since)]

    def start_mining(self, files: Sequence[LogFile], since: int, through: int) -> None:
        root = self.enter()
        for each in files:
            root.run(
                "begin sys.dbms_logmnr.add_logfile(:name, sys.dbms_logmnr.addfile); end;",
                name=each.name,
            )
        root.run(_START, first_scn=since + 1, last_scn=through)

    def end_mining(self) -> None:
        self.enter().run("begin sys.dbms_logmnr.end_logmnr; end;")

    def own_schemas(self) -> list[str]:
        rows = self.enter().rows("select username from all_users where oracle_maintained = 'Y'")
        return [name for (name,) in rows]

    def zone(self) -> timedelta:
        text = self.enter().one("select to_char(systimestamp, 'TZH:TZM') from dual")
        return timedelta(hours=int(text[:3]), minutes=int(text[0] + text[4:]))
