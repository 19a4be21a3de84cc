"""A second kind of subject, with no q, k or v: functions that return the running sums of a vector."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from attncheck.harness.choices import below, chance, weighted
from attncheck.harness.data.call import Argument, BaseCall, Request, Tensor
from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.feature import Feature, Size
from attncheck.harness.data.kinds import KINDS
from attncheck.harness.data.spec import BaseSpec, with_spec
from attncheck.harness.kind import Kind
from attncheck.harness.trial import BaseTrial, reference

KINDS["running sum"] = __name__


@dataclass(frozen=True)
class Case(BaseCase):
    kind_name: ClassVar = "running sum"

    length: int = 1
    reverse: bool = False
    dtype: str = "float32"
    variant: str | None = None
    grads: tuple[str, ...] = ()
    seed: int = 0


@dataclass(frozen=True)
class Spec(BaseSpec):
    kind_name: ClassVar = "running sum"


class Trial(BaseTrial):
    def judge(self, call, result):
        order = slice(None, None, -1 if "reverse" in call else 1)
        sums = call["x"][order].cumsum()[order]
        self.hold("out", sums, np.zeros_like(sums))  # small whole numbers add up exactly
        self.sharp = True


class RunningSums(Kind):
    case_type, spec_type, call_type, trial_type = Case, Spec, BaseCall, Trial
    properties = (reference,)
    features = (Feature("reverse", keywords=("reverse",), options={"reverse": bool}),)
    sizes = (Size("length", "with {} or more numbers"),)
    inputs = ("x",)

    def read_spec(self, declared, parameters, name, device_type):
        return replace(declared, keywords=frozenset(parameter.name for parameter in parameters[1:]))

    def draw_case(self, draw, spec, wanted, fixed, largest):
        length, seed = draw(weighted("length", {1: 1, 5: 1, 40: 1, 300: 1})), draw(below("seed", 100))
        return self.fit(Case(length, "reverse" in wanted or draw(chance("reverse", 0.5)), seed=seed), spec)

    def fit(self, case, spec):
        return case.without(*spec.missing)

    def cost(self, case):
        return case.length

    def work(self, case):
        return (case.length,)

    def build(self, case, spec):
        x = np.random.default_rng(case.seed).integers(1, 9, case.length).astype(np.float32)
        return BaseCall(case, {"x": Tensor(x, "float32")}, {"reverse": True} if case.reverse else {})

    def present(self, call, spec):
        return Request({"x": Argument(call["x"], "float32", (1,), 0, len(call["x"]), "x")}, call.options, ("x",))

    def shape_of(self, name, call):
        return call["x"].shape


KIND = RunningSums()


def _sums(x, reverse=False):
    return x.flip(0).cumsum(0).flip(0) if reverse else x.cumsum(0)


def _forgets_to_flip_back(x, reverse=False):
    return x.flip(0).cumsum(0) if reverse and len(x) > 17 else _sums(x, reverse)


right, wrong = (with_spec(function, Spec(dtypes=("float32",))) for function in (_sums, _forgets_to_flip_back))
