"""Probes a function for the conventions and limits that it follows, and writes the decorator that fits."""

from __future__ import annotations

import itertools
import math
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from hypothesis import strategies as st

from attncheck.harness.data.dtypes import rounded
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.subject import Subject
from attncheck.harness.sweep import draw_from
from attncheck.harness.trial import Step, reference
from attncheck.kernels.case import Case
from attncheck.kernels.contract import DECLARATIONS, Spec
from attncheck.kernels.generation.build import build
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.generation.space import draw_case
from attncheck.kernels.trial import Trial

HEAD_DIMS = (1, 2, 3, 4, 8, 12, 16, 24, 32, 40, 48, 64, 72, 80, 96, 128, 160, 192, 256, 512)
KEPT_IN_PROBES = ("batch", "q_heads", "kv_heads", "q_len", "kv_len", "head_dim", "dtype", "variant", "seed")
HIDING = ("mask", "key_mask", "kv_lens", "causal", "window")
# Each convention: the features that show it, and what it may be other than the contract's.
CONVENTIONS: dict[str, tuple[tuple[str, ...], tuple[Any, ...]]] = {
    "causal": (("causal",), ("top_left",)),
    "mask_true": (("mask",), ("blocked",)),
    "window": (("window",), ("counts_self",)),
    "lse_base": (("return_lse",), (2,)),
}
# The causes that an undeclared convention would be diagnosed with.
LIKE_A_CONVENTION = ("top_left", "lower_right", "inverted_mask", "window_off", "lse_base", "empty_rows")
NEVER_DISCOVERED = ("accepts", "setup", "packages", "hint", "kernel", "without_on")
HINT_SECONDS = 20.0


class _GaveUp(Exception):
    pass


