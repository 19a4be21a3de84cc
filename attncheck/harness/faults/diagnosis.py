"""Names the rival explanation that reproduces a failure."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from attncheck.harness.call import GRADIENTS, Call, Result
from attncheck.harness.case import Case
from attncheck.harness.contract import Spec
from attncheck.harness.evidence import Failure, excess
from attncheck.harness.faults.backward_rivals import gradient_fits
from attncheck.harness.faults.lab import Lab, Reproducer
from attncheck.harness.faults.rivals import IN_GENERAL, Rival, rivals
from attncheck.harness.faults.trigger import MILD_LOGITS
from attncheck.harness.oracle.expected import Range, expect
from attncheck.harness.oracle.problem import unfold

LEAST_FAILING_PROBES = 3


class Explanation(NamedTuple):
    cause: str
    sentence: str
    option: str | None
    rivals: frozenset[str]  # those that fit alike
    cases: tuple[Case, ...]  # on which they reproduced the failure


def explain(lab: Lab, known: Reproducer) -> Explanation | None:
    """On a shrunk case many rivals coincide, so one is named only if it reproduces larger failures too."""
    if not explicable(known.failure) or known.before:
        return None
    failing, passing, output = [known.failure], [], known.failure.output
    for case in dict.fromkeys(_probes(known.case)):
        moved = lab.moved(known, case)
        if moved is None or lab.out_of_time:
            continue
        outcome = lab.outcome(moved)
        if outcome.trial and outcome.status == "passed":
            passing.append((outcome.trial.calls[-1], outcome.trial.results[-1]))
        elif outcome.failure and explicable(outcome.failure) and not lab.is_other(moved.step, outcome.failure):
            if output in GRADIENTS and outcome.failure.output not in GRADIENTS:
                return None  # the fault is not backward's alone
            if output in GRADIENTS or outcome.failure.output not in GRADIENTS:
                failing.append(outcome.failure)
    if len(failing) < LEAST_FAILING_PROBES:
        return None

    fitting = fits(failing[0].calls[-1], failing[0].result, lab.spec, output)
    for failure in failing[1:]:
        fitting = fits(failure.calls[-1], failure.result, lab.spec, output, fitting)
    if all(failure.symptom == "nan" for failure in failing):  # NaN looks the same whatever its source
        fitting = {sentence: rival for sentence, rival in fitting.items() if rival.cause == "empty_rows_nan"}
    elif not any(map(_telling, failing)):
        return None
    if all({failure.case.mask, failure.case.bias_holes} - {None, "all", "random"} for failure in failing):
        # One pattern leaves the same few keys visible each time, so which are dropped says nothing.
        fitting = {sentence: rival for sentence, rival in fitting.items() if not rival.last_resort}
    agreed = [fits(call, result, lab.spec, output, fitting) for call, result in passing]
    scores = {
        sentence: (sum(sentence in each for each in agreed), not rival.last_resort)
        for sentence, rival in fitting.items()
    }
    if any(not rival.last_resort for rival in fitting.values()):
        scores = {sentence: score for sentence, score in scores.items() if score[1] or score[0] == len(agreed)}
    best = [fitting[sentence] for sentence, score in scores.items() if score == max(scores.values())]
    # Between mistakes that give the same failures, only one that also predicts every pass can be preferred.
    contested = len({rival.cause for rival in fitting.values() if not rival.last_resort}) > 1
    if len({rival.cause for rival in best}) != 1 or (contested and max(scores.values())[0] < len(agreed)):
        return None
    sentence = best[0].sentence if len(best) == 1 else _in_general(best[0].cause, output)
    if sentence is None:
        return None
    alike = frozenset(rival.sentence for rival in best)
    return Explanation(best[0].cause, sentence, best[0].option, alike, tuple(each.case for each in failing))


def _in_general(cause: str, output: str) -> str | None:
    if cause not in IN_GENERAL:
        return None
    return f"in backward alone, {IN_GENERAL[cause]}" if output in GRADIENTS else IN_GENERAL[cause]


def _telling(failure: Failure) -> bool:
    """Zeros have many sources too, and with one key nearly every mistake gives that key's value."""
    assert failure.claim
    wrong = excess(failure.got, failure.claim.expected, failure.claim.allowed) > 1
    return failure.case.kv_len > 1 and bool(failure.got[wrong].any())


def explicable(failure: Failure) -> bool:
    claim = failure.claim
    if claim is None or claim.says:
        return False
    return claim.output in ("out", "lse") or (claim.output in GRADIENTS and failure.result.differentiable)


def fits(call: Call, result: Result, spec: Spec, output: str, among: Collection[str] | None = None) -> dict[str, Rival]:
    """The rivals, by sentence, that reproduce every element of a result's output and LSE, or of one gradient."""
    if (among is not None and not among) or output not in result.arrays:
        return {}
    with np.errstate(all="ignore"):
        if output in GRADIENTS:
            return {rival.sentence: rival for rival in gradient_fits(call, output, result[output], spec, among)}
        return {
            rival.sentence: rival
            for rival in rivals(call, spec)
            if (among is None or rival.sentence in among) and _reproduces(rival, call, result, spec)
        }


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


def _probes(case: Case) -> Iterator[Case]:
    """Cases like the shrunk one, with room and ordinary values."""
    case = case.without("values", "upstream", *(["logits"] * (case.logits in MILD_LOGITS)))
    case = case.edit(bias=case.bias and ("normal" if case.bias == "zero" else case.bias))
    varied = case.edit(mask=case.mask and "random", bias_holes=case.bias_holes and "random")
    for seed, (more_q, more_kv) in enumerate([(0, 0), (3, 3), (2, 6), (0, 5), (6, 1), (0, 32), (64, 64)]):
        base = varied if seed % 3 else case
        longer = base.edit(q_len=case.q_len + more_q, kv_len=case.kv_len + more_kv, seed=seed + 10)
        if case.kv_lens and seed:
            longer = longer.edit(kv_lens=(case.kv_lens[0] + more_kv, case.kv_lens[-1] + more_kv // 2))
        if case.sequences and seed:
            longer = longer.edit(sequences=tuple((q + more_q, kv + more_kv) for q, kv in case.sequences))
        if case.window and seed % 2:
            longer = longer.edit(window=tuple(x if x is None else x + 1 + i for i, x in enumerate(case.window)))
        yield longer
        if longer.window and None in longer.window and seed == 3:  # an open side hides where the window lies
            yield longer.edit(window=tuple(1 if side is None else side for side in longer.window))
        if case.scores < 2**14 and seed < 5:
            wider = {"head_dim": max(case.head_dim, (6, 12, 20)[seed % 3]), "scale": case.scale and case.scale * 0.75}
            wider["v_dim"] = case.v_dim and max(case.v_dim, (5, 9, 3)[seed % 3])
            yield longer.edit(batch=max(2, case.batch), kv_heads=max(2 + seed % 2, case.kv_heads), **wider)
    if 8 < case.kv_len < 2**14 and not (case.kv_lens or case.sequences):  # a second and a third tile
        yield from (case.edit(kv_len=times * case.kv_len + 3, seed=times) for times in (2, 3))
