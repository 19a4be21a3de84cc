"""Joins the parts of a kernel's plan."""

from __future__ import annotations

import functools

from attncheck.harness.choices import Draw
from attncheck.harness.data.workload import Workload
from attncheck.harness.planner import Level, Planner, Region, Row
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FIELD_OF_KEYWORD
from attncheck.kernels.oracle.equal_weights import NOT_WITH
from attncheck.kernels.planning import numbers
from attncheck.kernels.planning.core import Core
from attncheck.kernels.planning.large_paths import LargePaths
from attncheck.kernels.planning.options import Options
from attncheck.kernels.planning.own_model import OwnModel
from attncheck.kernels.planning.paths import Paths
from attncheck.kernels.planning.production import Production, measures, regime_levels
from attncheck.kernels.planning.sensitivity import Sensitivity
from attncheck.kernels.planning.strided_paths import StridedPaths

UNEQUAL = [FIELD_OF_KEYWORD[keyword] for keyword in NOT_WITH]


class KernelPlanner(Planner):
    refusable = ("dtype", "variant", "head_dim", "group")

    def __init__(self, spec: Spec, workload: Workload | None, goes_far: bool) -> None:
        options = Options(spec)
        self._core = Core(options, goes_far)
        super().__init__(spec)
        self.scale = Production(options, goes_far).region()
        self.paths = [
            (Paths(options).region(), 7),
            (StridedPaths(self._core).region(), 2),
            (LargePaths(options).region(), 1),
        ]
        self._model = OwnModel(options, workload) if workload else None
        if self._model:
            self.core, self.scale = self._model.added_to(self.core, self.scale)
        self._sensitivity = functools.lru_cache(2)(lambda case: Sensitivity(case, spec))
        self._answers: dict[tuple[Case, str], bool] = {}

    def core_region(self) -> Region:
        return self._core.region()

    def draw_plainly(self, draw: Draw, row: Row, like: Case | None = None) -> Case | None:
        if self._model and "model" in row:
            return self._model.draw(draw, row)
        return self._core.draw_plainly(draw, row, like)

    def levels(self, case: Case) -> set[Level]:
        return {*self._core.levels(case), *regime_levels(case), *(self._model.levels(case) if self._model else ())}

    def is_sensitive(self, case: Case, feature: str) -> bool:
        if (case, feature) not in self._answers:
            self._answers[case, feature] = self._sensitivity(case).to(feature)
        return self._answers[case, feature]

    def draw_values(self, draw: Draw, case: Case) -> Case:
        return numbers.with_any_values(draw, case, self.spec)

    def draw_values_at_scale(self, draw: Draw, case: Case) -> Case | None:
        """Equal weights judge the rows that the first call's sample left out, and make long constant sums."""
        is_worth_it = not any(map(case.has, UNEQUAL)) if case.q_len > 16 else case.kv_len >= 4096
        if is_worth_it:
            forward_only = case if self.spec.compiles else case.without("grads")  # which takes a third of the time
            return numbers.with_equal_weights(draw, forward_only, self.spec)
        return None

    def sizes_of(self, case: Case) -> dict[str, int]:
        measured = measures(case)
        return {
            "tokens each way": measured["each way"],
            "keys": measured["keys"],
            "heads": case.q_heads,
            "sequences": measured["sequences"] or case.batch,
            "scores a call": case.own_scores,
        }
