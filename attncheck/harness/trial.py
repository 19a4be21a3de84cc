"""What a property is, and the trial through which it makes calls. Every call is held to the whole contract."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

import numpy as np

from attncheck.harness.data.call import BaseCall, Place, Result
from attncheck.harness.data.case import BaseCase, SomeCase
from attncheck.harness.data.dtypes import FORMATS, Array
from attncheck.harness.data.evidence import ANY_FINITE, Claim, Declined, Failed, Failure, Symptom, Unchecked, excess
from attncheck.harness.data.spec import BaseSpec


@dataclass(frozen=True, eq=False)
class Property:
    check: Callable[[Any], None]  # takes its kind's trial
    uses: tuple[str, ...] = ()  # the case's fields that are all on
    any_of: tuple[str, ...] = ()  # of which at least one is on
    without: tuple[str, ...] = ()  # under which it does not hold
    avoids: tuple[str, ...] = ()  # that are off unless the backend requires them
    varies: tuple[str, ...] = ()  # fields that only this property reads, and that may be on or off
    fixes: dict[str, Any] = field(default_factory=dict)
    when: Callable[[Any], object] = lambda case: True
    supported: Callable[[Any], object] = lambda spec: True
    weight: float = 1.0  # its share of the search
    note: bool = False  # the contract leaves this open, so a failure fails nothing
    owns: tuple[Symptom, ...] = ()  # reported under this property, whichever call showed them
    only_chooses_cases: bool = False  # it checks nothing that `reference` would not on the same case
    same_shapes: bool = False  # all its calls have its case's shapes and options, so the plan can use it for free
    planned: int = 0  # steps that the plan gives it on shapes of its own
    alias: str = ""

    @property
    def name(self) -> str:
        return self.alias or self.check.__name__

    @property
    def why_it_holds(self) -> str:
        return " ".join((inspect.getdoc(self.check) or "").split())

    @property
    def reason(self) -> str:
        if self.only_chooses_cases:
            return f"{self.why_it_holds} It adds nothing to the reference but its choice of cases."
        return self.why_it_holds

    @property
    def keeps_shape(self) -> bool:
        return self.same_shapes or self.only_chooses_cases

    def judges_its_case(self, case: BaseCase) -> bool:
        """Whether a pass says that the case's own call is right, and not only a changed one."""
        is_for_a_keyword = any(name in case.kind.on_request for name in self.uses)
        return self.check is _reference or self.only_chooses_cases or (self.same_shapes and is_for_a_keyword)

    def may_take(self, case: BaseCase) -> bool:
        """A quick test before `adapt`, which switches no feature on."""
        return all(map(case.has, self.uses)) and (not self.any_of or any(map(case.has, self.any_of)))

    def renamed(self, name: str) -> Property:
        return replace(self, alias=name)

    def adapt(self, case: SomeCase, spec: BaseSpec) -> SomeCase | None:
        """The nearest case for which this property holds and that is inside the backend's limits."""
        unasked = [name for name in case.kind.on_request if name not in self.uses and name not in self.varies]
        case = case.kind.fit(case.without(*unasked, *self.without, *self.avoids).edit(**self.fixes), spec)
        if not all(map(case.has, self.uses)) or any(map(case.has, self.without)):
            return None
        if self.any_of and not any(map(case.has, self.any_of)):
            return None
        if any(getattr(case, name) != value for name, value in self.fixes.items()):
            return None
        return case if self.when(case) else None

    def unsupported(self, spec: BaseSpec) -> str | None:
        absent = [name for name in self.uses if name in spec.missing]
        if self.any_of and all(name in spec.missing for name in self.any_of):
            absent += self.any_of
        if absent:
            return f"the backend has no {' or '.join(absent)}"
        return None if self.supported(spec) else "the backend's keywords or declarations rule it out"


class Step(NamedTuple):
    property: Property
    case: BaseCase


class Execute(Protocol):
    def __call__(self, call: Any, first: bool, meanwhile: Callable[[], object] | None = None) -> Result: ...


