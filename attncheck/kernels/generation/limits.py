"""Moves any case to the nearest one that is valid and inside a backend's declared limits."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURES, FIELD_OF_NAME
from attncheck.kernels.features.definition import Draft, KernelFeature
from attncheck.kernels.generation.combinations import drop, drop_orphans, features_on, fit_combination, is_on
from attncheck.kernels.generation.narrowing import narrowed

WITH_DECLARED_VALUES = [feature for feature in FEATURES if feature.allowed or feature.fit]


def fit(case: Case, spec: Spec) -> Case:
    """Idempotent, so `fit(case, spec) == case` says that a backend may be given the case."""
    case = _fit(case, spec)
    if not spec.limits_with:
        return case
    names: list[str] = []
    while more := [name for name in _limited_features(case, spec) if name not in names]:
        names += more
        case = _fit(case, narrowed(spec, names))
    return case.edit(variant=variant_for(case, spec))


def _limited_features(case: Case, spec: Spec) -> list[str]:
    return [name for name in spec.limits_with or () if name not in spec.variants and case.has(FIELD_OF_NAME[name])]


def breaks_a_features_limits(case: Case, spec: Spec) -> bool:
    """For a call that a property has changed by hand, and so may have given another feature."""
    names = _limited_features(case, spec)
    return bool(names) and _fit(case, narrowed(spec, names)) != _fit(case, spec)


def variant_for(case: Case, spec: Spec) -> str | None:
    """Its own, unless that one's limits rule it out. The first variant has none of its own."""
    if case.variant not in spec.variants:
        return spec.variants[0] if spec.variants else None
    if case.variant in (spec.limits_with or ()) and _fit(case, narrowed(spec, [case.variant])) != _fit(case, spec):
        return spec.variants[0]
    return case.variant


def fit_to_its_variant(case: Case, spec: Spec, wanted: Collection[str]) -> Case:
    """Like `fit`, but the case gives way to its variant's limits, as long as it keeps the wanted features."""
    fitted = fit(case, spec)
    if case.variant is None or case.variant not in (spec.limits_with or ()):
        return fitted
    moved = fit(_fit(case, narrowed(spec, [case.variant])), spec)
    loses_one = any(fitted.has(name) and not moved.has(name) for name in wanted)
    return fitted if loses_one else moved


def _fit(case: Case, spec: Spec) -> Case:
    draft = SimpleNamespace(**vars(case))
    drop(draft, *spec.missing)
    _choose(draft, "dtype", spec.dtypes)
    _choose(draft, "variant", spec.variants or (None,))
    fit_combination(draft, spec)
    _fit_values(draft, spec)
    if spec.only_with:
        drop_orphans(draft, spec)
    _fit_heads(draft, spec)
    if draft.sequences:
        _fit_sequences(draft, spec)
    else:
        _fit_lengths(draft, spec)
    for feature in features_on(draft):
        if feature.fit_to_sizes:
            setattr(draft, feature.field, feature.fit_to_sizes(draft))
        if not _has_what_it_needs(draft, feature):
            drop(draft, feature.field)
    return case.edit(**vars(draft))


def _has_what_it_needs(draft: Draft, feature: KernelFeature) -> bool:
    return not feature.needs or any(is_on(draft, name) for name in feature.needs)


def _choose(draft: Draft, name: str, allowed: Any) -> None:
    if allowed is not None and getattr(draft, name) not in allowed:
        setattr(draft, name, allowed[0])


def _fit_values(draft: Draft, spec: Spec) -> None:
    for feature in WITH_DECLARED_VALUES:
        name = feature.field
        # A feature that describes another has a value whenever that one is on, even if it is the plain value.
        is_in_use = _has_what_it_needs(draft, feature) if feature.needs else is_on(draft, name)
        if not is_in_use:
            drop(draft, name)
            continue
        if feature.allowed:
            _choose(draft, name, feature.allowed(spec))
        if feature.fit and is_on(draft, name):
            setattr(draft, name, feature.fit(draft, spec))


