"""Attention kernels for testing the harness: correct ones that round differently, and faulty ones.

`zoo:NAME` is a backend for every name in CORRECT, QUANTISED and FAULTS. With ZOO_FIXED=1 in the
environment a fault's name gives its fixed twin, as if the bug had been repaired.

The zoo shares no code with attncheck. Each fault's
`cause`, `needs` and `keys` are model-labelled. A `source` is the public report that a fault imitates.
"""

import os

from . import faults  # noqa: F401  (importing it fills FAULTS)
from .correct import CORRECT, QUANTISED
from .registry import FAULTS, Fault

__all__ = ["CORRECT", "FAULTS", "QUANTISED", "Fault"]


def __getattr__(name: str):
    if name in FAULTS:
        if os.environ.get("ZOO_FIXED") == "1":
            return CORRECT["serving" if FAULTS[name].serving else "plain"]
        return FAULTS[name].kernel
    for kernels in (CORRECT, QUANTISED):
        if name in kernels:
            return kernels[name]
    raise AttributeError(f"the zoo has no kernel named {name!r}")