class BaseTrial(ABC):
    """One property on one case: the calls that it makes, and how that ended."""

    def __init__(self, case: BaseCase, spec: BaseSpec, execute: Execute, device: str) -> None:
        self.case, self.spec, self.device = case, spec, device
        self._execute = execute
        self.calls: list[BaseCall] = []
        self.results: list[Result] = []
        self.peak = 0.0  # of error over bound
        self.sharp = False  # whether anything was judged narrowly enough to show a fault

        self.status: Literal["passed", "failed", "declined", "unchecked"] = "unchecked"
        self.reason = ""
        self.failure: Failure | None = None

    @cached_property
    def call(self) -> Any:
        return self.case.kind.build(self.case, self.spec)

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.case.seed, 1])

    @property
    def ran_cleanly(self) -> bool:
        """Its calls came back and broke nothing, though their values may not have been judged."""
        if self.status in ("failed", "declined") or not self.results:
            return False
        return self.results[-1].status == "ok"

    def clears(self, failure: Failure) -> bool:
        """Whether such a failure would have shown in this trial. Only a wrong number needs a narrow bound."""
        return self.status == "passed" or (self.ran_cleanly and failure.symptom != "wrong")

    def conduct(self, check: Callable[[Any], None]) -> None:
        try:
            check(self)
            if not self.sharp:
                self.skip("the bound is too wide to show anything")
        except Declined as reason:
            self.status, self.reason = "declined", str(reason)
        except Unchecked as reason:
            self.status, self.reason = "unchecked", str(reason)
        except Failed as failed:
            self.status, self.reason, self.failure = "failed", failed.failure.message, failed.failure
        else:
            self.status = "passed"

    def withdraw(self, reason: str) -> None:
        """Takes the verdict back, so that the trial shows nothing either way."""
        self.status, self.reason, self.failure, self.results = "unchecked", reason, None, []

    # What a kind supplies

    @abstractmethod
    def judge(self, call: Any, result: Result) -> None:
        """Holds the latest call's values to what is right, through `hold` or `claim`."""

    def prepare_to_judge(self, call: Any) -> None:  # noqa: B027
        """Does the part of judging that needs no result, while the backend works."""

    def reuse(self, earlier: Any) -> None:
        """Takes over what another trial of the same step has worked out."""
        self.call = earlier.call

    def open_error(self, call: Any) -> str | None:
        """Why the contract lets this call raise, if it does."""
        return None

    def would_show(self, failure: Failure) -> bool:
        """Whether an error as large as another dtype's failure would have been past this trial's bound."""
        return failure.claim is None

    # What a property calls

    def run(self, call: Any = None, *, judge: bool = True) -> Result:
        """Makes a call. Without `judge` its values are left to the property; all else is still checked."""
        call = call or self.call
        result = self._execute(call, not self.calls, (lambda: self.prepare_to_judge(call)) if judge else None)
        self.calls.append(call)
        self.results.append(result)
        if result.status == "declined":
            raise Declined(result.message)
        if result.status == "unfinished":
            self.skip(result.message)
        if result.status == "error" and (reason := self.open_error(call)):
            raise Declined(reason)
        if result.status != "ok":
            self._broke(result.status, result.message, place=result.place)
        self._check_forms(call, result)
        self._check_memory(result)
        if judge:
            self.judge(call, result)
        return result

    def rehearse(self, call: BaseCall) -> None:
        """Makes a call only for what it leaves behind in the backend."""
        self.calls.append(call)
        self.results.append(self._execute(call, True))

    def hold(self, name: str, expected: Array, allowed: Array) -> None:
        """Fails unless one output of the latest call is within `allowed` of the right answer."""
        got = self.results[-1][name]
        peak = excess(got, expected, allowed).max()
        if peak > 1:
            self._refute(Claim(name, expected, allowed), got)
        self.peak = max(self.peak, float(peak))

    def claim(
        self, says: str, expected: Array, allowed: Array, of: str = "out", measure: str = "output", **arguments: Array
    ) -> None:
        """Fails, saying `says`, unless a measure of the latest results is within `allowed` of `expected`."""
        with np.errstate(all="ignore"):
            arrays = [{name: x.astype(np.float64) for name, x in each.arrays.items()} for each in self.results[-3:]]
            got = self.case.kind.measures[measure](arrays, of, **arguments)
        expected, allowed = (np.broadcast_to(np.asarray(x, np.float64), got.shape) for x in (expected, allowed))
        if excess(got, expected, allowed).max() > 1:
            self._refute(Claim(of, expected, allowed, measure, arguments, says), got)
        self.sharp = True

    def require_gradients(self, result: Result) -> None:
        """A backend that never gives its output a grad_fn is forward only, which the contract allows."""
        if not result.has_gradients:
            raise Declined("the output has no grad_fn")

    def skip(self, reason: str) -> NoReturn:
        raise Unchecked(reason)

    def fail(self, symptom: Symptom, *claims: str) -> NoReturn:
        """Fails for reasons of the property's own that no measure can read."""
        self._broke(symptom, "; ".join(claims), place=Place(claims=claims))

    def _broke(self, symptom: Symptom, message: str, **details: Any) -> NoReturn:
        case = self.case.kind.as_observed(self.calls[-1], self.spec)
        raise Failed(Failure(symptom, message, case, tuple(self.calls), self.results[-1], **details))

    def _refute(self, claim: Claim, got: Array) -> NoReturn:
        ratio = excess(got, claim.expected, claim.allowed)
        wrong = ratio > 1
        broken = wrong & ~np.isfinite(got)
        index = np.unravel_index(np.argmax(broken if broken.any() else ratio), got.shape)
        right = "finite" if claim.allowed[index] == ANY_FINITE else f"{claim.expected[index]:.6g}"
        if 0 < claim.allowed[index] < ANY_FINITE:
            right += f" ± {claim.allowed[index]:.2g}"
        what = f"{claim.output}{[int(i) for i in index]}" if claim.measure == "output" else claim.measure
        message = f"{what} is {got[index]:.6g}, and should be {right} ({wrong.sum()} of {got.size} wrong)"
        place = Place()
        if claim.says:
            message, place = f"{claim.says}: {message}", Place(claims=(claim.says,))
        self._broke("nan" if broken.any() else "wrong", message, output=claim.output, place=place, claim=claim, got=got)

    def _check_forms(self, call: BaseCall, result: Result) -> None:
        for name, array in result.arrays.items():
            shape = call.case.kind.shape_of(name, call)
            dtype, device = result.forms[name]
            if array.shape != shape:
                self._misformed(name, "shape", f"has shape {list(array.shape)}, and should have {list(shape)}")
            if device != self.device.partition(":")[0]:
                self._misformed(name, "device", f"is on {device}, and should be on {self.device}")
            if (name == "out" and dtype != call.case.dtype) or dtype not in FORMATS:
                self._misformed(name, "dtype", f"is {dtype}, and should be {call.case.dtype}")

    def _misformed(self, name: str, form: str, how: str) -> NoReturn:
        self._broke("form", f"{name} {how}", output=name, place=Place(form=form))

    def _check_memory(self, result: Result) -> None:
        if result.mutated:
            self._broke("mutated", f"the call changes its input {result.mutated[0]}, or memory beside it")
        if result.aliased:
            self._broke("aliased", f"the output shares memory with the input {result.aliased[0]}")
        if result.reused:
            self._broke("reused", "the call overwrites the output that the call before it returned")


def _reference(t: BaseTrial) -> None:
    """Every output is within what rounding can do to the float64 result."""
    t.run()


reference = Property(_reference, weight=12, same_shapes=True, alias="reference")


def by_name(properties: Sequence[Property], name: str) -> Property | None:
    return next((each for each in (*properties, reference) if each.name == name), None)
