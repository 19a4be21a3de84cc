"""The options of a planned case: which go together, and a case that has exactly those."""

from __future__ import annotations

import functools
import itertools
import random
from types import SimpleNamespace
from typing import Any

from attncheck.harness.choices import Draw, below, weighted
from attncheck.harness.data.feature import Weights
from attncheck.harness.planner import Row
from attncheck.kernels.case import LAYOUT_FIELDS, Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURE_OF, FEATURES
from attncheck.kernels.features.definition import KernelFeature
from attncheck.kernels.generation.combinations import companions, required, switch_on
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.generation.space import draw_values, joined_by_chance

OPTIONS = [each.field for each in FEATURES if each.keywords or each.declared_by]
GRADS = {("q", "k", "v"): 9, ("q",): 1, ("k",): 1, ("v",): 1, ("q", "v"): 0.5, ("k", "v"): 0.5, ("q", "k"): 0.5}
GRADS_WITH_A_BIAS = {("q", "k", "v", "bias"): 4, ("bias",): 1, ("v", "bias"): 1, ("q", "k", "v"): 0.5}
WORDS = {"grads": "backward", "group": "GQA"}


def word_for(name: str) -> str:
    """As the backend's author knows it."""
    feature = FEATURE_OF.get(name)
    return WORDS.get(name) or (feature.keywords[0] if feature and feature.keywords else name)


def pick(rng: random.Random, weights: Weights) -> Any:
    return rng.choices(list(weights), list(weights.values()))[0]


class Options:
    """Those that one backend has."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.always = frozenset(required(spec))
        self.names = [name for name in OPTIONS if self.can_have(name)]
        self.switches = [*self.names, *(name for name in ("grads", "group") if self.can_have(name))]

    def with_companions(self, *names: str) -> frozenset[str]:
        found = [*names, *self.always]
        for name in found:  # the list grows as it is read
            found += (
                [other for other in companions(name, self.spec) if other not in found] if name in FEATURE_OF else []
            )
        return frozenset(found)

    def switched_on(self, case: Case, *names: str) -> Case:
        draft = SimpleNamespace(**vars(case.edit(group=max(2, case.group)) if "group" in names else case))
        for name in names:
            switch_on(draft, name, self.spec)
        return fit(case.edit(**vars(draft)), self.spec)

    def can_have(self, *names: str) -> bool:
        case = self.switched_on(Case(q_len=2, kv_len=2), *names)
        return all(map(case.has, names))

    @functools.cached_property
    def pairs(self) -> list[tuple[str, str]]:
        return [pair for pair in itertools.combinations(self.switches, 2) if self.can_have(*pair)]

    @functools.cached_property
    def _clashes(self) -> dict[str, set[str]]:
        possible = set(map(frozenset, self.pairs))
        return {a: {b for b in self.switches if a != b and {a, b} not in possible} for a in self.switches}

    def row(self, rng: random.Random, given: Row, chances: dict[str, float]) -> Row:
        """Each switch is on as given, or by its chance unless it clashes with one that is."""
        on = set(self.with_companions(*(name for name in self.switches if given.get(name))))
        off = {name for name in self.switches if given.get(name) is False}
        for name in rng.sample(list(chances), len(chances)):
            if name in on or rng.random() >= chances[name]:
                continue
            brought = self.with_companions(name)
            if off.isdisjoint(brought) and all(on.isdisjoint(self._clashes.get(each, ())) for each in brought):
                on |= brought
        return {name: name in on for name in self.switches}

    def draw(self, draw: Draw, row: Row, density: float) -> tuple[Case, list[KernelFeature]]:
        """A case with no sizes yet, and its features. `density` is that of details, such as the grad mode."""
        on = self.with_companions(*(name for name, value in row.items() if value is True and name in FEATURE_OF))
        ruled_out = {*self.spec.missing, *OPTIONS, "grads", *LAYOUT_FIELDS}
        ruled_out.update(each.field for each in FEATURES if each.is_recipe)
        features = joined_by_chance(draw, self.spec, set(on), ruled_out, density)
        case = Case().edit(
            dtype=row.get("dtype", self.spec.dtypes[0]),
            variant=row.get("variant"),
            seed=draw(below("seed", 2**16)),
            **draw_values(draw, self.spec, features),
        )
        if case.grads:
            subsets = GRADS_WITH_A_BIAS if case.bias else GRADS
            case = case.edit(grads=draw(weighted(f"grads {bool(case.bias)}", subsets)))
        return case, features