class Discovery:
    """Leaves what it finds in `subject.spec`. A convention is named only if it holds on every probe."""

    def __init__(self, subject: Subject, seconds: float = math.inf) -> None:
        """With `seconds`, it gives up when they are over, or when a probe does not return."""
        self.subject, self.deadline = subject, time.monotonic() + seconds
        self.unknown: list[str] = []
        self.base = Case()

    @property
    def spec(self) -> Spec:
        return self.subject.spec

    def declare(self, **declarations: Any) -> None:
        self.subject.spec = replace(self.spec, **declarations)

    def run(self) -> bool:
        """False if the function took no call at all."""
        if not self._find_layout():
            return False
        self._find_limits()
        self._find_tf32()
        for name, (features, others) in CONVENTIONS.items():
            if name == "causal" and "causal" in self.spec.missing:
                features = ("window",)
            self._decide(name, self._probes(features), others)
        self._find_empty_rows()
        return True

    def _try(self, case: Case) -> Trial:
        return self.attempt(Step(reference, fit(case, self.spec)))

    def attempt(self, step: Step) -> Trial:
        outcome = cast(Trial, self.subject.attempt(step))
        timed_out = any(result.status in ("hang", "unfinished") for result in outcome.results)
        if time.monotonic() > self.deadline or (timed_out and self.deadline < math.inf):
            raise _GaveUp
        return outcome

    def _takes(self, **changes: Any) -> bool:
        outcome = self._try(self.base.edit(**changes))
        return outcome.status != "declined" and not (outcome.failure and outcome.failure.symptom == "error")

    def _find_layout(self) -> bool:
        declared, taken = self.spec.layout, None
        for length, dim, dtype in itertools.product((128, 256, 8), (64, 16, 128, 32, 8), self.spec.dtypes[::-1]):
            self.base = fit(
                Case(q_heads=2, kv_heads=2, q_len=length, kv_len=length, head_dim=dim).edit(dtype=dtype), self.spec
            )
            for layout in dict.fromkeys((declared, "bhsd", "bshd")):
                self.declare(layout=layout)
                if self._try(self.base).status == "passed":
                    return True
                taken = taken or (self.base if layout == declared and self._takes() else None)
        self.declare(layout=declared)
        self.base = taken or self.base
        self.unknown.append("layout: plain attention is right in neither [B,H,L,D] nor [B,L,H,D]")
        return taken is not None

    def _find_limits(self) -> None:
        """What it declines, or raises on."""
        spec, length = self.spec, self.base.kv_len
        self.declare(dtypes=tuple(dtype for dtype in spec.dtypes if self._takes(dtype=dtype)))
        dims = tuple(dim for dim in spec.head_dims or HEAD_DIMS if self._takes(head_dim=dim))
        if dims != HEAD_DIMS:
            self.declare(head_dims=dims)
        multiples = (1, 2, 4, 8, 16, 32, 64, 128, 256)
        taken = (m for m in multiples if all(self._takes(q_len=n, kv_len=n) for n in (m, 3 * m)))
        self.declare(length_multiple=max(spec.length_multiple, next(taken, length)))
        refusals: dict[str, tuple[bool, dict[str, Any]]] = {
            "equal_lengths": (True, {"kv_len": 2 * length}),
            "gqa": (False, {"kv_heads": 2, "group": 2}),
            "equal_head_dims": (True, {"v_dim": next((d for d in dims if d != self.base.head_dim), 24)}),
            "contiguous": (True, dict.fromkeys(("q_layout", "k_layout", "v_layout"), "transposed")),
            "backward": (False, {"grads": ("q", "k", "v")}),
            "one_sided_window": (True, {"window": (2, 2)}),
        }
        for name, (declaration, changes) in refusals.items():
            if not self._takes(**changes):
                self.declare(**{name: declaration})
        if not self.spec.equal_lengths and not self._takes(kv_len=2 * length, causal=True):
            self.unknown.append("causal with unequal lengths is refused: state that with accepts=...")
        masks = {"mask": "random"} if "mask" in spec.keywords else {"bias": "normal"}
        shapes = [s for s in spec.mask_shapes if self._takes(batch=2, mask_shape=s, bias_shape=s, **masks)]
        self.declare(mask_shapes=tuple(shapes) or spec.mask_shapes)

    def _probes(self, features: Sequence[str], **fixed: Any) -> list[Case]:
        """Varied cases with these features and no others."""
        if any(name in self.spec.missing for name in features):
            return []
        cases = st.composite(draw_case)(self.spec, features, {}, 30_000)
        rng, probes = random.Random(" ".join(features)), []
        for _ in range(40 if self.subject.pace.quickest < 0.01 else 8):
            drawn = vars(draw_from(cases, rng)[0])
            kept = {name: drawn[name] for name in Case.plain() if name in (*KEPT_IN_PROBES, *features)}
            probes.append(fit(Case().edit(**kept | fixed), self.spec))
        return probes

    def _failures(self, probes: Sequence[Case]) -> int | None:
        """None if no probe could be judged."""
        statuses = [self._try(case).status for case in probes]
        return statuses.count("failed") if {"failed", "passed"} & set(statuses) else None

    def _decide(self, name: str, probes: Sequence[Case], others: Sequence[Any]) -> None:
        if not probes:
            return
        declared, fitting = getattr(self.spec, name), []
        # Until the window's counting is known, only the alignment that fits either counting can be told.
        countings = ("inclusive", "counts_self") if name == "causal" and probes[0].window else (self.spec.window,)
        before = self.spec
        for value in dict.fromkeys((declared, getattr(Spec, name), *others)):
            for counting in countings:
                self.declare(**{"window": counting, name: value})
                if self._failures(probes) == 0 and value not in fitting:
                    fitting.append(value)
        self.subject.spec = replace(before, **{name: fitting[0] if fitting else declared})
        if len(fitting) != 1:
            why = "no input that it takes tells them apart" if fitting else "none fits every probe, so this is a fault"
            self.unknown.append(f"{name}: of the known conventions, {why}")

    def _find_tf32(self) -> None:
        probes = [
            case.edit(values=values) for case in self._probes((), dtype="float32")[:12] for values in ("normal", "huge")
        ]
        if "float32" not in self.spec.dtypes or self.spec.tf32 or not self._failures(probes):
            return
        self.declare(tf32=True)
        # TF32 has float32's range, and ignores the low 13 bits of q, k and v. Other losses of precision differ.
        call = build(self.base.edit(dtype="float32"), self.spec)
        short = {name: rounded(call[name], "bfloat16") for name in "qkv"}
        results = [
            self.subject.execute(call.changed(**{name: x * factor for name, x in short.items()}))
            for factor in (1, 1 + 2**-14)
        ]
        same = (
            all(result.status == "ok" for result in results) and np.mean(results[0]["out"] == results[1]["out"]) > 0.5
        )
        self.declare(tf32=bool(same) and self._failures(probes) == 0)

    def _find_empty_rows(self) -> None:
        probes = [case for name in HIDING for case in self._probes((name,), empty_rows=True)[:24]]
        probes += [case.edit(bias_holes="rows") for case in self._probes(("bias",), empty_rows=True)[:12]]
        outcomes = [(case, self._try(case)) for case in probes if self.spec.empty_rows == "zero"]
        empty = [(case, o) for case, o in outcomes if o.calls and o.status != "declined" and o.expected().empty_rows]
        if empty and all(outcome.failure for _, outcome in empty):
            self.declare(empty_rows="undefined")
            if any(self.attempt(Step(reference, case)).failure for case, _ in empty):
                self.declare(empty_rows="zero")  # the other rows suffer too
        elif any(outcome.failure for _, outcome in empty):
            self.unknown.append("empty_rows: some give 0 and some do not, so this is a fault")
        elif empty:
            self._decide("empty_lse", self._with_lse([case for case, _ in empty]), ("inf", "zero"))
        elif self.spec.empty_rows == "zero" and set(HIDING) - set(self.spec.missing):
            self.unknown.append("empty_rows: no input that it takes has one")

    def _with_lse(self, cases: list[Case]) -> list[Case]:
        return [case.edit(return_lse=True) for case in cases if "return_lse" in self.spec.keywords]


