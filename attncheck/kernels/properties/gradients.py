"""The backward pass. Each of these holds the gradients to the reference, on the cases that show its fault."""

from attncheck.kernels.contract import Spec
from attncheck.kernels.features import HIDING
from attncheck.kernels.trial import Trial, invariant


def _run_backward(t: Trial) -> None:
    t.require_gradients(t.run())
    if not t.judged_gradients:
        t.skip("the bound leaves the case's gradients open")


def _exact(spec: Spec) -> bool:
    return not spec.approximate


@invariant(uses=["grads"], supported=_exact, weight=8, only_chooses_cases=True)
def gradients(t: Trial) -> None:
    """dq, dk, dv and dbias are within the forward bound pushed through the backward formulas."""
    _run_backward(t)


@invariant(
    uses=["grads"],
    any_of=[name for name in HIDING if name != "causal"],
    when=lambda c: {"k", "v"} & set(c.grads),
    supported=_exact,
    only_chooses_cases=True,
)
def hidden_key_gradients(t: Trial) -> None:
    """A key that no query sees enters no product, so its gradients are exactly 0."""
    _run_backward(t)
    if t.expected().problem.visible.any(2).all():
        t.skip("the case hides no key from every query")


@invariant(uses=["grads", "group"], when=lambda c: {"k", "v"} & set(c.grads), supported=_exact, only_chooses_cases=True)
def gqa_gradients(t: Trial) -> None:
    """A KV head's gradient is the sum over the query heads that read it."""
    _run_backward(t)


@invariant(
    uses=["grads"],
    any_of=HIDING,
    fixes={"empty_rows": True},
    supported=lambda s: _exact(s) and s.empty_rows == "zero",
    only_chooses_cases=True,
)
def empty_row_gradients(t: Trial) -> None:
    """A row with no visible key is constant, so it adds 0 to every gradient, and never NaN."""
    _run_backward(t)
    if not t.answer(t.call).empty_rows:
        t.skip("the case has no fully masked row")
