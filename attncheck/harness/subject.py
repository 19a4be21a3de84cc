"""A backend under test: tries one property on one case, and says how that went."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from attncheck.harness.call import Call, Request, Result
from attncheck.harness.case import Case
from attncheck.harness.evidence import Declined, Failed, Failure, Unchecked
from attncheck.harness.generation.build import build
from attncheck.harness.generation.limits import fit, refusal
from attncheck.harness.trial import Property, Trial
from attncheck.harness.worker.conventions import present, swapped
from attncheck.harness.worker.pace import Pace, is_large
from attncheck.harness.worker.runner import KILLED, Runner, Target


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
        self._least_patience = math.inf
        self.kernels: set[str] = set()

    def attempt(self, step: Step, twin: Trial | None = None, trace: bool = False) -> Outcome:
        """`twin`, another trial of the same step, saves building the call and its reference again."""
        trial = Trial(step.case, self.spec, functools.partial(self.execute, trace=trace), self.description.device)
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

    @contextlib.contextmanager
    def impatient(self, seconds: float) -> Iterator[None]:
        """For experiments on a hang: a call gets `seconds` and a multiple of its usual time, not the whole timeout."""
        before, self._least_patience = self._least_patience, seconds
        try:
            yield
        finally:
            self._least_patience = before

    def first_kernels(self) -> list[str]:
        """For the header: what runs for an ordinary case."""
        ordinary = fit(Case(q_len=4, kv_len=4, head_dim=16, dtype="float16"), self.spec)
        if not self.spec.kernel:
            with self.impatient(5.0):
                self.execute(build(ordinary, self.spec), trace=True)
        return self.kernel_names()

    def kernel_names(self, traced: list[str] | None = None) -> list[str]:
        """What the backend says of itself, and the torch operators that were seen to run."""
        return [*filter(None, [self.spec.kernel]), *sorted(self.kernels if traced is None else traced)]

    def refuses(self, case: Case) -> str | None:
        """Why the backend's declarations rule a case out. The search's own cases need only the predicate."""
        return refusal(case, self.spec) or self.predicate_refuses(case)

    def predicate_refuses(self, case: Case) -> str | None:
        return self.runner.ask("refuses", case) if self.description.has_predicate else None

    def execute(self, call: Call, first: bool = True, trace: bool = False) -> Result:
        """Makes one call, and gives its arrays back in the contract's layout.

        `trace` also records which kernels, and which of the backend's own lines, ran.
        """
        if reason := self.predicate_refuses(call.case):
            return Result("declined", reason)
        result = self._sent(present(call, self.spec)._replace(first=first, trace=trace), call.case)
        if result.status == "hang":
            if self.pace.may_only_be_slow(call.case):
                return Result("declined", "it ran past the timeout, on a case far larger than any that it has finished")
            result.message = f"did not return within {self.timeout:g} s"
        if _lacked_memory(result) and is_large(call.case):
            return Result("declined", "it ran out of memory on a large case")
        if result.status not in ("ok", "form"):
            return result
        self.returned += 1
        self.pace.record(call.case, result.seconds)
        self.kernels.update(result.kernels)
        arrays = {name: swapped(name, x, self.spec) if x.ndim == 4 else x for name, x in result.arrays.items()}
        return replace(result, arrays=arrays)

    def _sent(self, request: Request, case: Case) -> Result:
        timeout = self.timeout
        if self._least_patience < timeout:
            timeout = min(timeout, self._least_patience + 10 * self.pace.estimate(case))
        timeout *= 10 if self.spec.compiles else 1
        result = self.runner.execute(request, timeout)
        if result.where == KILLED and not is_large(case):  # the signal comes from outside, so once proves nothing
            result = self.runner.execute(request, timeout)
        self.differentiable |= result.differentiable
        if result.status == "error" and request.grads and not self.differentiable:
            # `.numpy()` and the like raise on such inputs; a backend without a backward pass may do that.
            forward_only = self.runner.execute(request._replace(grads=()), timeout)
            return forward_only if forward_only.status == "ok" else result
        return result


def _lacked_memory(result: Result) -> bool:
    said = result.message if result.status == "error" else ""
    return result.where == KILLED or "MemoryError" in said or "can't allocate memory" in said
