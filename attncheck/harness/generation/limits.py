"""Moves any case to the nearest one that is valid and inside a backend's declared limits."""

from typing import Any

from attncheck.harness.case import CACHE_FIELDS, LAYOUT_FIELDS, PLAIN, Case
from attncheck.harness.contract import SERVING_KEYWORDS, Spec
from attncheck.harness.generation.layouts import ALIASED

Fields = dict[str, Any]

# A field means nothing unless another is on.
DEPENDS_ON = {
    "mask": ("mask_shape",),
    "bias": ("bias_holes", "bias_shape", "bias_float32", "bias_layout"),
    "grads": ("upstream", "dout_layout", "forward_between"),
    "page_size": ("shared_prefix",),
    "rotary": ("rotary_partial",),
    "kv_lens": ("nan_slots",),
}


def fit(case: Case, spec: Spec) -> Case:
    """Idempotent, so `fit(case, spec) == case` says that a backend may be given the case."""
    f: Fields = dict(vars(case))
    _drop(f, *(name for name in spec.missing if name != "group"))
    _fit_serving_features(f, spec)
    _fit_options(f, spec)
    _fit_heads(f, spec)
    if f["sequences"]:
        _fit_sequences(f, spec)
    else:
        _fit_lengths(f, spec)
    _fit_layouts(f, spec)
    for switch, dependents in DEPENDS_ON.items():
        if not f[switch]:
            _drop(f, *dependents)
    return case.edit(**f)


def refusal(case: Case, spec: Spec) -> str | None:
    """Why a backend's declarations rule out this very case, if they do."""
    fitted = vars(fit(case, spec))
    # Those that a limit sets come first; the rest follow from them.
    for name in sorted(fitted, key=lambda name: name not in spec.missing):
        if fitted[name] != getattr(case, name) and name not in ("variant", "empty_rows"):
            return f"{name} is not supported" if name in spec.missing else f"{name} is outside its limits"
    return None


def _drop(f: Fields, *names: str) -> None:
    for name in names:
        f[name] = PLAIN[name]


def _choose(f: Fields, name: str, allowed: tuple[Any, ...]) -> None:
    if f[name] not in allowed:
        f[name] = allowed[0]


def _fit_serving_features(f: Fields, spec: Spec) -> None:
    required = {field for keyword, field in SERVING_KEYWORDS.items() if keyword in spec.always}
    if required:
        turned_on = {
            "sequences": ((f["q_len"], f["kv_len"]),),
            "kv_starts": (0,),
            "page_size": spec.page_sizes[0],
            "rotary": "halves",
            "storage": spec.storages[0],
        }
        for name in required - set(spec.missing):
            f[name] = f[name] or turned_on.get(name, True)
    if f["sequences"] and required <= {"sequences"}:
        _drop(f, "kv_lens", "mask", "bias", "key_mask", "dropout_p", "steps", *CACHE_FIELDS)
        return
    _drop(f, "sequences")
    if f["storage"] and "append" not in required:
        _choose(f, "storage", spec.storages)
        _drop(f, "append", "rotary")
    else:
        _drop(f, "storage")
    if f["page_size"] and not required & {"cache_rows", "kv_starts"}:
        _choose(f, "page_size", spec.page_sizes)
        _drop(f, "cache_rows", "kv_starts")
    else:
        _drop(f, "page_size")
    if f["rotary"] == "interleaved" and "rotary_interleaved" not in spec.keywords:
        f["rotary"] = "halves"
    f["append"] = f["append"] or bool(f["rotary"])
    if any(f[name] for name in CACHE_FIELDS):
        _drop(f, "mask", "bias", "key_mask", "dropout_p", "grads")
        f["kv_lens"] = f["kv_lens"] or (f["kv_len"],)
    elif not spec.nan_safe_cache:
        _drop(f, "nan_slots")


def _fit_options(f: Fields, spec: Spec) -> None:
    _choose(f, "dtype", spec.dtypes)
    _choose(f, "variant", spec.variants or (None,))
    for name in ("mask", "bias"):
        if f[name]:
            _choose(f, f"{name}_shape", spec.mask_shapes)
    if f["dtype"] == "float32":
        _drop(f, "bias_float32")
    if f["window"] and spec.one_sided_window:
        f["window"] = (f["window"][0], None)
        f["causal"] = f["causal"] or (f["window"][0] is not None and "causal" in spec.keywords)
    if f["window"] == (None, None):
        _drop(f, "window")
    f["grads"] = tuple(name for name in f["grads"] if name != "bias" or f["bias"])
    if f["grads"]:
        _drop(f, "mode")
    if spec.empty_rows == "undefined":
        _drop(f, "empty_rows")
    if spec.approximate:  # a relative limit is stated for data of ordinary range
        _drop(f, "offset", "grads", "dropout_p")
        _choose(f, "logits", ("normal", "zero"))
        _choose(f, "values", ("normal", "one_hot", "ones"))


