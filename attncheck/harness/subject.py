"""A backend under test: tries one property on one case, and says how that went."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from attncheck.harness.call import Call, Result
from attncheck.harness.case import Case
from attncheck.harness.evidence import Declined, Failed, Failure, Unchecked
from attncheck.harness.generation.build import build
from attncheck.harness.generation.limits import fit, refusal
from attncheck.harness.trial import Property, Trial
from attncheck.harness.worker.conventions import present, swapped
from attncheck.harness.worker.pace import Pace
from attncheck.harness.worker.runner import Runner, Target


class Step(NamedTuple):
    property: Property
    case: Case


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "declined", "unchecked"]
    reason: str = ""
    failure: Failure | None = None
    trial: Trial | None = None


class Subject:
    def __init__(self, target: Target, runner: Runner, timeout: float) -> None:
        self.target, self.runner, self.timeout = target, runner, timeout
        self.description = runner.describe()
        self.spec = self.description.spec
        self.pace = Pace()
        self.returned = 0  # calls that came back with a result
        self.differentiable = False
        self.tracing = False
        self.least_patience = math.inf  # while a hang is shrunk, a call gets this and a multiple of its usual time
        self.kernels: set[str] = set()

    def attempt(self, step: Step, twin: Trial | None = None) -> Outcome:
        """`twin`, another trial of the same step, saves building the call and its reference again."""
        trial = Trial(step.case, self.spec, self.execute, self.description.device)
        if twin and twin.spec == self.spec:
            trial.call, trial.latest_expected = twin.call, twin.latest_expected
        try:
            step.property.check(trial)
        except Declined as reason:
            return Outcome("declined", str(reason))
        except Unchecked as reason:
            return Outcome("unchecked", str(reason))
        except Failed as failed:
            return Outcome("failed", failed.failure.message, failed.failure, trial)
        if not trial.sharp:
            return Outcome("unchecked", "the bound is too wide to show anything", trial=trial)
        return Outcome("passed", trial=trial)

    def restart(self) -> None:
        self.runner.restart()

    def trace(self, call: Call) -> Result:
        """Makes a call to learn which kernels, and which of the backend's own lines, run for it."""
        self.tracing = True
        try:
            return self.execute(call)
        finally:
            self.tracing = False

    def first_kernels(self) -> list[str]:
        """For the header: what runs for an ordinary case."""
        ordinary = fit(Case(q_len=4, kv_len=4, head_dim=16, dtype="float16"), self.spec)
        if not self.spec.kernel:
            timeout, self.timeout = self.timeout, min(self.timeout, 5.0)
            self.trace(build(ordinary, self.spec))
            self.timeout = timeout
        return self.kernel_names()

    def kernel_names(self, traced: list[str] | None = None) -> list[str]:
        """What the backend says of itself, and the torch operators that were seen to run."""
        return [*filter(None, [self.spec.kernel]), *sorted(self.kernels if traced is None else traced)]

    def refuses(self, case: Case) -> str | None:
        """Why the backend's declarations rule a case out. The search's own cases need only the predicate."""
        return refusal(case, self.spec) or self.predicate_refuses(case)

    def predicate_refuses(self, case: Case) -> str | None:
        return self.runner.ask("refuses", case) if self.description.has_predicate else None

    def execute(self, call: Call, first: bool = True) -> Result:
        """Makes one call, and gives its arrays back in the contract's layout."""
        if reason := self.predicate_refuses(call.case):
            return Result("declined", reason)
        request = present(call, self.spec)._replace(first=first, trace=self.tracing)
        timeout = self.timeout
        if self.least_patience < timeout:
            timeout = min(timeout, self.least_patience + 10 * self.pace.estimate(call.case))
        timeout *= 10 if self.spec.compiles else 1
        result = self.runner.execute(request, timeout)
        self.differentiable |= result.differentiable
        if result.status == "error" and request.grads and not self.differentiable:
            # `.numpy()` and the like raise on such inputs; a backend without a backward pass may do that.
            forward_only = self.runner.execute(request._replace(grads=()), timeout)
            result = forward_only if forward_only.status == "ok" else result
        if result.status == "hang" and self.pace.may_only_be_slow(call.case):
            return Result("declined", "it ran past the timeout, on a case far larger than any that it has finished")
        if result.status == "hang":
            result.message = f"did not return within {self.timeout:g} s"
        if result.status not in ("ok", "form"):
            return result
        self.returned += 1
        self.pace.record(call.case, result.seconds)
        self.kernels.update(result.kernels)
        arrays = {name: swapped(name, x, self.spec) if x.ndim == 4 else x for name, x in result.arrays.items()}
        return replace(result, arrays=arrays)
