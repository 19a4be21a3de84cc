"""Sixty faulty attention kernels and their three correct twins.

A model wrote this set without sight of attncheck's generator, from the contract in docs/own-backend.md alone.
Its categories are model-labelled.

`FAULTS` maps a name to a `Fault`, and `CORRECT` maps a name to a kernel. `blind:NAME` is a backend for any of
those names. `python -m blind`, run from benchmarks/, checks the correct kernels and every fault's witness.
"""

from . import conditions, conditions_backward, other, production, serving  # noqa: F401 (these fill FAULTS)
from .registry import CORRECT, FAULTS, Fault, finder_for

__all__ = ["CORRECT", "FAULTS", "Fault"]
__getattr__ = finder_for(FAULTS, __name__)
