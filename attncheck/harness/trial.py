"""What a property is, and the Trial through which it makes calls. Every call is held to the whole contract."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from attncheck.harness.call import GRADIENTS, Call, Result
from attncheck.harness.case import PLAIN, Case
from attncheck.harness.contract import Spec
from attncheck.harness.dtypes import FORMATS, Array
from attncheck.harness.errors import UsageError, suggest
from attncheck.harness.evidence import Claim, Declined, Failed, Failure, Place, Symptom, Unchecked, excess
from attncheck.harness.generation.build import build
from attncheck.harness.generation.limits import fit
from attncheck.harness.oracle.expected import ANY_FINITE, ON_DEVICE_FROM, Expected, Range, expect, whichever_are_dropped
from attncheck.harness.oracle.geometry import has_empty_rows

PACKED_OR_CACHED = ("sequences", "kv_starts", "cache_rows", "page_size", "append", "rotary", "storage")


@dataclass(frozen=True, eq=False)
class Property:
    check: Callable[[Trial], None]
    uses: tuple[str, ...] = ()  # Case fields that are all on
    any_of: tuple[str, ...] = ()  # of which at least one is on
    without: tuple[str, ...] = ()  # under which it does not hold
    fixes: dict[str, Any] = field(default_factory=dict)
    when: Callable[[Case], object] = lambda case: True
    supported: Callable[[Spec], object] = lambda spec: True
    weight: float = 1.0  # its share of the search
    note: bool = False  # the contract leaves this open, so a failure fails nothing
    owns: tuple[Symptom, ...] = ()  # reported under this property, whichever call showed them
    only_chooses_cases: bool = False  # it checks nothing that `reference` would not on the same case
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

    def renamed(self, name: str) -> Property:
        return replace(self, alias=name)

    def adapt(self, case: Case, spec: Spec) -> Case | None:
        """The nearest case for which this property holds and that is inside the backend's limits."""
        off = [name for name in ("dropout_p", "steps") if name not in self.uses]
        case = fit(case.without(*off, *self.without).edit(**self.fixes), spec)
        holds = (
            all(map(case.has, self.uses))
            and not any(map(case.has, self.without))
            and (not self.any_of or any(map(case.has, self.any_of)))
            and all(getattr(case, name) == value for name, value in self.fixes.items())
        )
        return case if holds and self.when(case) else None

    def unsupported(self, spec: Spec) -> str | None:
        absent = [name for name in self.uses if name in spec.missing]
        if self.any_of and all(name in spec.missing for name in self.any_of):
            absent += self.any_of
        if absent:
            return f"the backend has no {' or '.join(absent)}"
        return None if self.supported(spec) else "the backend's keywords or declarations rule it out"


def invariant(**conditions: Any) -> Callable[[Callable[[Trial], None]], Property]:
    """Makes a property of a function. Its name is the pytest item's, and its docstring says why it holds."""
    for key in ("uses", "any_of", "without"):
        conditions[key] = tuple(conditions.get(key, ()))
    for name in (*conditions["uses"], *conditions["any_of"], *conditions["without"], *conditions.get("fixes", ())):
        if name not in (*PLAIN, "group"):
            raise UsageError(f"a Case has no field {name!r}. {suggest(name, PLAIN)}")
    return lambda check: Property(check, **conditions)


