"""Which way each branch of Python code went during one call. That is how most backends choose a kernel."""

from __future__ import annotations

import contextlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType

from attncheck.harness.data.call import Branch

TOOL = 4  # one of the two ids that Python leaves unassigned
HARNESS = os.path.dirname(os.path.dirname(__file__))
STANDARD_LIBRARY = ("<frozen", sysconfig.get_path("stdlib"))


def is_the_backends(file: str) -> bool:
    """Packages may be installed inside the standard library's folder."""
    return not file.startswith(HARNESS) and ("-packages" in file or not file.startswith(STANDARD_LIBRARY))


@contextlib.contextmanager
def recorded_in(branches: list[Branch]) -> Iterator[None]:
    """Each once, so a loop costs nothing. None before Python 3.12."""
    if sys.version_info < (3, 12) or sys.monitoring.get_tool(TOOL):
        yield
        return
    monitoring, events = sys.monitoring, sys.monitoring.events

    def on_branch(code: CodeType, source: int, target: int) -> object:
        if is_the_backends(code.co_filename):
            branches.append(Branch(code.co_filename, code.co_firstlineno, source, target))
        return monitoring.DISABLE

    # Before 3.14 the two ways are one event, so only the way that a branch goes first is seen.
    ways = [events.BRANCH_LEFT, events.BRANCH_RIGHT] if sys.version_info >= (3, 14) else [events.BRANCH]
    monitoring.use_tool_id(TOOL, "attncheck")
    for way in ways:
        monitoring.register_callback(TOOL, way, on_branch)
    monitoring.restart_events()
    monitoring.set_events(TOOL, sum(ways))
    try:
        yield
    finally:
        monitoring.set_events(TOOL, 0)
        monitoring.free_tool_id(TOOL)
