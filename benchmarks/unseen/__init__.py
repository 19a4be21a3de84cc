"""Thirty-two more faulty attention kernels, written after the generator had been tuned on `blind` and `held_out`.

A model wrote this set from the contract in docs/own-backend.md alone, without sight of attncheck's generator.
Its categories are model-labelled. The correct twins are those of `blind`.

`FAULTS` maps a name to a `blind.Fault`, and `CORRECT` maps a name to a kernel. `unseen:NAME` is a backend for any
of those names. `python -m unseen`, run from benchmarks/, checks the correct kernels and every fault's witness.
"""

from blind.registry import CORRECT, Fault, finder_for

from . import caches, conditions, conditions_backward, packed, production  # noqa: F401 (these fill FAULTS)
from .registry import FAULTS

__all__ = ["CORRECT", "FAULTS", "Fault"]
__getattr__ = finder_for(FAULTS, __name__)