class Trial:
    """One property on one case."""

    def __init__(self, case: Case, spec: Spec, execute: Callable[[Call, bool], Result], device: str) -> None:
        self.case, self.spec, self.device = case, spec, device
        self._execute = execute
        self.calls: list[Call] = []
        self.results: list[Result] = []
        self.peak = 0.0  # of error over bound
        self.sharp = False
        self.judged_gradients = False
        self.latest_expected: tuple[Call, Expected] | None = None

    @cached_property
    def call(self) -> Call:
        return build(self.case, self.spec)

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.case.seed, 1])

    def expected(self, call: Call | None = None, grads: bool = True) -> Expected:
        call = call or self.call
        if not self.latest_expected or self.latest_expected[0] is not call:
            self.latest_expected = None  # at 128k keys, two at once are a gigabyte
            on_device = self.device.startswith("cuda") and call.case.scores >= ON_DEVICE_FROM
            self.latest_expected = call, expect(call, self.spec, grads=grads, device=self.device if on_device else None)
        return self.latest_expected[1]

    def run(self, call: Call | None = None, *, judge: bool = True) -> Result:
        """Makes a call. Without `judge` its values are left to the property; all else is still checked."""
        call = call or self.call
        result = self._execute(call, not self.calls)
        self.calls.append(call)
        self.results.append(result)
        if result.status == "declined":
            raise Declined(result.message)
        if result.status == "unfinished":
            self.skip(result.message)
        if result.status == "error" and call.case.bias_float32:
            raise Declined("a bias in another dtype than q's raises, which the contract leaves open")
        if result.status != "ok":
            self._broke(result.status, result.message, place=Place(result.exception, result.where))
        self._check_hygiene(call, result)
        if judge:
            self._judge(call, result)
        return result

    def rehearse(self, call: Call) -> None:
        """Makes a call only for what it leaves behind in the backend."""
        self.calls.append(call)
        self.results.append(self._execute(call, True))

    def _judge(self, call: Call, result: Result) -> None:
        """Holds the latest call's outputs to the reference."""
        expected = self.expected(call, result.has_gradients)
        if expected.overflows:
            self.skip("q.k overflows the dtype, which the contract leaves open")
        dropped = bool(call.options.get("dropout_p"))
        ranges = whichever_are_dropped(expected) if dropped else expected.ranges
        if self.spec.approximate and call.case.logits != "zero":
            self._judge_roughly(call, result, ranges)
            return
        for name, judged in ranges.items():
            if name in result.arrays:
                self._hold(name, result[name], judged)
                self.judged_gradients |= name in GRADIENTS and bool((judged.allowed < ANY_FINITE).any())
        self.sharp |= expected.sharp and not dropped

    def _hold(self, name: str, got: Array, judged: Range) -> None:
        peak = excess(got, *judged).max()
        if peak > 1:
            self._refute(Claim(name, *judged), got)
        self.peak = max(self.peak, float(peak))

    def _judge_roughly(self, call: Call, result: Result, ranges: dict[str, Range]) -> None:
        """For a backend that declares a relative limit. No such limit excuses NaN."""
        limit = self.spec.approximate or 0.0
        value, allowed = ranges["out"]
        self._hold("out", result["out"], Range(value, np.maximum(allowed, ANY_FINITE)))
        for name in ("k", "v"):
            if name in ranges:
                self._hold(name, result[name], ranges[name])
        if "lse" in ranges:  # an error in the scores is an absolute one here
            lse = ranges["lse"]
            self.claim("the LSE is past the declared limit", lse.value, lse.allowed + 4 * limit, "lse")
        if value.size < 256 or call.case.head_dim < 16 or (allowed >= ANY_FINITE).any():
            self.skip("a relative limit needs a whole output, and not a tiny one")
        room = limit * float(np.linalg.norm(value)) + float(np.linalg.norm(allowed))
        self.claim("the L2 error is past the declared limit", 0.0, room, measure="distance", right=value)

    def claim(
        self, says: str, expected: Array, allowed: Array, of: str = "out", measure: str = "output", **arguments: Array
    ) -> None:
        """Fails, saying `says`, unless a measure of the latest results is within `allowed` of `expected`."""
        got = Claim(of, expected, allowed, measure, arguments).read(self.results)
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
        empty = has_empty_rows(self.calls[-1], self.spec)
        raise Failed(Failure(symptom, message, tuple(self.calls), self.results[-1], empty_rows=empty, **details))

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

    def _check_hygiene(self, call: Call, result: Result) -> None:
        rows = call["q"].shape[:3]
        for name, array in result.arrays.items():
            source = name.removeprefix("d")
            shape = {"out": (*rows, call["v"].shape[3]), "lse": rows}.get(name) or call[source].shape
            dtype, device = result.forms[name]
            if array.shape != shape:
                self._misformed(name, "shape", f"has shape {list(array.shape)}, and should have {list(shape)}")
            if device != self.device.partition(":")[0]:
                self._misformed(name, "device", f"is on {device}, and should be on {self.device}")
            if (name == "out" and dtype != call.case.dtype) or dtype not in FORMATS:
                self._misformed(name, "dtype", f"is {dtype}, and should be {call.case.dtype}")
        if result.mutated:
            self._broke("mutated", f"the call changes its input {result.mutated[0]}, or memory beside it")
        if result.aliased:
            self._broke("aliased", f"the output shares memory with the input {result.aliased[0]}")
        if result.reused:
            self._broke("reused", "the call overwrites the output that the call before it returned")

    def _misformed(self, name: str, form: str, how: str) -> NoReturn:
        self._broke("form", f"{name} {how}", output=name, place=Place(form=form))


@invariant(weight=12)
def reference(t: Trial) -> None:
    """Every output is within what rounding can do to the float64 result."""
    t.run()


def by_name(properties: Sequence[Property], name: str) -> Property | None:
    return next((each for each in (*properties, reference) if each.name == name), None)
