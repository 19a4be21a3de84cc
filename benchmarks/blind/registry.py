"""The tables of correct and faulty kernels."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from .bases import Cache, Dense, Packed
from .calls import Call

CATEGORIES = ("conditions", "production", "serving", "other")


@dataclass(frozen=True)
class Fault:
    kernel: Callable
    base: str  # the name of its correct twin
    category: str
    witness: Callable[[], Call]  # builds, afresh each time, a call on which the twins differ


def name_of(cls):
    return re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()


def kernel_of(cls, package=__package__):
    """The class's callable, labelled so that it can be imported and pickled as `PACKAGE.NAME`."""
    kernel = cls.kernel()
    kernel.__name__ = kernel.__qualname__ = name_of(cls)
    kernel.__module__, kernel.__doc__ = package, cls.__doc__
    return kernel


CORRECT = {name_of(cls): kernel_of(cls) for cls in (Dense, Packed, Cache)}
FAULTS: dict[str, Fault] = {}


def decorator_for(faults, package):
    def fault(category, witness):
        """Registers a direct subclass of a correct kernel, under its name in snake case."""

        def register(cls):
            faults[name_of(cls)] = Fault(kernel_of(cls, package), name_of(cls.__base__), category, witness)
            return cls

        return register

    return fault


def finder_for(faults, package):
    """A package's `__getattr__`, which makes `PACKAGE:NAME` a backend."""

    def find(name):
        if name in CORRECT:
            return CORRECT[name]
        if name in faults:
            return faults[name].kernel
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


fault = decorator_for(FAULTS, __package__)
