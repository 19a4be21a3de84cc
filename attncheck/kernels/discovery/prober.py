"""Tries cases on a function under declarations that are still being worked out."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from hypothesis import strategies as st

from attncheck.harness.subject import Subject
from attncheck.harness.sweep import draw_from
from attncheck.harness.trial import Step, reference
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.generation.space import draw_case
from attncheck.kernels.trial import Trial

KEPT_IN_PROBES = (*Case.always_shown, "variant", "seed")


class GaveUp(Exception):
    pass


class Prober:
    def __init__(self, subject: Subject, seconds: float = math.inf) -> None:
        """With `seconds`, it gives up when they are over, or when a probe does not return."""
        self.subject, self.deadline = subject, time.monotonic() + seconds
        self.unknown: list[str] = []  # what it could not tell
        self.base = Case()  # a plain case that the function takes

    @property
    def spec(self) -> Spec:
        return cast(Spec, self.subject.spec)

    def declare(self, **declarations: Any) -> None:
        self.subject.spec = replace(self.spec, **declarations)

    def attempt(self, step: Step) -> Trial:
        trial = cast(Trial, self.subject.attempt(step))
        timed_out = any(result.status in ("hang", "unfinished") for result in trial.results)
        if time.monotonic() > self.deadline or (timed_out and self.deadline < math.inf):
            raise GaveUp
        return trial

    def try_case(self, case: Case) -> Trial:
        return self.attempt(Step(reference, fit(case, self.spec)))

    def takes(self, case: Case | None = None, **changes: Any) -> bool:
        """Whether it neither declines nor raises, on the base case unless another is given."""
        trial = self.try_case((case or self.base).edit(**changes))
        return trial.status != "declined" and not (trial.failure and trial.failure.symptom == "error")

    def probes(self, features: Sequence[str], **fixed: Any) -> list[Case]:
        """Varied cases with these features and no others."""
        if any(name in self.spec.missing for name in features):
            return []
        cases = st.composite(draw_case)(self.spec, features, {}, 30_000)
        rng, probes = random.Random(" ".join(features)), []
        for _ in range(40 if self.subject.pace.quickest < 0.01 else 8):
            drawn, _ = draw_from(cases, rng)
            kept = {name: getattr(drawn, name) for name in (*KEPT_IN_PROBES, *features)}
            probes.append(fit(Case().edit(**kept | fixed), self.spec))
        return [probe for probe in probes if all(map(probe.has, features))]

    def failures(self, probes: Sequence[Case]) -> int | None:
        """None if no probe could be judged."""
        statuses = [self.try_case(case).status for case in probes]
        return statuses.count("failed") if {"failed", "passed"} & set(statuses) else None
