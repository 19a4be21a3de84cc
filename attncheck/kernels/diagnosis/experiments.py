"""The cases that are worth trying near a failing one, for shrinking it and for proving its trigger."""

from collections.abc import Iterator

from attncheck.kernels.case import LAYOUT_FIELDS, Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.diagnosis.traits import MILD_LOGITS, can_square
from attncheck.kernels.features import FEATURES
from attncheck.kernels.generation.limits import fit

LENGTHS = ("q_len", "kv_len")
FIXED_PATTERNS = {None, "all", "none", "last_only", "ends", "triangle"}


def with_size(case: Case, name: str, size: int) -> Case:
    if name == "q_heads":
        return case.edit(kv_heads=1, q_heads=min(size, case.group))
    if name in LENGTHS:
        case = case.without("sequences")
    return case.edit(**{name: size})


def spelt_out(case: Case, name: str) -> Case:
    return case.edit(scale=case.head_dim**-0.5) if name == "scale" else case


def smaller(case: Case, name: str, size: int) -> list[Case]:
    if name in LENGTHS and (case.sequences or case.steps):  # those lists hold the lengths
        return []
    alone = case.edit(**{name: size})
    if name == "batch":  # the rows that matter may be the last ones
        return [alone, alone.edit(**{field: numbers[-size:] for field, numbers in per_row(case).items()})]
    if name == "group" and size == 1:
        return [alone, case.edit(kv_heads=case.q_heads, group=1)]
    return list(_with_fewer_keys(case, size)) if name == "kv_len" else [alone]


def per_row(case: Case) -> dict[str, tuple[int, ...]]:
    return {each.field: getattr(case, each.field) for each in FEATURES if each.per_row and case.has(each.field)}


def _with_fewer_keys(case: Case, keys: int) -> Iterator[Case]:
    alone = case.edit(kv_len=keys)
    yield alone
    cut = case.kv_len - keys
    yield alone.edit(q_len=max(1, case.q_len - cut))
    if of_rows := per_row(case):  # as if the keys were cut from the start
        yield alone.edit(**{name: tuple(max(0, n - cut) for n in numbers) for name, numbers in of_rows.items()})
    if keys > 5 and case.logits in MILD_LOGITS:  # a lone key in a new tile seldom matters by luck
        yield alone.edit(logits="last_wins")
    if case.kv_lens:
        yield alone.edit(kv_lens=tuple(min(length, keys - 1) for length in case.kv_lens))
    if case.window and keys <= 5:
        yield alone.edit(window=tuple(side and 0 for side in case.window))
    for name in ("mask", "bias_holes"):
        if case.has(name):
            yield from (alone.edit(**{name: pattern}) for pattern in ("last_only", "ends"))


def extent(case: Case) -> tuple[int, ...]:
    return case.kv_len, case.batch * case.q_heads * case.q_len


def clearer(case: Case) -> Case | None:
    """With one key, a wrong score shows only in the LSE, and a wrong position only in an empty row."""
    if case.kv_len == 1 and case.empty_rows and case.q_len == 2:
        return case.edit(empty_rows=False, q_len=1, kv_len=2)
    if case.kv_len == 1 and case.return_lse:
        return case.edit(return_lse=False, kv_len=2)
    return None


def with_other_values(case: Case, count: int) -> Iterator[Case]:
    is_mild = case.logits in MILD_LOGITS
    if is_mild and (case.logits, case.values) != ("zero", "one_hot"):
        yield case.edit(logits="zero", values="one_hot", seed=0)
    for index in range(count):
        recipe = case.without("values", "logits") if index % 2 and is_mild else case
        yield recipe.edit(seed=case.seed + 1 + index)


def seed_sets_only_values(case: Case) -> bool:
    """Most masks are drawn from the seed too."""
    return {case.mask, case.bias_holes} <= FIXED_PATTERNS and not case.tree_mask


def controls(case: Case, without: Case, name: str, spec: Spec) -> list[Case]:
    if case.sequences and name in LENGTHS:
        return []
    # A case with no empty row loses queries when it has too few keys, and that loss may be the real cure.
    if without.sequences or fit(without, spec).q_len >= without.q_len:
        return [without]
    if name == "empty_rows" and can_square(without):
        # Equal lengths may be the real cure too, so one has more keys than queries.
        lengths = (without.q_len, without.q_len + 1)
        return [without, *(without.edit(kv_len=n, kv_lens=without.kv_lens and (n,)) for n in lengths)]
    return [without, without.edit(empty_rows=True)]


def roomier(case: Case) -> Case:
    sizes = ("batch", "kv_heads", "q_len", "kv_len", "head_dim")
    return case.edit(**{name: max(2, getattr(case, name)) for name in sizes})


def guarded(case: Case) -> Case:
    return case.edit(**{name: "guarded" for name in LAYOUT_FIELDS if not case.has(name)})
