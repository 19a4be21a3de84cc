"""Where a failure's wrong values lie, as a plain observation."""

import numpy as np

from attncheck.harness.data.dtypes import Array
from attncheck.harness.data.evidence import Claim, Failure, Location, excess
from attncheck.kernels.call import GRADIENTS, Call
from attncheck.kernels.contract import Spec
from attncheck.kernels.oracle.problem import unfold
from attncheck.kernels.oracle.reference import forward
from attncheck.kernels.pieces import is_too_large_for_one_piece

OUTPUTS = {"out": "the output", "lse": "the LSE", "k": "the key cache", "v": "the value cache"}
ROWS: dict[str, str] = {
    "no_visible_key": "rows with no visible key",
    "extreme_scores": "rows whose top score is beyond ±80",
    "leading_keys_hidden": "rows whose leading keys are hidden",
}


def locate_error(failure: Failure, spec: Spec) -> Location:
    claim, call = failure.claim, failure.calls[-1]
    assert isinstance(call, Call)
    if failure.place.claims:
        return Location("; ".join(failure.place.claims))
    if claim is None:
        return Location(failure.message)
    if claim.output in GRADIENTS and not failure.result.differentiable:
        return Location("the output has no grad_fn, so gradients are lost, though other calls have a backward pass")

    name = OUTPUTS.get(claim.output, claim.output)
    wrong = excess(failure.got, claim.expected, claim.allowed) > 1
    what = f"{name} is {'NaN or infinite' if failure.symptom == 'nan' else 'wrong'}"
    if claim.output in ("out", "lse", "dq") and call.rows is None and not is_too_large_for_one_piece(call):
        rows = _kind_of_rows(wrong, call, spec)
        if rows:
            return Location(f"{what} on {ROWS[rows]}", rows)
    with np.errstate(all="ignore"):
        ratios = (failure.got / claim.expected)[wrong]
    if ratios.size > 1 and np.isfinite(ratios).all() and np.ptp(ratios) < 1e-3 * abs(ratios[0]):
        return Location(f"{name} is {ratios[0]:.4g} times the right value")
    spans = _spans(wrong, claim)
    return Location(f"{what} at {', '.join(spans)}" if spans else what)


def _kind_of_rows(wrong: Array, call: Call, spec: Spec) -> str | None:
    rows = wrong.reshape(*wrong.shape[:3], -1).any(-1)
    problem = unfold(call, spec)
    visible = problem.visible[rows]
    if not visible.any():
        return "no_visible_key"
    if (abs(forward(problem).lse[rows]) > 80).all():  # where exp leaves float32
        return "extreme_scores"
    is_packed = call.case.sequences or call.case.q_lens  # then the leading keys are other sequences'
    if not is_packed and visible.argmax(-1).min() >= 8:
        return "leading_keys_hidden"
    return None


def _spans(wrong: Array, claim: Claim) -> list[str]:
    if claim.output == "dbias":
        return []
    roles = ("batch row", "head", "key" if claim.output in ("dk", "dv", "k", "v") else "query", "column")
    spans = []
    for role, indices, length in zip(roles, map(np.unique, np.nonzero(wrong)), wrong.shape, strict=False):
        if len(indices) < length:
            spans.append(f"{role} {indices[0]}" + (f" to {indices[-1]}" if len(indices) > 1 else ""))
    return spans
