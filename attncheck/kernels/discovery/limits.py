"""Finds a function's limits from what it declines, or raises on."""

from itertools import combinations
from typing import Any

from attncheck.kernels.case import Case
from attncheck.kernels.discovery.prober import Prober
from attncheck.kernels.features import FEATURES
from attncheck.kernels.generation.combinations import switched_on
from attncheck.kernels.generation.limits import fit

HEAD_DIMS = (1, 2, 3, 4, 8, 12, 16, 24, 32, 40, 48, 64, 72, 80, 96, 128, 160, 192, 256, 512)
MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# What a declaration calls each field.
NAMES = {feature.field: feature.keywords[0] for feature in FEATURES if feature.keywords}
NAMES |= {"grads": "backward", "group": "gqa"}


def find_limits(prober: Prober) -> None:
    _find_sizes(prober)
    _find_switches(prober)
    _find_window_shapes(prober)
    _find_mask_shapes(prober)
    _find_other_shapes(prober)
    _find_combinations(prober)


def _find_sizes(p: Prober) -> None:
    p.declare(dtypes=tuple(dtype for dtype in p.spec.dtypes if p.takes(dtype=dtype)))
    dims = tuple(dim for dim in p.spec.head_dims or HEAD_DIMS if p.takes(head_dim=dim))
    if dims != HEAD_DIMS:
        p.declare(head_dims=dims)
    taken = (m for m in MULTIPLES if all(p.takes(q_len=n, kv_len=n) for n in (m, 3 * m)))
    p.declare(length_multiple=max(p.spec.length_multiple, next(taken, p.base.kv_len)))


def _find_switches(p: Prober) -> None:
    longer = 2 * p.base.kv_len
    other_dim = next((dim for dim in p.spec.head_dims or HEAD_DIMS if dim != p.base.head_dim), 24)
    # Each declaration, its value, and what a function that needs it refuses.
    refusals: list[tuple[str, bool, dict[str, Any]]] = [
        ("equal_lengths", True, {"kv_len": longer}),
        ("queries_within_keys", True, {"q_len": longer, "empty_rows": True}),
        ("gqa", False, {"kv_heads": 2, "group": 2}),
        ("equal_head_dims", True, {"v_dim": other_dim}),
        ("contiguous", True, dict.fromkeys(("q_layout", "k_layout", "v_layout"), "transposed")),
        ("backward", False, {"grads": ("q", "k", "v")}),
    ]
    for name, value, changes in refusals:
        if not p.takes(**changes):
            p.declare(**{name: value})
    if not p.spec.equal_lengths and not p.takes(kv_len=longer, causal=True):
        p.unknown.append("causal with unequal lengths is refused: state that with accepts=...")


def _find_window_shapes(p: Prober) -> None:
    def takes(window: tuple[int | None, int | None]) -> bool:
        return p.takes(window=window) or p.takes(window=window, causal=True)

    if not takes((2, 2)):
        p.declare(one_sided_window=True)
    elif not takes((1, 3)):
        p.declare(symmetric_window=True)


def _find_mask_shapes(p: Prober) -> None:
    masks: dict[str, Any] = {"mask": "random"} if "mask" in p.spec.keywords else {"bias": "normal"}
    shapes = [each for each in p.spec.mask_shapes if p.takes(batch=2, mask_shape=each, bias_shape=each, **masks)]
    p.declare(mask_shapes=tuple(shapes) or p.spec.mask_shapes)


def _find_other_shapes(p: Prober) -> None:
    """For a function that refuses the contract's own shape of slopes or scales, and takes the other."""
    for name, declaration, other in (("alibi", "alibi_shapes", "bh"), ("storage", "scale_shapes", "token")):
        case = _with(p, name).edit(batch=3)
        if not case.has(name) or p.takes(case):
            continue
        before = getattr(p.spec, declaration)
        p.declare(**{declaration: (other,)})
        if not p.takes(case):
            p.declare(**{declaration: before})


def _find_combinations(p: Prober) -> None:
    fields = [name for name in NAMES if name not in p.spec.missing]
    for name in fields:
        if name in ("grads", "group") or not _is_refused(p, name):
            continue
        if "causal" in fields and not _is_refused(p, name, "causal"):
            p.declare(only_with={**(p.spec.only_with or {}), NAMES[name]: "causal"})
    usable = [name for name in fields if not _is_refused(p, name)]
    clashes = {pair for pair in combinations(usable, 2) if _is_refused(p, *pair)}
    groups = [tuple(NAMES[name] for name in group) for group in _groups(usable, _direct(p, clashes))]
    p.declare(exclusive=(*p.spec.exclusive, *groups))


def _with(p: Prober, *names: str) -> Case:
    case = p.base
    for name in names:
        case = switched_on(case, name)
    return fit(case, p.spec)


def _is_refused(p: Prober, *names: str) -> bool:
    """False too if no case has them all."""
    case = _with(p, *names)
    return all(map(case.has, names)) and not p.takes(case)


def _direct(p: Prober, clashes: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Less the pairs that clash only because of a feature that one of them brings along."""

    def is_explained(pair: tuple[str, str]) -> bool:
        case = _with(p, *pair)
        return any(other != pair and all(map(case.has, other)) for other in clashes)

    return {pair for pair in clashes if not is_explained(pair)}


def _groups(names: list[str], clashes: set[tuple[str, str]]) -> list[list[str]]:
    """Few groups, in each of which every two clash, and that hold every clash between them."""
    groups: list[list[str]] = []
    for pair in combinations(names, 2):
        if pair not in clashes or any(set(pair) <= set(group) for group in groups):
            continue
        group = list(pair)
        for name in names:
            if all((name, member) in clashes or (member, name) in clashes for member in group):
                group.append(name)
        groups.append(group)
    return groups
