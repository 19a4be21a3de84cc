"""Where a backend runs: in a worker process if it can be imported, else in this one."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import psutil

from attncheck.harness.data.call import Place, Request, Result
from attncheck.harness.errors import UsageError
from attncheck.harness.worker.forkserver import send

LOAD_SECONDS = 600.0
MOST_GROWTH = 300 * 2**20  # bytes
REUSED_BYTES = 31 * 2**20  # blocks up to this size, since mapping fresh memory takes a third of a large call's time
WORKER_SETTINGS = {
    "OMP_WAIT_POLICY": "PASSIVE",  # threads that spin between calls would starve the reference
    "KMP_BLOCKTIME": "0",
    "MALLOC_MMAP_THRESHOLD_": str(REUSED_BYTES),
    "MALLOC_TRIM_THRESHOLD_": str(4 * REUSED_BYTES),
}

# Hands over the attncheck folder alone: its parent folder may hold another torch.
BOOTSTRAP = """
import importlib.util, sys
if sys.version_info < (3, 10):
    sys.exit("attncheck needs Python 3.10 or newer")
if not sys.path[0]:
    del sys.path[0]
spec = importlib.util.spec_from_file_location("attncheck", sys.argv[1])
sys.modules["attncheck"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["attncheck"])
from attncheck.harness.worker.forkserver import main
main(int(sys.argv[2]))
"""


class Target(NamedTuple):
    name: str
    function: str | Callable[..., Any]  # "module:attribute", or the function itself
    python: str | None = None  # another interpreter

    @property
    def import_name(self) -> str:
        return self.function if isinstance(self.function, str) else self.name


class Process(Protocol):
    pid: int

    def load(self, target: Target) -> dict[str, Any]: ...
    def ask(self, method: str, *arguments: Any) -> Any: ...
    def execute(self, request: Request, timeout: float, meanwhile: Callable[[], object] | None = None) -> Result: ...
    def restart(self) -> None: ...
    def shed_memory(self) -> None: ...
    def close(self) -> None: ...


class ThisProcess:
    """No protection from crashes, hangs or the backend's own state."""

    def __init__(self, device: str | None) -> None:
        self.device, self.pid = device, os.getpid()

    def load(self, target: Target) -> dict[str, Any]:
        from attncheck.harness.worker.executor import Executor

        self.executor = Executor(target.function, target.name, self.device)
        return self.executor.describe()

    def ask(self, method: str, *arguments: Any) -> Any:
        return getattr(self.executor, method)(*arguments)

    def execute(self, request: Request, timeout: float, meanwhile: Callable[[], object] | None = None) -> Result:
        import torch

        with torch.random.fork_rng(devices=[]):  # the user's own tests go on from where they were
            return self.executor.execute(request)

    def restart(self) -> None:
        pass

    def shed_memory(self) -> None:
        pass

    def close(self) -> None:
        pass


