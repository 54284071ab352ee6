"""Detects a restore that needed no RESETLOGS, such as one from a snapshot of the disks.

Such a database uses its SCNs again. A resume token names the last commit before its offset, and
that must still be the last one there.
"""

from collections.abc import Iterator
from contextlib import closing, suppress

from pumphouse_workers.sources.oracle import logs
from pumphouse_workers.sources.oracle.server import RANK_BITS, Commit, Resume, Server
from pumphouse_workers.sources.read_only.assembler import HistoryLost
from pumphouse_workers.sources.read_only.database import RESTORED

_COMMITS = """
select scn, rs_id, to_char(timestamp, 'YYYY-MM-DD HH24:MI:SS') from v$logmnr_contents
where scn > :since and scn <= :through and operation_code = 7
"""


def check_incarnation(server: Server, resume: Resume) -> None:
    if resume.incarnation != server.incarnation():
        raise HistoryLost("The source is another database, or was opened with RESETLOGS.")


def check_last_commit(server: Server, resume: Resume, offset: int) -> None:
    """Raise `HistoryLost` unless the token's commit is still the last one up to the offset."""
    last = resume.last_commit
    if last is None:
        return
    # The last SCN whose commits are all before that offset.
    through = max(last.scn, ((offset + 1) >> RANK_BITS) - 1)
    if through > server.scn():
        raise HistoryLost(RESTORED)
    # After a quiet time, the log that has the commit may have been deleted.
    for since in (last.scn - 1, max(last.scn, resume.restart)):
        is_missing = since < last.scn
        try:
            for commit in _commits(server, since, through):
                is_missing &= commit != last
                if commit.scn > last.scn:
                    is_missing = True
                    break
        except HistoryLost:
            continue
        if is_missing:
            raise HistoryLost(RESTORED)
        return


def last_commit(server: Server, through: int) -> Commit | None:
    """Return the last commit up to an SCN, among those in the same log."""
    firsts = [each.first for each in server.files(through) if each.first <= through < each.next]
    with suppress(HistoryLost):
        since = max(firsts, default=through + 1) - 1
        return max(_commits(server, since, through), key=lambda each: each.scn, default=None)
    return None


def _commits(server: Server, since: int, through: int) -> Iterator[Commit]:
    threads = server.threads()
    through = min(through, logs.written_through(threads))
    if since >= through:
        return
    server.start_mining(logs.covering(since, through, threads, server.files(since)), since, through)
    container = {"container": server.container} if server.container else {}
    query = _COMMITS + "and src_con_name = :container" * bool(container)
    with closing(server.enter().stream(query, since=since, through=through, **container)) as found:
        yield from (Commit.of(*each) for each in found)
    server.end_mining()