def _fit_heads(draft: Draft, spec: Spec) -> None:
    draft.q_heads = draft.kv_heads * max(1, draft.q_heads // draft.kv_heads)
    if draft.rotary:
        draft.head_dim = max(2, draft.head_dim)
    if spec.max_width:
        draft.head_dim = min(draft.head_dim, spec.max_width)
    if spec.head_dims:
        draft.head_dim = _next_head_dim(draft.head_dim, spec.head_dims)
        draft.v_dim = draft.v_dim and _next_head_dim(draft.v_dim, spec.head_dims)
    if spec.equal_head_dims or draft.v_dim == draft.head_dim:
        draft.v_dim = None
    if spec.max_width:
        most = max(1, spec.max_width // draft.head_dim)
        group = min(draft.q_heads // draft.kv_heads, most)
        draft.kv_heads = min(draft.kv_heads, most // group)
        draft.q_heads = draft.kv_heads * group


def _next_head_dim(dim: int, declared: tuple[int, ...]) -> int:
    return min((each for each in declared if each >= dim), default=max(declared))


def _allowed_length(length: int, most: int | None, spec: Spec) -> int:
    step = spec.length_multiple
    length = -(-length // step) * step
    return length if most is None else min(length, max(step, most // step * step))


def _shortest(spec: Spec) -> int:
    """Of packed sequences."""
    return 0 if spec.empty_sequences and not spec.equal_queries else 1


def _fewest_keys(draft: Draft, features: list[KernelFeature], q_len: int, spec: Spec) -> int:
    """That a sequence with so many queries needs."""
    if spec.queries_within_keys or any(feature.over_last_keys for feature in features):
        return q_len
    if draft.empty_rows or not q_len:
        return 0
    # The queries that hang over one end of the keys must still reach back to them.
    side = 0 if spec.causal == "top_left" else 1
    reaches = [feature.reach(getattr(draft, feature.field))[side] for feature in features if feature.reach]
    return max([1, *(q_len - reach for reach in reaches if reach is not None)])


def _fit_lengths(draft: Draft, spec: Spec) -> None:
    features = features_on(draft)
    draft.q_len = _allowed_length(draft.q_len, spec.max_q_len, spec)
    draft.kv_len = _allowed_length(draft.kv_len, spec.max_kv_len, spec)
    if spec.equal_lengths:
        draft.q_len = draft.kv_len = _allowed_length(draft.kv_len, spec.max_q_len, spec)
    if _fewest_keys(draft, features, draft.q_len, spec) > draft.kv_len:
        draft.q_len = min(draft.q_len, draft.kv_len)
    for feature in features:
        if feature.per_row:
            numbers = getattr(draft, feature.field)
            setattr(draft, feature.field, (numbers * -(-draft.batch // len(numbers)))[: draft.batch])
    if draft.q_lens:
        _fit_query_counts(draft, spec)
        return
    fewest = _fewest_keys(draft, features, draft.q_len, spec)
    if draft.kv_lens:
        draft.kv_lens = tuple(min(max(end, fewest), draft.kv_len) for end in draft.kv_lens)
    if draft.kv_starts:
        spans = zip(draft.kv_starts, draft.kv_lens, strict=True)
        draft.kv_starts = tuple(max(0, min(start, end - fewest)) for start, end in spans)


def _fit_query_counts(draft: Draft, spec: Spec) -> None:
    """Each sequence's queries are its last tokens, and some sequence has one."""
    counts = [_allowed_length(max(count, _shortest(spec)), draft.q_len, spec) for count in draft.q_lens]
    if spec.equal_queries:
        counts = [max(counts)] * len(counts)
    if not any(counts):
        counts[0] = spec.length_multiple
    draft.q_lens, draft.q_len = tuple(counts), max(counts)
    ends = (min(max(end, count), draft.kv_len) for end, count in zip(draft.kv_lens, counts, strict=True))
    draft.kv_lens = tuple(ends)
    if spec.equal_lengths:
        draft.kv_lens, draft.kv_len = draft.q_lens, draft.q_len


def _fit_sequences(draft: Draft, spec: Spec) -> None:
    features, sequences = features_on(draft), []
    keys_follow_queries = spec.equal_lengths or "cu_seqlens_k" not in spec.keywords
    if spec.equal_queries:
        most = max(queries for queries, _ in draft.sequences)
        draft.sequences = [(most, keys) for _, keys in draft.sequences]
    for lengths in draft.sequences:
        q_len, kv_len = (max(length, _shortest(spec)) for length in lengths)
        q_len = _allowed_length(q_len, spec.max_q_len, spec)
        kv_len = _allowed_length(max(kv_len, _fewest_keys(draft, features, q_len, spec)), spec.max_kv_len, spec)
        if _fewest_keys(draft, features, q_len, spec) > kv_len:
            q_len = min(q_len, kv_len)
        sequences.append((q_len, q_len if keys_follow_queries else kv_len))
    if not all(sum(side) for side in zip(*sequences, strict=True)):
        sequences.append((spec.length_multiple, spec.length_multiple))
    draft.sequences, draft.batch = tuple(sequences), 1
    draft.q_len, draft.kv_len = map(sum, zip(*sequences, strict=True))
