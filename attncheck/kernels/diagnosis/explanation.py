"""Names the rival explanation that reproduces a failure."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from attncheck.harness.data.call import BaseCall, Result
from attncheck.harness.data.evidence import Explanation, Failure, excess
from attncheck.harness.faults.lab import Lab, Reproducer
from attncheck.harness.trial import BaseTrial
from attncheck.kernels.call import GRADIENTS, Call
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.diagnosis.backward_rivals import gradient_fits
from attncheck.kernels.diagnosis.experiments import per_row
from attncheck.kernels.diagnosis.rivals import IN_GENERAL, rivals
from attncheck.kernels.diagnosis.traits import MILD_LOGITS
from attncheck.kernels.features import FEATURES
from attncheck.kernels.features.definition import Rival
from attncheck.kernels.features.positions import moved_window
from attncheck.kernels.oracle.expected import Range, expect
from attncheck.kernels.oracle.problem import unfold
from attncheck.kernels.pieces import is_too_large_for_one_piece

LEAST_FAILING_PROBES = 3
MORE_QUERIES_AND_KEYS = [(0, 0), (3, 3), (2, 6), (0, 5), (6, 1), (0, 32), (64, 64)]

Rivals = dict[str, Rival]  # by sentence


@dataclass
class Probes:
    """How the backend did on cases near the shrunk one."""

    failing: list[Failure]
    passing: list[BaseTrial] = field(default_factory=list)


def explain(lab: Lab, reproducer: Reproducer) -> Explanation | None:
    """On a shrunk case many rivals coincide, so one is named only if it reproduces larger failures too."""
    if not _is_explicable(reproducer.failure) or reproducer.before:
        return None
    spec, output = cast(Spec, lab.spec), reproducer.failure.output
    probes = _run_probes(lab, reproducer)
    if probes is None or len(probes.failing) < LEAST_FAILING_PROBES:
        return None
    fitting = _credible(_fitting_every_failure(probes.failing, spec, output), probes.failing)
    best = _best_at_predicting_passes(fitting, probes.passing, spec, output)
    if len({rival.cause for rival in best}) != 1:
        return None
    cause = best[0].cause
    sentence = best[0].sentence if len(best) == 1 else _in_general(cause, output)
    if sentence is None:
        return None
    alike = frozenset(rival.sentence for rival in best)
    return Explanation(cause, sentence, best[0].option, alike, tuple(each.case for each in probes.failing))


def fitting_rivals(failure: Failure, spec: Spec, among: Collection[str]) -> list[str]:
    if not _is_explicable(failure):
        return []
    return list(_fitting(failure.calls[-1], failure.result, spec, failure.output, among))


def _run_probes(lab: Lab, reproducer: Reproducer) -> Probes | None:
    """None if a fault that seemed to be backward's alone shows in forward too."""
    probes, in_backward = Probes([reproducer.failure]), reproducer.failure.output in GRADIENTS
    for case in dict.fromkeys(_cases_near(cast(Case, reproducer.case))):
        moved = lab.moved(reproducer, case)
        if moved is None or lab.out_of_time:
            continue
        trial = lab.attempt(moved)
        failure = trial.failure
        if trial.status == "passed":
            probes.passing.append(trial)
        if failure is None or not _is_explicable(failure) or lab.is_other(moved.step, failure):
            continue
        if (failure.output in GRADIENTS) == in_backward:
            probes.failing.append(failure)
        elif in_backward:
            return None
    return probes


def _fitting_every_failure(failures: list[Failure], spec: Spec, output: str) -> Rivals:
    fitting = None
    for failure in failures:
        fitting = _fitting(failure.calls[-1], failure.result, spec, output, fitting)
    return fitting or {}


def _credible(fitting: Rivals, failures: list[Failure]) -> Rivals:
    """Less the rivals that these failures would fit whatever their cause."""
    if all(failure.symptom == "nan" for failure in failures):  # NaN looks the same whatever its source
        return {sentence: rival for sentence, rival in fitting.items() if rival.cause == "empty_rows_nan"}
    if not any(map(_is_telling, failures)):
        return {}
    if all(_has_structured_mask(cast(Case, failure.case)) for failure in failures):
        # One pattern leaves the same few keys visible each time, so which are dropped says nothing.
        return {sentence: rival for sentence, rival in fitting.items() if not rival.last_resort}
    return fitting


def _best_at_predicting_passes(fitting: Rivals, passes: list[BaseTrial], spec: Spec, output: str) -> list[Rival]:
    predicted = dict.fromkeys(fitting, 0)
    for trial in passes:
        for sentence in _fitting(trial.calls[-1], trial.results[-1], spec, output, fitting):
            predicted[sentence] += 1
    specific_causes = {rival.cause for rival in fitting.values() if not rival.last_resort}

    def is_in_the_running(rival: Rival) -> bool:
        if predicted[rival.sentence] == len(passes) or not specific_causes:
            return True
        # Between mistakes that give the same failures, only one that also predicts every pass can be preferred.
        return not rival.last_resort and len(specific_causes) == 1

    def merit(rival: Rival) -> tuple[int, bool]:
        return predicted[rival.sentence], not rival.last_resort

    running = list(filter(is_in_the_running, fitting.values()))
    highest = max(map(merit, running), default=None)
    return [rival for rival in running if merit(rival) == highest]


