"""The table of unseen faults, kept apart from those of `blind` and `held_out`."""

from blind.registry import Fault, kernel_of, name_of

FAULTS: dict[str, Fault] = {}


def fault(category, witness):
    """Registers a direct subclass of a correct kernel, under its name in snake case."""

    def register(cls):
        kernel = kernel_of(cls)
        kernel.__module__ = __package__  # so that it is imported and pickled as `unseen.NAME`
        FAULTS[name_of(cls)] = Fault(kernel, name_of(cls.__base__), category, witness)
        return cls

    return register
