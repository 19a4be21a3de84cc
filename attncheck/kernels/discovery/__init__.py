"""Probes a function for the conventions and limits that it follows, and writes the decorator that fits."""

from collections.abc import Sequence

from attncheck.harness.faults.investigation import Fault
from attncheck.harness.subject import Subject
from attncheck.kernels.contract import DECLARATIONS, Spec
from attncheck.kernels.discovery import conventions, limits
from attncheck.kernels.discovery.prober import GaveUp, Prober

# The causes that an undeclared convention would be diagnosed with.
LIKE_A_CONVENTION = ("top_left", "lower_right", "inverted_mask", "window_off", "lse_", "empty_rows")
NEVER_DISCOVERED = ("accepts", "setup", "packages", "hint", "kernel", "without_on")
HINT_SECONDS = 20.0


class Discovery(Prober):
    """Leaves what it finds in `subject.spec`. A convention is named only if it holds on every probe."""

    def run(self) -> bool:
        """False if the function took no call at all."""
        if not conventions.find_plain_call(self):
            return False
        limits.find_limits(self)
        conventions.find_conventions(self)
        return True


def decorator_text(spec: Spec) -> str:
    arguments = []
    for name in DECLARATIONS:
        value = getattr(spec, name)
        if value != getattr(Spec, name) and name not in NEVER_DISCOVERED:
            arguments.append(f"{name}={_with_lists(value)!r}".replace("'", '"'))
    return f"@attncheck.backend({', '.join(arguments)})"


def _with_lists(value: object) -> object:
    return [_with_lists(item) for item in value] if isinstance(value, tuple) else value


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
    except GaveUp:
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
