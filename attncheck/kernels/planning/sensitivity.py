"""Whether a case would show the usual mistakes in one of its features. Only the reference is asked."""

from dataclasses import replace

import numpy as np

from attncheck.harness.data.evidence import ANY_FINITE, excess
from attncheck.kernels.call import GRADIENTS
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURE_OF
from attncheck.kernels.features.definition import Rival, ignored
from attncheck.kernels.generation.build import build
from attncheck.kernels.oracle import reference
from attncheck.kernels.oracle.expected import expect
from attncheck.kernels.oracle.problem import unfold

CLEARLY = 2  # times the bound: a kernel with the mistake also rounds


class Sensitivity:
    def __init__(self, case: Case, spec: Spec) -> None:
        self.case, self.spec, self.call = case, spec, build(case, spec)
        self.expected = expect(self.call, spec)
        self._known: dict[str, bool] = {}

    def to(self, name: str) -> bool:
        """ "out" asks only whether the output's bound is narrow."""
        if name not in self._known:
            self._known[name] = self.expected.sharp and not self.expected.overflows and self._shows_mistakes_in(name)
        return self._known[name]

    def _shows_mistakes_in(self, name: str) -> bool:
        if name == "grads":
            return self._judges_a_gradient()
        if name == "group":
            return self._shows(Rival("", "", self.call.changed(q=self.call["q"][:, ::-1]))) or self.case.scale == 0
        feature = FEATURE_OF.get(name)
        if feature is None or not feature.keywords:
            return True
        keyword = feature.keywords[0]
        if feature.can_be_ignored and not self._shows(ignored(self.call, keyword, **{keyword: None})):
            return False
        subtler = list(feature.rivals(self.call, self.spec, self.expected.problem)) if feature.rivals else []
        return not subtler or any(map(self._shows, subtler))

    def _judges_a_gradient(self) -> bool:
        ranges = [self.expected.ranges[name] for name in GRADIENTS if name in self.expected.ranges]
        return any((abs(value) > CLEARLY * allowed.clip(None, ANY_FINITE)).any() for value, allowed in ranges)

    def _shows(self, rival: Rival) -> bool:
        spec = replace(self.spec, **rival.spec) if rival.spec else self.spec
        call = rival.call or self.call
        if self.case.return_lse and rival.spec:
            return self._is_past_bound("lse", expect(call, spec, grads=False).ranges["lse"].value)
        with np.errstate(all="ignore"):
            out = reference.forward(rival.problem or unfold(call, spec)).out
        return self._is_past_bound("out", out, self.call.rows)

    def _is_past_bound(self, name: str, got: np.ndarray, rows: np.ndarray | None = None) -> bool:
        value, allowed = (x if rows is None else x[:, :, rows] for x in self.expected.ranges[name])
        return bool(excess(got, value, allowed).max() > CLEARLY)
