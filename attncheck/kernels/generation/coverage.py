"""The parts of the space that a case reaches, and those that a backend's limits leave to be reached."""

from collections.abc import Iterator
from typing import Any

from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURES
from attncheck.kernels.features.definition import KernelFeature
from attncheck.kernels.generation.combinations import switched_on
from attncheck.kernels.generation.limits import fit

Part = tuple[str, str]

STEPS = {
    "q_len": (1, 2, 17, 65, 129, 513, 2049, 32769),
    "kv_len": (1, 2, 17, 65, 129, 513, 2049, 32769),
    "head_dim": (1, 9, 33, 65, 129, 257),
    "batch": (1, 2, 5, 65, 257),
    "kv_heads": (1, 2, 5, 65),
    "group": (1, 2, 3, 4, 8),
}
COUNTED = [feature for feature in FEATURES if feature.field != "steps"]


def parts_of(case: Case) -> Iterator[Part]:
    for feature in COUNTED:
        if case.has(feature.field):
            yield feature.field, _label(True if feature.plainest else getattr(case, feature.field))
    yield "dtype", case.dtype
    if case.variant:
        yield "variant", case.variant
    for name, steps in STEPS.items():
        size = getattr(case, name)
        yield name, f"{max(step for step in steps if step <= size)}+"
    if case.q_len == case.kv_len:
        yield "lengths", "equal"
    else:
        yield "lengths", "more keys" if case.q_len < case.kv_len else "more queries"


def possible_parts(spec: Spec) -> list[Part]:
    examples = [(feature.field, case) for feature in COUNTED for case in _examples_of(feature, spec)]
    for name, values in {"dtype": spec.dtypes, "variant": spec.variants, **STEPS}.items():
        examples += [(name, fit(Case().edit(**{name: value}), spec)) for value in values]
    parts = (part for name, case in examples for part in parts_of(case) if part[0] in (name, "lengths"))
    return list(dict.fromkeys(parts))


def _examples_of(feature: KernelFeature, spec: Spec) -> Iterator[Case]:
    """A case for each of its values that the backend can be given."""
    # What some feature needs in order to mean anything.
    surroundings = [Case(), Case(dtype="float16", bias="normal", values="one_hot"), switched_on(Case(), "page_size")]
    for case in surroundings:
        for needed in feature.needs or (feature.field,):
            case_with_it = switched_on(switched_on(case, needed), feature.field)
            if feature.plainest:
                yield fit(case_with_it, spec)
                continue
            for value in feature.values_for(spec):
                fitted = fit(case_with_it.edit(**{feature.field: value}), spec)
                if getattr(fitted, feature.field) == value:
                    yield fitted


def _label(value: Any) -> str:
    return "+".join(value) if isinstance(value, tuple) else str(value)
