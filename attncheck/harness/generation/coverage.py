"""Which parts of the space the checked cases reached, among those that the backend's limits leave."""

from collections.abc import Iterator
from typing import Any

from attncheck.harness.case import Case
from attncheck.harness.contract import Spec
from attncheck.harness.findings import Reach
from attncheck.harness.generation.limits import fit
from attncheck.harness.generation.space import OPTIONS

STEPS = {
    "q_len": (1, 2, 17, 65, 129, 513, 2049, 32769),
    "kv_len": (1, 2, 17, 65, 129, 513, 2049, 32769),
    "head_dim": (1, 9, 33, 65, 129, 257),
    "batch": (1, 2, 5, 65, 257),
    "kv_heads": (1, 2, 5, 65),
    "group": (1, 2, 3, 4, 8),
}
SWITCHED_ON = {"window": (1, 1), "kv_lens": (1,), "kv_starts": (0,), "sequences": ((1, 1),), "v_dim": 16}
# What a field needs beside it in order to mean anything.
CONTEXTS: tuple[dict[str, Any], ...] = (
    {},
    {"mask": "random", "bias": "normal", "grads": ("q",), "dtype": "float16"},
    {"page_size": 16, "rotary": "halves", "kv_lens": (1,)},
)


def _parts(case: Case) -> Iterator[tuple[str, Any]]:
    fields = vars(case)
    for name in (*OPTIONS, "dtype", "variant", "page_size", "storage"):
        if case.has(name) or name == "dtype":
            yield name, fields[name]
    for name, steps in STEPS.items():
        size = getattr(case, name)
        yield name, f"{max(step for step in steps if step <= size)}+"
    for name in SWITCHED_ON:
        if fields[name]:
            yield name, True
    yield (
        "lengths",
        "equal" if case.q_len == case.kv_len else "more keys" if case.q_len < case.kv_len else "more queries",
    )


class Coverage:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.reached: set[tuple[str, Any]] = set()

    def add(self, case: Case) -> None:
        self.reached.update(_parts(case))

    def summary(self) -> dict[str, Reach]:
        spec = self.spec
        options: dict[str, Any] = {**OPTIONS, **STEPS, "dtype": spec.dtypes, "variant": spec.variants}
        options |= {"page_size": spec.page_sizes, "storage": spec.storages}
        options |= {name: [value] for name, value in SWITCHED_ON.items()}
        possible: dict[tuple[str, Any], None] = {}
        for name, values in options.items():
            for value in values:
                for context in CONTEXTS:
                    case = fit(Case().edit(**context | {name: value}), spec)
                    wanted = (name, "lengths")
                    possible |= {
                        part: None
                        for part in _parts(case)
                        if part[0] in wanted and (name != "grads" or case.grads == value)
                    }
        summary: dict[str, Reach] = {}
        for part in possible:
            reach = summary.setdefault(part[0], Reach(reached=[], missed=[]))
            label = "+".join(part[1]) if isinstance(part[1], tuple) else str(part[1])
            (reach.reached if part in self.reached else reach.missed).append(label)
        return summary
