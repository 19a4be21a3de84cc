"""Attention kernels for testing the harness: correct ones that round differently, and faulty ones.

`zoo:NAME` is a backend for every name in CORRECT, QUANTISED and FAULTS. With ZOO_FIXED=1 in the
environment a fault's name gives its fixed twin, as if the bug had been repaired.

The zoo shares no code with attncheck. Each fault's
`cause`, `needs` and `keys` are model-labelled. A `source` is the public report that a fault imitates.
"""

import os
import sys

from . import faults  # noqa: F401  (importing it fills FAULTS)
from .correct import CORRECT, QUANTISED
from .engine_kernel import EngineKernel
from .registry import FAULTS, Fault

__all__ = ["CORRECT", "FAULTS", "QUANTISED", "Fault"]


def __getattr__(name: str):
    kernel = _kernel(name)
    # A repro script may import the zoo where attncheck is not installed, and needs no declarations.
    if hasattr(kernel, "declarations") and "attncheck" in sys.modules:
        return sys.modules["attncheck"].backend(kernel, **kernel.declarations)
    return kernel


def _kernel(name):
    if name in FAULTS:
        kernel = FAULTS[name].kernel
        if os.environ.get("ZOO_FIXED") != "1":
            return kernel
        if isinstance(kernel, EngineKernel):
            return CORRECT["engine"]
        return CORRECT["serving" if FAULTS[name].serving else "plain"]
    for kernels in (CORRECT, QUANTISED):
        if name in kernels:
            return kernels[name]
    raise AttributeError(f"the zoo has no kernel named {name!r}")
