"""The worker's side: a process that imports torch once and forks a fresh child for each life of a backend.

It never runs an operator itself, since a fork after that hangs.
"""

import contextlib
import faulthandler
import io
import os
import pickle
import resource
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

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
            connection = Connection(descriptors[0])  # open until the exit, or the parent's kill would hide the status
            try:
                _serve(connection)
            except EOFError:
                pass
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        os.close(descriptors[0])
        control.send(f"{child}\n".encode())
        control.send(f"{os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}\n".encode())
    os._exit(0)


def _serve(connection: Connection) -> None:
    faulthandler.enable()
    executor = None
    while True:
        method, arguments, patience = connection.recv()
        signal.alarm(int(patience) + 10)  # so that a hung child does not outlive a parent that was killed
        try:
            if method == "load":
                executor = _load(*arguments)
                method, arguments = "describe", ()
            reply = getattr(executor, method)(*arguments)
        except UsageError as error:
            reply = error
        signal.alarm(0)
        send(connection, reply)


def _load(target: str, name: str, device: str | None, paths: list[str]) -> Any:
    try:
        from attncheck.harness.worker.executor import Executor
    except ImportError as error:
        raise UsageError(f"{sys.executable} needs torch and numpy to run {name}: {error}") from None
    sys.path[:0] = [path for path in paths if path not in sys.path]
    return Executor(target, name, device)
