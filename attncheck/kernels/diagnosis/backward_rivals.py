"""Rival explanations for a wrong gradient beside a right output."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from attncheck.harness.data.dtypes import FORMATS, Array
from attncheck.harness.data.evidence import excess
from attncheck.kernels.call import Call
from attncheck.kernels.contract import Spec
from attncheck.kernels.diagnosis.rivals import rivals
from attncheck.kernels.features.definition import Rival
from attncheck.kernels.measures import summed_to
from attncheck.kernels.oracle.expected import expect
from attncheck.kernels.oracle.problem import Problem, unfold
from attncheck.kernels.oracle.reference import Forward, backward, forward


def gradient_fits(call: Call, name: str, got: Array, spec: Spec, among: Collection[str] | None) -> Iterator[Rival]:
    """The rivals that reproduce every element of the gradient `name`."""
    judged = expect(call, spec).ranges.get(name)
    if judged is None or call.rows is not None or not np.isfinite(got).all():
        return
    allowed = judged.allowed + (8 * FORMATS[call.case.dtype].roundoff + 1e-5) * abs(got).max()
    p = unfold(call, spec)
    f = forward(p)
    for rival, per_head in (*_formula_slips(name, call, p, f), *_other_problems(name, call, spec, f, among)):
        if (among is None or rival.sentence in among) and excess(
            got, summed_to(got.shape, per_head), allowed
        ).max() <= 1:
            yield rival


def _gradient(name: str, p: Problem, f: Forward) -> Array:
    return getattr(backward(p, f), "dscores" if name == "dbias" else name)


def _formula_slips(name: str, call: Call, p: Problem, f: Forward) -> Iterator[tuple[Rival, Array]]:
    right = _gradient(name, p, f)
    if name == "dbias":
        yield Rival("bias_scaled", "dbias is multiplied by the scale"), right * p.scale
    elif name != "dv" and p.scale:
        yield Rival("wrong_scale", f"{name} lacks its factor of the scale"), right / p.scale
        yield Rival("wrong_scale", f"{name} is multiplied by the scale twice"), right * p.scale
        yield Rival("wrong_scale", f"{name} uses the default scale"), right / p.scale * p.q.shape[-1] ** -0.5
    sentence = "backward leaves rowsum(dout * out) out of the softmax's derivative"
    yield Rival("row_term_missing", sentence), _gradient(name, p, f._replace(out=f.out * 0))
    sentence = "backward leaves out the soft cap's derivative"
    yield Rival("softcap_derivative_missing", sentence), _gradient(name, replace(p, softcap=None), f)
    if name in ("dk", "dv") and (group := call.case.group) > 1:
        place = np.arange(call.case.q_heads)[:, None, None] % group
        shares = {"is the first one's": place == 0, "is the last one's": place == group - 1, "is their mean": 1 / group}
        for how, share in shares.items():
            yield Rival("group_not_summed", f"{name} is not summed over a group's query heads: it {how}"), right * share


def _other_problems(
    name: str, call: Call, spec: Spec, right: Forward, among: Collection[str] | None
) -> Iterator[tuple[Rival, Array]]:
    """Each forward mistake, made in backward alone: from scratch, or from the saved output and LSE."""
    for rival in rivals(call, spec):
        rival = rival._replace(sentence=f"in backward alone, {rival.sentence}")
        # A rival that gives the scores ready-made has no derivative of its own.
        ready_made = rival.problem and rival.problem.softcap != call.options.get("softcap")
        if (
            (among is None or rival.sentence in among)
            and not (rival.last_resort or ready_made)
            and rival.empty_rows is None
        ):
            p = rival.problem or unfold(rival.call or call, replace(spec, **(rival.spec or {})))
            f = forward(p)
            yield rival, _gradient(name, p, f)
            yield rival, _gradient(name, p, f._replace(weights=f.weights * np.exp(f.lse - right.lse), out=right.out))