class _Died(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


class Worker:
    """Runs the backend in a process of its own, which is replaced when it dies or hangs."""

    def __init__(self, python: str | None, device: str | None) -> None:
        self.python, self.device = python, device
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.control, theirs = socket.socketpair()
        self.replies = self.control.makefile("rb", buffering=0)
        self.connection: Connection | None = None
        self.child = 0  # while there is none
        self.settled_bytes = 0
        package = Path(__file__).parents[2] / "__init__.py"
        command = [python or sys.executable, "-u", "-c", BOOTSTRAP, str(package), str(theirs.fileno())]
        try:
            self.server = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=WORKER_SETTINGS | os.environ,
            )
        except OSError as error:
            raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None
        finally:
            theirs.close()
        self.pid = self.server.pid

    def load(self, target: Target) -> dict[str, Any]:
        self.restart()
        self.target = target
        self._connect()
        return self.facts

    def ask(self, method: str, *arguments: Any) -> Any:
        self._connect()
        try:
            return self._exchange(method, arguments, LOAD_SECONDS)
        except _Died as death:
            raise UsageError(f"the worker for {self.target.name} {death.result.message}") from None

    def execute(self, request: Request, timeout: float, meanwhile: Callable[[], object] | None = None) -> Result:
        self._connect()
        try:
            result: Result = self._exchange("execute", (request,), timeout, meanwhile)
        except _Died as death:
            return death.result
        if result.status == "crash":  # of its device: the process lives, but can do no more
            self.restart()
        return result

    def restart(self) -> None:
        if self.connection:
            self._end_child()

    def shed_memory(self) -> None:
        """Libraries keep something for each shape, so a process that has grown since it was first asked is replaced."""
        if self.connection:
            with contextlib.suppress(psutil.NoSuchProcess):
                resident = psutil.Process(self.child).memory_info().rss
                self.settled_bytes = self.settled_bytes or resident
                if resident > self.settled_bytes + MOST_GROWTH:
                    self._end_child()

    def close(self) -> None:
        for group in (self.child, self.server.pid):
            _kill(group)
        self.server.wait()
        for resource in (self.connection, self.replies, self.control, self.log):
            if resource:
                resource.close()

    def _connect(self) -> None:
        if self.connection:
            return
        ours, theirs = socket.socketpair()
        self.connection, self.settled_bytes = Connection(ours.detach()), 0
        paths = [os.getcwd(), *([] if self.python else filter(None, sys.path))]
        try:
            with theirs:
                socket.send_fds(self.control, [b"f"], [theirs.fileno()])
            self.child = int(self.replies.readline())
            arguments = (self.target.function, self.target.name, self.device, paths)
            self.facts: dict[str, Any] = self._exchange("load", arguments, LOAD_SECONDS)
        except _Died as death:
            raise UsageError(f"loading {self.target.name}, the worker {death.result.message}") from None
        except (OSError, ValueError):
            python = self.python or sys.executable
            raise UsageError(f"{python} could not start a worker. {self._last_words()}") from None

    def _exchange(
        self, method: str, arguments: tuple[Any, ...], timeout: float, meanwhile: Callable[[], object] | None = None
    ) -> Any:
        assert self.connection
        self.log.truncate(0)
        self.log.seek(0)
        with contextlib.suppress(OSError):  # then it has died, which the wait below finds
            send(self.connection, (method, arguments))
        if meanwhile:
            self._do_while_it_works(meanwhile)
        try:
            # The server tells of a death too: a process that the backend forked may hold the connection open.
            ready = wait([self.connection, self.control], timeout)
            if not ready:
                self._end_child()
                raise _Died(Result("hang", f"did not return within {timeout:g} s"))
            if self.connection not in ready:
                raise EOFError
            reply = self.connection.recv()
        except (EOFError, OSError):
            raise _Died(self._crash(self._end_child())) from None
        if isinstance(reply, UsageError):
            raise reply
        return reply

    def _do_while_it_works(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException:
            self.restart()  # or its reply would be taken for that of the next call
            raise

    def _crash(self, status: int) -> Result:
        names = {-member.value: member.name for member in signal.Signals}
        how = f"exited with {status}" if status >= 0 else f"was killed by {names.get(status, f'signal {-status}')}"
        message = f"{how}. {self._last_words()}".strip(". ")
        # SIGKILL is what a system that is out of memory sends.
        return Result("crash", message, Place(line=f"status {status}"), lacked_memory=status == -signal.SIGKILL)

    def _end_child(self) -> int:
        assert self.connection
        _kill(self.child)
        self.connection.close()
        self.connection, self.child = None, 0
        return int(self.replies.readline() or -signal.SIGKILL)

    def _last_words(self) -> str:
        """The last line printed before any dump of the stack."""
        self.log.seek(0)
        text = self.log.read().decode(errors="replace").partition("Fatal Python error")[0]
        return text.strip().rpartition("\n")[2][:300]


def _kill(group: int) -> None:
    if group:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)


def start(target: Target, device: str | None) -> Process:
    return Worker(target.python, device) if isinstance(target.function, str) else ThisProcess(device)