def decorator_text(spec: Spec) -> str:
    arguments = []
    for name in DECLARATIONS:
        value = getattr(spec, name)
        if value != getattr(Spec, name) and name not in NEVER_DISCOVERED:
            arguments.append(f"{name}={list(value) if isinstance(value, tuple) else value!r}".replace("'", '"'))
    return f"@attncheck.backend({', '.join(arguments)})"


def decorator_hint(subject: Subject, faults: Sequence[Fault]) -> str | None:
    """The decorator under which none of a run's faults would be one, if there is such a decorator."""
    if not faults or subject.spec.packages or not all(map(_might_be_a_convention, faults)):
        return None
    declared = subject.spec
    try:
        with subject.impatient(subject.pace.patience):
            if not _are_conventions(subject, faults):
                return None
        return (
            f"If these are its conventions and limits rather than bugs, declare them:\n{decorator_text(subject.spec)}"
        )
    except _GaveUp:
        return None
    finally:
        subject.spec = declared


def _are_conventions(subject: Subject, faults: Sequence[Fault]) -> bool:
    declared, discovery = subject.spec, Discovery(subject, HINT_SECONDS)
    if not discovery.run() or subject.spec == declared:
        return False
    for fault in faults:
        step = fault.reproducer.step
        case = step.property.adapt(step.case, subject.spec)
        if case and discovery.attempt(step._replace(case=case)).failure:
            return False
    return True


def _might_be_a_convention(fault: Fault) -> bool:
    symptom, trigger = fault.failure.symptom, set(fault.suspected)
    if symptom in ("crash", "hang"):
        return False
    if symptom in ("error", "form") or "empty_rows" in trigger or trigger <= {"dtype", "kv_heads"}:
        return True
    return fault.explanation is None or fault.explanation.cause.startswith(LIKE_A_CONVENTION)
