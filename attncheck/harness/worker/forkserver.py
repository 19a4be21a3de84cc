"""The worker's side: a process that imports torch once and forks a fresh child for each life of a backend.

It never runs an operator itself, since a fork after that hangs.
"""

import contextlib
import faulthandler
import io
import os
import pickle
import resource
import select
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from attncheck.harness.errors import UsageError


class _PortablePickler(pickle.Pickler):
    """numpy 1 cannot read the pickles of numpy 2, and the two ends may have different ones."""

    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ == "ndarray":
            return type(value), (value.shape, value.dtype.str, bytearray(value.ravel().data))
        return NotImplemented


def send(connection: Connection, message: Any) -> None:
    stream = io.BytesIO()
    _PortablePickler(stream, protocol=5).dump(message)
    connection.send_bytes(stream.getbuffer())


def main(control_descriptor: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # elsewhere, even importing torch makes a fork unsafe
        with contextlib.suppress(ImportError):
            import attncheck.harness.worker.executor  # noqa: F401
    control = socket.socket(fileno=control_descriptor)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        child = os.fork()
        if not child:
            control.close()
            _live(descriptors[0])
        os.setpgid(child, child)  # so that whatever the backend starts ends with it
        os.close(descriptors[0])
        with contextlib.suppress(OSError):  # the parent may be gone already
            control.send(f"{child}\n".encode())
        status = _outlast(child, control)
        control.send(f"{status}\n".encode())
    os._exit(0)


def _outlast(child: int, control: socket.socket) -> int:
    """Waits for the child's end or the parent's, leaves nothing of the child running, and gives its status."""
    signalled, on_signal = socket.socketpair()
    with signalled, on_signal:
        on_signal.setblocking(False)
        signal.set_wakeup_fd(on_signal.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        ended, status = os.waitpid(child, os.WNOHANG)
        # The parent sends nothing while a child lives, so all that `control` can bring is its end.
        while not ended and control not in select.select([control, signalled], [], [])[0]:
            signalled.recv(64)
            ended, status = os.waitpid(child, os.WNOHANG)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(status) if ended else -signal.SIGKILL


def _live(descriptor: int) -> NoReturn:
    connection = Connection(descriptor)  # open until the exit, or the parent's kill would hide the status
    try:
        _serve(connection)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _serve(connection: Connection) -> None:
    faulthandler.enable()
    executor = None
    while True:
        method, arguments = connection.recv()
        try:
            if method == "load":
                executor = _load(*arguments)
                method, arguments = "describe", ()
            reply = getattr(executor, method)(*arguments)
        except UsageError as error:
            reply = error
        send(connection, reply)


def _load(target: str, name: str, device: str | None, paths: list[str]) -> Any:
    try:
        from attncheck.harness.worker.executor import Executor
    except ImportError as error:
        raise UsageError(f"{sys.executable} needs torch and numpy to run {name}: {error}") from None
    sys.path[:0] = [path for path in paths if path not in sys.path]
    return Executor(target, name, device)
