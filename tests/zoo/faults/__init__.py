"""Faulty kernels by topic. Each class has one defect, and its name is the fault's name."""

# ruff: noqa: F401
from . import (
    backward,
    cache,
    dropout,
    empty_rows,
    heads,
    hygiene,
    layout,
    lse,
    masks,
    numerics,
    packed,
    positions,
    scores,
    tiles,
)

# isort: split
# Last, so that the benchmarks' samples of every n-th fault keep the faults that they had.
from . import engines, production
