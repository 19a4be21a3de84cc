"""Sixty faulty attention kernels and their three correct twins.

A model wrote this set without sight of attncheck's generator, from the contract in docs/own-backend.md alone.
Its categories are model-labelled.

`FAULTS` maps a name to a `Fault`, and `CORRECT` maps a name to a kernel. `blind:NAME` is a backend for any of
those names. `python -m blind`, run from benchmarks/, checks the correct kernels and every fault's witness.
"""

from . import conditions, conditions_backward, other, production, serving  # noqa: F401 (these fill FAULTS)
from .registry import CORRECT, FAULTS, Fault

__all__ = ["CORRECT", "FAULTS", "Fault"]


def __getattr__(name):
    if name in CORRECT:
        return CORRECT[name]
    if name in FAULTS:
        return FAULTS[name].kernel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
