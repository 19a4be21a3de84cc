"""The table of this set's faults."""

from blind.registry import Fault, decorator_for

FAULTS: dict[str, Fault] = {}
fault = decorator_for(FAULTS, __package__)
