"""The Redis that `pumphouse run` starts, which keeps its data in a state folder."""

import fcntl
import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis

from pumphouse.errors import BadInput, PumphouseError
from pumphouse.polling import attempts
from pumphouse_ops.local import stop_with_parent
from pumphouse_ops.local.servers import Redis

# How long to wait for the Redis of a killed `run`, which stays until its workers finish.
_PREDECESSOR_SECONDS = 30


def default_state_folder(files: Sequence[Path]) -> Path:
    """Return the state folder for these pipeline files, however they are spelt and ordered."""
    # Links are not followed, since a deployment may point one at each new version of a file.
    paths = sorted({os.path.abspath(each) for each in files})  # noqa: PTH100
    digest = hashlib.sha256(os.fsencode("\0".join(paths))).hexdigest()[:12]
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not base.is_absolute():
        try:
            base = Path.home() / ".local" / "state"
        except RuntimeError:
            cause = "This user has no home folder for `run` to keep its state in."
            raise BadInput("bad_state_dir", cause, "Name one with --state-dir.") from None
    return base / "pumphouse" / f"{Path(paths[0]).stem[:40]}-{digest}"


@contextmanager
def embedded_redis(state_folder: Path) -> Iterator["EmbeddedRedis"]:
    """Lock the state folder and run a Redis on it. Raise if another `run` is using it."""
    data = state_folder.absolute() / "redis"
    with ExitStack() as stack:
        try:
            state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Only this subfolder is forced private: others may need to read the state folder.
            data.mkdir(mode=0o700, exist_ok=True)
            data.chmod(0o700)
            run_lock = stack.enter_context((data / "run.lock").open("a"))
            server_lock = stack.enter_context((data / "server.lock").open("a"))
        except OSError as error:
            raise BadInput(
                "bad_state_dir",
                f"The state folder {state_folder} cannot be used: {error.strerror}.",
                "Name another with --state-dir.",
            ) from None
        if not _lock(run_lock.fileno()):
            raise PumphouseError(
                "state_in_use",
                f"Another `pumphouse run` is using {state_folder}.",
                "Stop that one first. For more workers, give it --processes.",
            )
        if not any(_lock(server_lock.fileno()) for _ in attempts(_PREDECESSOR_SECONDS, 0.05)):
            raise PumphouseError(
                "state_in_use",
                f"The Redis of an earlier `pumphouse run` is still using {state_folder}.",
                "Stop that run's workers. Its Redis then stops by itself.",
            )
        yield stack.enter_context(EmbeddedRedis(data, server_lock.fileno()))


def _lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


class EmbeddedRedis(Redis):
    """A persistent Redis that stops once nothing is left to use it.

    It runs until this process, and each child that inherits `lifeline`, has closed it or ended.
    """

    def __init__(self, data: Path, lock: int) -> None:
        super().__init__("appendonly yes", tcp=False)
        self._data = data
        self._lock = lock

    @property
    def lifeline(self) -> int:
        """The descriptor of the pipe that keeps this Redis running while it is open."""
        if not (self.process and self.process.stdin):
            raise RuntimeError("the embedded Redis has not been started")
        return self.process.stdin.fileno()

    def compact(self) -> None:
        """Start rewriting the append-only file, to drop the rows that have left the outbox."""
        # Redis refuses only if a rewrite is already running.
        with suppress(redis.ResponseError):
            self.command("BGREWRITEAOF")

    def stop(self, crash: bool = False) -> None:
        """Shut down cleanly, even with `crash`, so that every confirmed write is on disk."""
        if self.process:
            self.process.communicate()

    def _command(self) -> Sequence[str | Path]:
        # The socket stays in the temporary folder, since its path may have only about 100 bytes.
        paths = ["--dir", str(self._data), "--unixsocket", str(self.folder / "redis.sock")]
        return [sys.executable, "-m", stop_with_parent.__name__, *super()._command(), *paths]

    def _spawn(self, command: Sequence[str | Path]) -> "subprocess.Popen[bytes]":
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
                pass_fds=[self._lock],
            )

    def _start_watchdog(self, pid: int) -> None:
        """Start none: if `run` is killed, this Redis must stay up until its workers finish."""

    def _failure(self) -> PumphouseError:
        failure = super()._failure()
        remedy = f"If its data is damaged, delete {self._data}: the sinks keep what they have."
        return PumphouseError(failure.code, failure.cause, remedy)
