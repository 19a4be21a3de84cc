"""A trial of a kernel: each call is judged against the float64 reference."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from attncheck.harness.data.call import Result
from attncheck.harness.data.evidence import ANY_FINITE, Failure
from attncheck.harness.errors import UsageError, suggest
from attncheck.harness.trial import BaseTrial, Property
from attncheck.kernels.call import GRADIENTS, Call
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FIELD_OF_KEYWORD
from attncheck.kernels.generation.build import stored, unstored
from attncheck.kernels.generation.limits import breaks_a_features_limits, fit
from attncheck.kernels.oracle.expected import ON_DEVICE_FROM, Answer, Expected, Range, expect, whichever_are_dropped
from attncheck.kernels.pieces import answer_in_pieces, is_in_pieces

RULED_OUT_BY_LIMITS = "the backend's limits rule out the changed call"


def invariant(**conditions: Any) -> Callable[[Callable[[Trial], None]], Property]:
    """Makes a property of a function. Its name is the pytest item's, and its docstring says why it holds."""
    names = list(conditions.get("fixes", ()))
    for key in ("uses", "any_of", "without", "avoids", "varies"):
        conditions[key] = tuple(conditions.get(key, ()))
        names += conditions[key]
    for name in names:
        if name not in (*Case.plain(), "group"):
            raise UsageError(f"a Case has no field {name!r}. {suggest(name, Case.plain())}")
    return lambda check: Property(check, **conditions)


class Trial(BaseTrial):
    case: Case
    spec: Spec
    call: Call

    judged_gradients = False
    _latest_expected: tuple[Call, Expected] | None = None
    _latest_answer: tuple[Call, Answer] | None = None

    @cached_property
    def dense(self) -> Call:
        """`call` before its keys and values were put into a cache, which is the form to change them in."""
        if not self.case.is_stored:
            return self.call
        return unstored(self.case, self.spec, np.random.default_rng(self.case.seed))

    def run(self, call: Any = None, *, judge: bool = True) -> Result:
        if call and call.case != self.case and breaks_a_features_limits(call.case, self.spec):
            self.skip(RULED_OUT_BY_LIMITS)
        return super().run(call, judge=judge)

    def run_stored(self, dense: Call, *, judge: bool = True) -> Result:
        """Runs a call that was made from `dense`, through the case's own cache."""
        asked, allowed = dense.case, fit(dense.case.edit(empty_rows=True), self.spec)
        same_features = all(getattr(asked, name) == getattr(allowed, name) for name in FIELD_OF_KEYWORD.values())
        if not same_features or asked.lengths != allowed.lengths:
            self.skip(RULED_OUT_BY_LIMITS)
        return self.run(stored(dense, self.rng), judge=judge)

    def expected(self, call: Call | None = None, grads: bool = True) -> Expected:
        call = call or self.call
        if not self._latest_expected or self._latest_expected[0] is not call:
            self._latest_expected = None  # at 128k keys, two at once are a gigabyte
            self._latest_expected = call, expect(call, self.spec, grads=grads, device=self._reference_device(call))
        return self._latest_expected[1]

    def answer(self, call: Call, grads: bool = True) -> Answer:
        """All of `expected` that a call of any size has."""
        if not is_in_pieces(call):
            return self.expected(call, grads)
        if not self._latest_answer or self._latest_answer[0] is not call:
            self._latest_answer = None
            self._latest_answer = call, answer_in_pieces(call, self.spec, grads, self._reference_device(call))
        return self._latest_answer[1]

    def _reference_device(self, call: Call) -> str | None:
        if not self.device.startswith("cuda") or call.case.scores < ON_DEVICE_FROM:
            return None
        import torch

        # The backend may run in another environment, whose torch sees a GPU where ours does not.
        return self.device if torch.cuda.is_available() else None

    def prepare_to_judge(self, call: Call) -> None:
        if self._reference_device(call):  # it would compete with the backend for the GPU's memory
            return
        with contextlib.suppress(ValueError, IndexError):  # the backend may yet refuse a call that makes no sense
            self.answer(call)

    def reuse(self, earlier: Trial) -> None:
        self.call, self._latest_expected = earlier.call, earlier._latest_expected
        self._latest_answer = earlier._latest_answer

    def open_error(self, call: Call) -> str | None:
        if call.case.bias_float32:
            return "a bias in another dtype than q's raises, which the contract leaves open"
        return None

    def judge(self, call: Call, result: Result) -> None:
        expected = self.answer(call, result.has_gradients)
        if expected.overflows:
            self.skip("q.k overflows the dtype, which the contract leaves open")
        dropped = bool(call.options.get("dropout_p"))
        ranges = whichever_are_dropped(expected) if dropped else expected.ranges
        if self.spec.approximate and call.case.logits != "zero":
            self._judge_roughly(call, ranges)
            return
        for name, judged in ranges.items():
            if name in result.arrays:
                self.hold(name, *judged)
                self.judged_gradients |= name in GRADIENTS and bool((judged.allowed < ANY_FINITE).any())
        self.sharp |= expected.sharp and not dropped

    def _judge_roughly(self, call: Call, ranges: dict[str, Range]) -> None:
        """For a backend that declares a relative limit. No such limit excuses NaN."""
        limit = self.spec.approximate or 0.0
        value, allowed = ranges["out"]
        self.hold("out", value, np.maximum(allowed, ANY_FINITE))
        for name in ("k", "v"):
            if name in ranges:
                self.hold(name, *ranges[name])
        if "lse" in ranges:  # an error in the scores is an absolute one here
            lse = ranges["lse"]
            self.claim("the LSE is past the declared limit", lse.value, lse.allowed + 4 * limit, "lse")
        if value.size < 256 or call.case.head_dim < 16 or (allowed >= ANY_FINITE).any():
            self.skip("a relative limit needs a whole output, and not a tiny one")
        room = limit * float(np.linalg.norm(value)) + float(np.linalg.norm(allowed))
        self.claim("the L2 error is past the declared limit", 0.0, room, measure="distance", right=value)

    def would_show(self, failure: Failure) -> bool:
        claim = failure.claim
        if claim is None:
            return True
        own = self.answer(self.call).ranges.get(claim.output)
        if claim.measure != "output" or own is None or own.allowed.shape != claim.allowed.shape:
            return False
        with np.errstate(invalid="ignore"):
            error = np.nan_to_num(np.abs(failure.got - claim.expected), nan=np.inf)
        return bool(((error > claim.allowed) & (error > own.allowed)).any())
