"""The user's own model: where the search spends most of its time, and which faults it can meet."""

from collections.abc import Iterator
from typing import cast

from attncheck.harness.choices import Draw, chance, one_of, weighted
from attncheck.harness.data.case import MAX_ELEMENTS
from attncheck.harness.data.workload import Workload
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.lab import LARGEST_COST, Lab
from attncheck.harness.subject import Subject
from attncheck.kernels.case import Case
from attncheck.kernels.features import FEATURES
from attncheck.kernels.generation.cost import cost

SECONDS = 30.0
OF_THE_MODEL = [feature.field for feature in FEATURES if feature.of_the_model]


def pin(workload: Workload, case: Case) -> Case:
    """The case as this model would make it. Masks, layouts and values stay: any caller may vary those."""
    return case.without(*OF_THE_MODEL).edit(
        q_heads=workload.q_heads,
        kv_heads=workload.kv_heads or workload.q_heads,
        q_len=min(case.q_len, workload.max_len),
        kv_len=min(case.kv_len, workload.max_len),
        head_dim=workload.head_dim,
        v_dim=workload.v_dim,
        dtype=workload.dtype or case.dtype,
        window=(workload.window - 1, None) if workload.window and case.window else None,
        softcap=workload.softcap,
        scale=workload.scale,
        alibi=workload.alibi,
        sinks=(case.sinks or "normal") if workload.sinks else None,
    )


def as_the_model(workload: Workload, case: Case) -> Case:
    return pin(workload, case.edit(batch=1, q_len=2, kv_len=2))


def focus(draw: Draw, workload: Workload, case: Case) -> Case:
    """Pins a share of the cases. They are far larger than the rest, so they take most of the time."""
    if not draw(chance("as the model", 0.4)):
        return case
    case = pin(workload, case).edit(batch=min(case.batch, 2))
    if draw(chance("long context", 0.04)):
        return _with_long_context(draw, workload, case)
    while cost(case) > 1.5e6 and (case.q_len > 1 or case.kv_len > 4):
        longer = "q_len" if case.q_len > max(1, case.kv_len // 4) else "kv_len"
        case = case.without("sequences", "q_lens").edit(**{longer: getattr(case, longer) // 2 | 1})
    return case


def longest_context(workload: Workload) -> int:
    """That one KV head can have in bounded memory."""
    return min(workload.max_len, MAX_ELEMENTS // 16 // max(workload.head_dim, workload.v_dim or 0))


def _with_long_context(draw: Draw, workload: Workload, case: Case) -> Case:
    edges = [workload.max_len]
    if workload.window:
        edges += [workload.window + 1, 2 * workload.window]
    kv_len = min(longest_context(workload), draw(one_of("context", edges)))
    kv_len = max(1, kv_len - draw(weighted("context short by", {0: 2, 1: 1, 37: 1})))
    case = case.without("sequences", "q_lens", "page_size", "cache_rows", "mask", "bias", "grads")
    case = case.edit(kv_len=kv_len, kv_lens=case.kv_lens and (max(1, kv_len - 5),))
    # One KV head and its group keep a long context in bounded memory.
    group = max(1, min(case.group, 2**20 // kv_len))
    return case.edit(batch=1, kv_heads=1, group=group, q_len=draw(weighted("new tokens", {1: 2, 4: 1, 33: 1})))


def model_meets(workload: Workload, fault: Fault, subject: Subject) -> bool | None:
    """Whether it shows with the model's own heads, dims, dtype and options. None if that could not be tried."""
    lab, untried = Lab(subject, SECONDS), False
    for reproducer in [each for _, each in fault.sightings] or [fault.reproducer]:
        shrunk = cast(Case, reproducer.case)
        for case in _pinned_cases(workload, shrunk):
            fitting = next(filter(_fits_in_memory, _with_fewer_heads(case, shrunk)), None)
            if fitting is None or not reproducer.confirmed:
                untried = True
                continue
            moved = lab.moved(reproducer, fitting)
            if moved is None or not _is_the_models(workload, cast(Case, moved.case)):
                continue
            if lab.fails_near(reproducer, moved.case, seeds=1):
                return True
    return None if untried or lab.out_of_time else False


def _pinned_cases(workload: Workload, shrunk: Case) -> Iterator[Case]:
    pinned = pin(workload, shrunk)
    yield pinned
    if pinned.window:  # a model's window shows only past its own length
        yield pinned.edit(kv_len=min(workload.max_len, shrunk.kv_len + (workload.window or 0)))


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
    pinned = pin(workload, case)
    same_grouping = pinned.group == case.group or not _fits_in_memory(case.edit(group=pinned.group))
    return same_grouping and pinned.edit(kv_heads=case.kv_heads, q_heads=case.q_heads) == case
