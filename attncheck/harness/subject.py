"""A backend under test: what it says of itself, and trials of steps on it."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from attncheck.harness.data.call import BaseCall, Request, Result
from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.evidence import Declined
from attncheck.harness.data.kinds import DEFAULT_KIND, kind_named
from attncheck.harness.data.spec import BaseSpec
from attncheck.harness.privacy import anonymous
from attncheck.harness.trial import BaseTrial, Step
from attncheck.harness.worker.memory import could_not_have_fitted
from attncheck.harness.worker.pace import Pace
from attncheck.harness.worker.processes import Process, Target


class Bench(Protocol):
    """What experiments run on: one backend, or the difference between two."""

    @property
    def spec(self) -> BaseSpec: ...
    @property
    def pace(self) -> Pace: ...
    def attempt(self, step: Step, reusing: BaseTrial | None = None) -> BaseTrial: ...
    def restart(self) -> None: ...
    def shed_memory(self) -> None: ...
    def impatient(self, seconds: float) -> contextlib.AbstractContextManager[None]: ...


class Subject:
    def __init__(self, target: Target, process: Process, timeout: float) -> None:
        self.target, self.name, self.process, self.timeout = target, target.name, process, timeout
        started = time.monotonic()
        facts = process.load(target)
        self.load_seconds = time.monotonic() - started
        self.versions: dict[str, str] = facts["versions"]
        self.device: str = facts["device"]
        self.hardware: str = facts["hardware"]
        self.gpus: int = facts["gpus"]
        self.has_predicate: bool = facts["has_predicate"]
        self.setup_at: str | None = facts["setup_at"]  # the attributes that lead from the backend to its `setup`
        declared = facts["declared"] or kind_named(DEFAULT_KIND).spec_type()
        self.kind = declared.kind
        self.spec: Any = self.kind.read_spec(declared, facts["parameters"], target.import_name, self.device_type)

        self.pace = Pace()
        self.returned = 0  # calls that came back with a result
        self.seconds_in_calls = 0.0
        self.differentiable = False  # whether any call has shown a backward pass
        self.unfinished: list[BaseCase] = []  # cut off by the timeout, though perhaps only slow
        self.killed = 0  # calls that met a SIGKILL, and did not when made again
        self.kernels: set[str] = set()
        self._least_patience = math.inf
        self._declined_last = False

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    def attempt(
        self, step: Step, reusing: BaseTrial | None = None, trace: bool = False, records_branches: bool = False
    ) -> BaseTrial:
        """`reusing`, another trial of the same step, saves building the call and its reference again."""
        trial = self._trial_of(step.case, trace, records_branches)
        if reusing and reusing.spec == self.spec:
            trial.reuse(reusing)
        trial.conduct(step.property.check)
        return trial

    def declined(self, step: Step, reason: str) -> BaseTrial:
        """The trial of a step that the backend's declarations rule out."""

        def decline(trial: BaseTrial) -> None:
            raise Declined(reason)

        trial = self._trial_of(step.case)
        trial.conduct(decline)
        return trial

    def _trial_of(self, case: BaseCase, trace: bool = False, records_branches: bool = False) -> BaseTrial:
        execute = functools.partial(self.execute, trace=trace, records_branches=records_branches)
        return self.kind.trial_type(case, self.spec, execute, self.device)  # type: ignore[no-any-return]

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the Executor, where the backend is."""
        return self.process.ask(method, *arguments)

    def restart(self) -> None:
        self.process.restart()

    def shed_memory(self) -> None:
        self.process.shed_memory()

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
        ordinary = self.kind.fit(self.kind.ordinary_case(), self.spec)
        with self.impatient(5.0):
            self.execute(self.kind.build(ordinary, self.spec), trace=True)

    def first_kernels(self) -> list[str]:
        """For the header."""
        if not self.spec.kernel:
            self.call_once()
        return self.kernel_names()

    def kernel_names(self, traced: list[str] | None = None) -> list[str]:
        """What the backend says of itself, and the torch operators that were seen to run."""
        return [*filter(None, [self.spec.kernel]), *sorted(self.kernels if traced is None else traced)]

    def refuses(self, case: BaseCase) -> str | None:
        """Why the backend's declarations rule a case out. The search's own cases need only the predicate."""
        return outside_limits(case, self.spec) or self._predicate_refuses(case)

    def _predicate_refuses(self, case: BaseCase) -> str | None:
        return self.ask("refuses", case) if self.has_predicate else None

    def execute(
        self,
        call: BaseCall,
        first: bool = True,
        meanwhile: Callable[[], object] | None = None,
        trace: bool = False,
        records_branches: bool = False,
    ) -> Result:
        """Makes one call, and gives its arrays back in the contract's layout.

        `meanwhile` is work that will be needed if the call returns, and that may run beside it.
        """
        case = call.case
        if reason := self._predicate_refuses(case):
            return Result("declined", reason)
        if self._declined_last or (case.grads and not self.differentiable):
            meanwhile = None  # it may well be wasted
        request = self.kind.present(call, self.spec)
        request = request._replace(first=first, trace=trace, records_branches=records_branches)
        result = self.process.execute(request, self._timeout_for(case), meanwhile)
        if result.status == "crash" and result.lacked_memory:  # the kill comes from outside, so once proves nothing
            result = self.process.execute(request, self._timeout_for(case))
            self.killed += not result.lacked_memory
        self._declined_last = result.status == "declined"
        if result.message:
            result.message = anonymous(result.message)

        if result.status == "hang" and self.pace.may_only_be_slow(case, self.timeout):
            if self._least_patience >= self.timeout:
                self.unfinished.append(case)
            return Result("unfinished", "it ran past the timeout, on a case that is large for its pace")
        if result.lacked_memory and could_not_have_fitted(case, result, self.process.pid):
            self.restart()
            return Result("declined", "it ran out of memory, on a case too large for what was free", lacked_memory=True)
        if result.status in ("ok", "form"):
            self._receive(call, request, result)
        return result

    def _timeout_for(self, case: BaseCase) -> float:
        timeout = self.timeout
        if self._least_patience < timeout:
            timeout = min(timeout, round(self._least_patience + 10 * self.pace.estimate(case), 1))
        return timeout * 10 if self.spec.compiles else timeout

    def _receive(self, call: BaseCall, request: Request, result: Result) -> None:
        self.returned += 1
        self.seconds_in_calls += result.seconds
        self.pace.record(call.case, result.seconds, result.grown_bytes)
        self.kernels.update(result.kernels)
        for name, array in result.arrays.items():
            if name in request.swapped and array.ndim == 4:
                result.arrays[name] = array.swapaxes(1, 2)
        if request.grads and result.status == "ok":
            self.differentiable |= result.differentiable
            if self.differentiable and not result.differentiable:
                _add_zero_gradients(call, result)


def outside_limits(case: BaseCase, spec: BaseSpec) -> str | None:
    """Why a backend's limits rule out this very case, if they do."""
    if case.kind is not spec.kind:
        return f"the case is for a {case.kind_name}, and the backend is a {spec.kind_name}"
    fitted = case.kind.fit(case, spec)
    harmless = ("variant", *case.kind.observed_fields)
    changed = [name for name, value in vars(fitted).items() if value != getattr(case, name) and name not in harmless]
    for name in changed:
        if name in spec.missing:
            return f"{name} is not supported"
    return f"{changed[0]} is outside its limits" if changed else None


def _add_zero_gradients(call: BaseCall, result: Result) -> None:
    """What a model gets when a backend that has a backward pass detaches its output. It may even be right."""
    result.has_gradients = True
    for name in call.case.grads:
        result.arrays[f"d{name}"] = np.zeros_like(call[name])
        result.forms[f"d{name}"] = result.forms["out"]
