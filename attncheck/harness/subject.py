"""A backend under test: tries one property on one case, and says how that went."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

import numpy as np

from attncheck.harness.call import Call, Request, Result
from attncheck.harness.case import Case
from attncheck.harness.contract import Spec
from attncheck.harness.evidence import Declined, Failed, Failure, Unchecked
from attncheck.harness.generation.build import build
from attncheck.harness.generation.limits import fit, refusal
from attncheck.harness.privacy import anonymous
from attncheck.harness.trial import Property, Trial
from attncheck.harness.worker.conventions import present, swapped
from attncheck.harness.worker.memory import could_not_have_fitted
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

    @property
    def ran_cleanly(self) -> bool:
        """Its calls came back and broke nothing, though their values may not have been judged."""
        if self.failure or not self.trial or not self.trial.results:
            return False
        return self.trial.results[-1].status == "ok"


class Bench(Protocol):
    """What experiments run on: one backend, or the difference between two."""

    @property
    def spec(self) -> Spec: ...
    @property
    def pace(self) -> Pace: ...
    def attempt(self, step: Step, twin: Trial | None = None) -> Outcome: ...
    def restart(self) -> None: ...
    def shed_memory(self) -> None: ...
    def impatient(self, seconds: float) -> contextlib.AbstractContextManager[None]: ...


class Subject:
    def __init__(self, target: Target, runner: Runner, timeout: float) -> None:
        self.target, self.runner, self.timeout = target, runner, timeout
        started = time.monotonic()
        self.description = runner.describe()
        self.load_seconds = time.monotonic() - started
        self.spec = self.description.spec
        self.pace = Pace()
        self.returned = 0  # calls that came back with a result
        self.differentiable = False  # whether any call has shown a backward pass
        self.unfinished: list[Case] = []  # cut off by the timeout, though perhaps only slow
        self.killed = 0  # calls that met a SIGKILL, and did not when made again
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
            return Outcome("unchecked", str(reason), trial=trial)
        except Failed as failed:
            return Outcome("failed", failed.failure.message, failed.failure, trial)
        if not trial.sharp:
            return Outcome("unchecked", "the bound is too wide to show anything", trial=trial)
        return Outcome("passed", trial=trial)

    def restart(self) -> None:
        self.runner.restart()

    def shed_memory(self) -> None:
        self.runner.shed_memory()

    @contextlib.contextmanager
    def impatient(self, seconds: float) -> Iterator[None]:
        """For what follows a finding: a call gets `seconds` and a multiple of its usual time, not the whole timeout."""
        before, self._least_patience = self._least_patience, seconds
        try:
            yield
        finally:
            self._least_patience = before

    def call_once(self) -> None:
        """Makes one ordinary call, to see which kernel runs and what it imports."""
        ordinary = fit(Case(q_len=4, kv_len=4, head_dim=16, dtype="float16"), self.spec)
        with self.impatient(5.0):
            self.execute(build(ordinary, self.spec), trace=True)

    def first_kernels(self) -> list[str]:
        """For the header."""
        if not self.spec.kernel:
            self.call_once()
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
        if result.message:
            result.message = anonymous(result.message)
        if result.status == "hang" and self.pace.may_only_be_slow(call.case):
            return self._unfinished(call.case)
        if result.lacked_memory and could_not_have_fitted(call.case, result, self.runner.pid):
            self.restart()
            return Result("declined", "it ran out of memory, on a case too large for what was free")
        if result.status not in ("ok", "form"):
            return result
        self.returned += 1
        self.pace.record(call.case, result.seconds)
        self.kernels.update(result.kernels)
        arrays = {name: swapped(name, x, self.spec) if x.ndim == 4 else x for name, x in result.arrays.items()}
        result = replace(result, arrays=arrays)
        if "dout" in call and result.status == "ok":
            self.differentiable |= result.differentiable
            if self.differentiable and not result.differentiable:
                _add_zero_gradients(call, result)
        return result

    def _sent(self, request: Request, case: Case) -> Result:
        timeout = self.timeout
        if self._least_patience < timeout:
            timeout = min(timeout, round(self._least_patience + 10 * self.pace.estimate(case), 1))
        timeout *= 10 if self.spec.compiles else 1
        result = self.runner.execute(request, timeout)
        if result.status == "crash" and result.lacked_memory:  # the kill comes from outside, so once proves nothing
            result = self.runner.execute(request, timeout)
            self.killed += not result.lacked_memory
        return result

    def _unfinished(self, case: Case) -> Result:
        if self._least_patience >= self.timeout:
            self.unfinished.append(case)
        return Result("unfinished", "it ran past the timeout, on a case far larger than any that it has finished")


def _add_zero_gradients(call: Call, result: Result) -> None:
    """What a model gets when a backend that has a backward pass detaches its output. It may even be right."""
    for name in call.case.grads:
        result.arrays[f"d{name}"] = np.zeros_like(call[name])
        result.forms[f"d{name}"] = result.forms["out"]