def _fit_heads(f: Fields, spec: Spec) -> None:
    f["q_heads"] = f["kv_heads"] * (max(1, f["q_heads"] // f["kv_heads"]) if spec.gqa else 1)
    if f["rotary"]:
        f["head_dim"] = max(2, f["head_dim"])
    for name in ("head_dim", "v_dim"):
        if spec.head_dims and f[name]:
            f[name] = min((d for d in spec.head_dims if d >= f[name]), default=max(spec.head_dims))
    if spec.equal_head_dims or f["v_dim"] == f["head_dim"]:
        _drop(f, "v_dim")


def _allowed_length(length: int, most: int | None, spec: Spec) -> int:
    step = spec.length_multiple
    length = -(-length // step) * step
    return length if most is None else min(length, max(step, most // step * step))


def _keys_for_every_query(f: Fields, q_len: int, spec: Spec) -> int:
    """The fewest keys with which position alone leaves no query without one."""
    left, right = f["window"] or (None, None)
    reach = left if spec.causal == "top_left" else 0 if f["causal"] else right
    return 1 if reach is None else max(1, q_len - reach)


def _fit_lengths(f: Fields, spec: Spec) -> None:
    q_len = _allowed_length(f["q_len"], spec.max_q_len, spec)
    kv_len = _allowed_length(f["kv_len"], spec.max_kv_len, spec)
    if spec.equal_lengths:
        q_len = kv_len = _allowed_length(kv_len, spec.max_q_len, spec)
    if f["append"] or (not f["empty_rows"] and _keys_for_every_query(f, q_len, spec) > kv_len):
        q_len = min(q_len, kv_len)
    fewest = 0 if f["empty_rows"] else _keys_for_every_query(f, q_len, spec)
    f.update(q_len=q_len, kv_len=kv_len)
    if f["kv_lens"]:
        least = max(fewest, q_len if f["append"] else 0)
        f["kv_lens"] = tuple(min(max(n, least), kv_len) for n in _per_row(f["kv_lens"], f["batch"]))
        if f["kv_starts"]:
            starts = zip(_per_row(f["kv_starts"], f["batch"]), f["kv_lens"], strict=True)
            f["kv_starts"] = tuple(max(0, min(start, n - least)) for start, n in starts)


def _per_row(numbers: tuple[int, ...], batch: int) -> tuple[int, ...]:
    return (numbers * -(-batch // len(numbers)))[:batch]


def _fit_sequences(f: Fields, spec: Spec) -> None:
    sequences = []
    for q_len, kv_len in f["sequences"]:
        q_len = _allowed_length(q_len, spec.max_q_len, spec)
        if not f["empty_rows"] and q_len:
            kv_len = max(kv_len, _keys_for_every_query(f, q_len, spec))
        kv_len = _allowed_length(kv_len, spec.max_kv_len, spec)
        equal = spec.equal_lengths or "cu_seqlens_k" not in spec.keywords
        sequences.append((q_len, q_len if equal else kv_len))
    if not all(sum(side) for side in zip(*sequences, strict=True)):
        sequences.append((spec.length_multiple, spec.length_multiple))
    q_total, kv_total = map(sum, zip(*sequences, strict=True))
    f.update(sequences=tuple(sequences), batch=1, q_len=q_total, kv_len=kv_total)


def _fit_layouts(f: Fields, spec: Spec) -> None:
    allowed = ("contiguous", "guarded") if spec.contiguous else spec.layouts
    cached = any(f[name] for name in CACHE_FIELDS) or f["nan_slots"]
    for name in LAYOUT_FIELDS:
        layout = f[name]
        in_cache = cached and name in ("k_layout", "v_layout")
        # Autograd may allocate a whole storage, and slots that are written to cannot share memory.
        unfit = (layout == "huge_stride" and (f["grads"] or cached)) or (in_cache and layout in ALIASED)
        if unfit or layout not in allowed:
            _drop(f, name)
    if f["append"] or f["storage"] or any(f[name] in ALIASED for name in LAYOUT_FIELDS[:3]):
        _drop(f, "refilled")  # it negates q, k and v in place
    if not (f["kv_lens"] or f["alibi"] or f["sinks"]) or "guarded" not in allowed:
        _drop(f, "sliced_vectors")
    if not (f["mask"] or f["key_mask"]):
        _drop(f, "mask_layout")
