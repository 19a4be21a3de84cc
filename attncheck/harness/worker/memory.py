"""Tells a case that was too large for the machine from a backend that asks for too much."""

import contextlib
import resource
from pathlib import Path

import psutil

from attncheck.harness.data.call import Result
from attncheck.harness.data.case import BaseCase

WORKSPACE = 2**28  # bytes that a library may take whatever the case
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def could_not_have_fitted(case: BaseCase, result: Result, worker: int) -> bool:
    """`worker` is the id of a process like the one that ran out of memory."""
    needed = WORKSPACE + case.kind.generous_bytes(case)
    free = free_host_bytes(worker) if result.free_device_bytes is None else result.free_device_bytes
    return needed > free and result.requested_bytes <= needed


def free_host_bytes(worker: int) -> int:
    used = psutil.Process(worker).memory_info()
    limits = [psutil.virtual_memory().available]
    for path in CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text()) - used.rss - psutil.Process().memory_info().rss)
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space - used.vms)
    return int(min(limits))