def _in_general(cause: str, output: str) -> str | None:
    if cause not in IN_GENERAL:
        return None
    return f"in backward alone, {IN_GENERAL[cause]}" if output in GRADIENTS else IN_GENERAL[cause]


def _has_structured_mask(case: Case) -> bool:
    return not {case.mask, case.bias_holes} <= {None, "all", "random"}


def _is_telling(failure: Failure) -> bool:
    """Zeros have many sources too, and with one key nearly every mistake gives that key's value."""
    assert failure.claim
    wrong = excess(failure.got, failure.claim.expected, failure.claim.allowed) > 1
    return cast(Case, failure.case).kv_len > 1 and bool(failure.got[wrong].any())


def _is_explicable(failure: Failure) -> bool:
    claim = failure.claim
    if claim is None or claim.says or is_too_large_for_one_piece(cast(Call, failure.calls[-1])):
        return False
    return claim.output in ("out", "lse") or (claim.output in GRADIENTS and failure.result.differentiable)


def _fitting(call: BaseCall, result: Result, spec: Spec, output: str, among: Collection[str] | None = None) -> Rivals:
    """The rivals that reproduce every element of a result's output and LSE, or of one gradient."""
    assert isinstance(call, Call)
    if (among is not None and not among) or output not in result.arrays or is_too_large_for_one_piece(call):
        return {}
    with np.errstate(all="ignore"):
        if output in GRADIENTS:
            return {rival.sentence: rival for rival in gradient_fits(call, output, result[output], spec, among)}
        candidates = (rival for rival in rivals(call, spec) if among is None or rival.sentence in among)
        return {rival.sentence: rival for rival in candidates if _reproduces(rival, call, result, spec)}


def _reproduces(rival: Rival, call: Call, result: Result, spec: Spec) -> bool:
    expected = expect(rival.call or call, replace(spec, **(rival.spec or {})), rival.problem, grads=False)
    ranges = {name: expected.ranges[name] for name in ("out", "lse") if name in expected.ranges}
    if expected.empty_rows and call.rows is None:
        empty, (value, allowed) = ~expected.problem.visible.any(-1, keepdims=True), ranges["out"]
        if rival.empty_rows is None:  # a kernel that hides a whole row by mistake may give NaN there
            by_mistake = empty & unfold(call, spec).visible.any(-1, keepdims=True) & np.isnan(result["out"])
            ranges["out"] = Range(value, np.where(by_mistake, np.inf, allowed))
        elif (empty & (result["out"] != 0)).any():
            rough = 0.02 * np.abs(np.nan_to_num(call["v"])).max()
            ranges = {"out": Range(np.where(empty, rival.empty_rows, value), np.where(empty, rough, allowed))}
    if any(excess(result[name], *judged).max() > 1 for name, judged in ranges.items()):
        return False
    return expected.sharp or bool(np.isnan(result["out"]).any())


def _cases_near(case: Case) -> Iterator[Case]:
    """Cases like the shrunk one, with room and ordinary values."""
    case = case.without("values", "upstream")
    if case.logits in MILD_LOGITS:
        case = case.without("logits")
    if case.bias == "zero":
        case = case.edit(bias="normal")
    for index, (more_q, more_kv) in enumerate(MORE_QUERIES_AND_KEYS):
        longer = _longer(case, more_q, more_kv).edit(seed=index + 10)
        if index % 3:
            longer = longer.edit(mask=case.mask and "random", bias_holes=case.bias_holes and "random")
        if case.window and index % 2:
            longer = longer.edit(window=moved_window(case.window, 1, 2))
        yield longer
        if longer.window and None in longer.window and index == 3:  # an open side hides where the window lies
            yield longer.edit(window=tuple(1 if side is None else side for side in longer.window))
        if index == 2:  # the smallest case has its fullest row first, and so looks as if the others were ignored
            yield longer.edit(**{name: numbers[::-1] for name, numbers in per_row(longer).items()})
        if case.scores < 2**14 and index < 5:
            yield _wider(longer, index)
    if 8 < case.kv_len < 2**14 and not (case.kv_lens or case.sequences):  # a second and a third tile
        yield from (case.edit(kv_len=times * case.kv_len + 3, seed=times) for times in (2, 3))


def _longer(case: Case, more_queries: int, more_keys: int) -> Case:
    fields: dict[str, Any] = {"q_len": case.q_len + more_queries, "kv_len": case.kv_len + more_keys}
    for feature in FEATURES:
        if feature.widened and case.has(feature.field) and more_keys:
            fields[feature.field] = feature.widened(case, more_queries, more_keys)
    return case.edit(**fields)


def _wider(case: Case, index: int) -> Case:
    return case.edit(
        batch=max(4 if index == 3 else 2, case.batch),
        kv_heads=max(2 + index % 2, case.kv_heads),
        head_dim=max(case.head_dim, (6, 12, 20)[index % 3]),
        v_dim=case.v_dim and max(case.v_dim, (5, 9, 3)[index % 3]),
        scale=case.scale and case.scale * 0.75,
    )
