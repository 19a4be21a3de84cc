"""Moves any case to the nearest one that is valid and inside a backend's declared limits."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from attncheck.kernels.case import STORAGE_FIELDS, Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURE_OF, FEATURES, FIELD_OF_KEYWORD
from attncheck.kernels.features.definition import Draft, KernelFeature

PLAIN = Case.plain()
WITH_DECLARED_VALUES = [feature for feature in FEATURES if feature.allowed or feature.fit]


def fit(case: Case, spec: Spec) -> Case:
    """Idempotent, so `fit(case, spec) == case` says that a backend may be given the case."""
    draft = SimpleNamespace(**vars(case))
    _drop(draft, *(name for name in spec.missing if name in PLAIN))
    _choose(draft, "dtype", spec.dtypes)
    _choose(draft, "variant", spec.variants or (None,))
    _fit_combination(draft, spec)
    _fit_values(draft, spec)
    _fit_heads(draft, spec)
    if draft.sequences:
        _fit_sequences(draft, spec)
    else:
        _fit_lengths(draft, spec)
    for feature in _switched_on(draft):
        if feature.fit_to_sizes:
            setattr(draft, feature.field, feature.fit_to_sizes(draft))
        if not _has_what_it_needs(draft, feature):
            _drop(draft, feature.field)
    return case.edit(**vars(draft))


def required(spec: Spec) -> list[str]:
    """The features that every case has: a serving keyword with no default cannot be passed as "off"."""
    fields = {FIELD_OF_KEYWORD.get(keyword) for keyword in spec.always}
    return [name for name in STORAGE_FIELDS if name in fields and name not in spec.missing]


def switched_on(case: Case, name: str) -> Case:
    """With the feature at its plainest value but for "off", unless it is on already."""
    return case if case.has(name) else case.edit(**{name: _plainest(case, FEATURE_OF[name])})


def _plainest(draft: Draft, feature: KernelFeature) -> Any:
    return feature.plainest(draft) if feature.plainest else next(iter(feature.values))


def _is_on(draft: Draft, name: str) -> bool:
    return bool(getattr(draft, name) != PLAIN[name])


def _switched_on(draft: Draft) -> list[KernelFeature]:
    fields = vars(draft)
    return [feature for name, feature in FEATURE_OF.items() if fields[name] != PLAIN[name]]


def _has_what_it_needs(draft: Draft, feature: KernelFeature) -> bool:
    return not feature.needs or any(_is_on(draft, name) for name in feature.needs)


def _drop(draft: Draft, *names: str) -> None:
    for name in names:
        setattr(draft, name, PLAIN[name])


def _choose(draft: Draft, name: str, allowed: Any) -> None:
    if allowed is not None and getattr(draft, name) not in allowed:
        setattr(draft, name, allowed[0])


def _switch_on(draft: Draft, name: str) -> None:
    if not _is_on(draft, name):
        setattr(draft, name, _plainest(draft, FEATURE_OF[name]))


def _companions(feature: KernelFeature, spec: Spec) -> Iterator[str]:
    yield from feature.brings
    if feature.field == "window" and spec.one_sided_window and "causal" not in spec.missing:
        yield "causal"


def _fit_combination(draft: Draft, spec: Spec) -> None:
    """Which features are on together."""
    for name in required(spec):
        _switch_on(draft, name)
        _drop(draft, *FEATURE_OF[name].never_with)
    for feature in _switched_on(draft):
        if any(_is_on(draft, name) for name in feature.never_with):
            _drop(draft, feature.field)
    for feature in _switched_on(draft):
        for name in _companions(feature, spec):
            _switch_on(draft, name)


def _fit_values(draft: Draft, spec: Spec) -> None:
    for feature in WITH_DECLARED_VALUES:
        name = feature.field
        # A feature that describes another has a value whenever that one is on, even if it is the plain value.
        is_in_use = _has_what_it_needs(draft, feature) if feature.needs else _is_on(draft, name)
        if not is_in_use:
            _drop(draft, name)
            continue
        if feature.allowed:
            _choose(draft, name, feature.allowed(spec))
        if feature.fit and _is_on(draft, name):
            setattr(draft, name, feature.fit(draft, spec))


def _fit_heads(draft: Draft, spec: Spec) -> None:
    group = max(1, draft.q_heads // draft.kv_heads) if spec.gqa else 1
    draft.q_heads = draft.kv_heads * group
    if draft.rotary:
        draft.head_dim = max(2, draft.head_dim)
    if spec.head_dims:
        draft.head_dim = _next_head_dim(draft.head_dim, spec.head_dims)
        draft.v_dim = draft.v_dim and _next_head_dim(draft.v_dim, spec.head_dims)
    if spec.equal_head_dims or draft.v_dim == draft.head_dim:
        draft.v_dim = None


def _next_head_dim(dim: int, declared: tuple[int, ...]) -> int:
    return min((each for each in declared if each >= dim), default=max(declared))


def _allowed_length(length: int, most: int | None, spec: Spec) -> int:
    step = spec.length_multiple
    length = -(-length // step) * step
    return length if most is None else min(length, max(step, most // step * step))


def _fewest_keys(draft: Draft, features: list[KernelFeature], q_len: int, spec: Spec) -> int:
    """That a sequence with so many queries needs."""
    if any(feature.over_last_keys for feature in features):
        return q_len
    if draft.empty_rows or not q_len:
        return 0
    # The queries that hang over one end of the keys must still reach back to them.
    side = 0 if spec.causal == "top_left" else 1
    reaches = [feature.reach(getattr(draft, feature.field))[side] for feature in features if feature.reach]
    return max([1, *(q_len - reach for reach in reaches if reach is not None)])


def _fit_lengths(draft: Draft, spec: Spec) -> None:
    features = _switched_on(draft)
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
    fewest = _fewest_keys(draft, features, draft.q_len, spec)
    if draft.kv_lens:
        draft.kv_lens = tuple(min(max(end, fewest), draft.kv_len) for end in draft.kv_lens)
    if draft.kv_starts:
        spans = zip(draft.kv_starts, draft.kv_lens, strict=True)
        draft.kv_starts = tuple(max(0, min(start, end - fewest)) for start, end in spans)


def _fit_sequences(draft: Draft, spec: Spec) -> None:
    features, sequences = _switched_on(draft), []
    keys_follow_queries = spec.equal_lengths or "cu_seqlens_k" not in spec.keywords
    for q_len, kv_len in draft.sequences:
        q_len = _allowed_length(q_len, spec.max_q_len, spec)
        kv_len = _allowed_length(max(kv_len, _fewest_keys(draft, features, q_len, spec)), spec.max_kv_len, spec)
        sequences.append((q_len, q_len if keys_follow_queries else kv_len))
    if not all(sum(side) for side in zip(*sequences, strict=True)):
        sequences.append((spec.length_multiple, spec.length_multiple))
    draft.sequences, draft.batch = tuple(sequences), 1
    draft.q_len, draft.kv_len = map(sum, zip(*sequences, strict=True))
