"""Whether the user's model can meet a fault."""

from collections.abc import Iterator

from attncheck.harness.case import Case
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.lab import Lab, Reproducer
from attncheck.harness.generation.cost import LARGEST_COST, cost
from attncheck.harness.generation.workload import Workload
from attncheck.harness.subject import Subject

SECONDS = 30.0


def model_meets(workload: Workload, fault: Fault, subject: Subject) -> bool | None:
    """Whether it shows with the model's own heads, dims, dtype and options. None if that could not be tried."""
    lab, untried = Lab(subject, SECONDS), False
    for known in fault.reproducers or [fault.known]:
        for case in _as_the_model(workload, known):
            fitting = next(filter(_fits_in_memory, _with_fewer_heads(case, known.case)), None)
            if fitting is None or not known.confirmed:
                untried = True
                continue
            moved = lab.moved(known, fitting)
            if moved and _is_the_models(workload, moved.case) and lab.fails_near(known, moved.case, seeds=1):
                return True
    return None if untried or lab.out_of_time else False


def _as_the_model(workload: Workload, known: Reproducer) -> Iterator[Case]:
    pinned = workload.pin(known.case)
    yield pinned
    if pinned.window:  # a model's window shows only past its own length
        yield pinned.edit(kv_len=min(workload.max_len, known.case.kv_len + (workload.window or 0)))


def _with_fewer_heads(case: Case, shrunk: Case) -> Iterator[Case]:
    """A long context is tried with fewer heads than the model has, but with as many as the fault needs."""
    yield case
    case = case.edit(kv_heads=min(case.kv_heads, shrunk.kv_heads))
    yield case
    yield case.edit(group=min(case.group, shrunk.group))


def _fits_in_memory(case: Case) -> bool:
    return cost(case) <= LARGEST_COST


def _is_the_models(workload: Workload, case: Case) -> bool:
    """The backend's limits may have moved the case off the model's values."""
    pinned = workload.pin(case)
    same_grouping = pinned.group == case.group or not _fits_in_memory(case.edit(group=pinned.group))
    return same_grouping and pinned.edit(kv_heads=case.kv_heads, q_heads=case.q_heads) == case
