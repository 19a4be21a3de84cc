"""KV caches. Each `store` moves a dense call's keys and values a step towards how an engine holds them.

`oracle/problem.py` reads them back.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from attncheck.harness.choices import Draw, weighted
from attncheck.harness.data.call import Tensor
from attncheck.harness.data.dtypes import FORMATS, Array, rounded
from attncheck.kernels.call import Call
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features.definition import Draft, KernelFeature, Rival, Tensors, evenly, ignored
from attncheck.kernels.numbers.serving_steps import draw_steps
from attncheck.kernels.numbers.values import FAINT
from attncheck.kernels.oracle.problem import Problem

IN_SLOTS = ("k", "v", "k_scale", "v_scale")


def filler(case: Case, dtype: str) -> float:
    """What an unused slot holds."""
    return np.nan if case.nan_slots and dtype in FORMATS else 100


def used_slots(dense: Call) -> Array:
    """[B,1,slots,1]: those that hold a key before the call."""
    case, slots = dense.case, np.arange(dense.case.kv_len)
    starts = dense.get("kv_starts", np.array([0]))
    ends = dense["kv_lens"] - (case.q_len if case.append else 0)
    return ((slots >= starts[:, None]) & (slots < ends[:, None]))[:, None, :, None]


def _with(call: Call, tensors: Tensors) -> Call:
    return replace(call, tensors=call.tensors | tensors)


def _in_slots(call: Call) -> Tensors:
    """The tensors that have an entry for each slot of the cache."""
    return {name: each for name, each in call.tensors.items() if name in IN_SLOTS and each.values.ndim == 4}


def _appended(call: Call, dense: Call, rng: Generator) -> Call:
    case = call.case
    lengths = dense["kv_lens"] - case.q_len
    tensors = {"kv_lens": dense.tensors["kv_lens"]._replace(values=lengths)}
    slots = (lengths[:, None] + np.arange(case.q_len))[:, None, :, None]
    for name in "kv":
        tensors[f"{name}_new"] = Tensor(np.take_along_axis(dense[name], slots, 2), case.dtype, case.q_layout)
    return _with(call, tensors)


APPEND = KernelFeature(
    "append",
    keywords=("k_new", "v_new"),
    over_last_keys=True,
    share=0.35,
    brings=("kv_lens",),
    never_with=("sequences", "q_lens", "storage"),
    store=_appended,
    can_be_ignored=False,
)


def _with_rotary_tables(call: Call, dense: Call, rng: Generator) -> Call:
    case = call.case
    half = max(1, case.head_dim // (4 if case.rotary_partial else 2))
    angles = np.arange(case.kv_len + (case.page_size or 0))[:, None] * 100.0 ** (-np.arange(half) / half)
    tables = {
        "rotary_cos": Tensor(rounded(np.cos(angles), case.dtype), case.dtype),
        "rotary_sin": Tensor(rounded(np.sin(angles), case.dtype), case.dtype),
    }
    if case.rotary == "interleaved":
        call = replace(call, options=call.options | {"rotary_interleaved": True})
    return _with(call, tables)


def _rotary_rivals(call: Call, spec: Spec, problem: Problem) -> Iterator[Rival]:
    if "rotary_interleaved" in call:
        yield ignored(call, "rotary_interleaved", rotary_interleaved=None)


ROTARY = KernelFeature(
    "rotary",
    keywords=("rotary_cos", "rotary_sin"),
    extra_keywords={"rotary_interleaved": {"rotary": ["interleaved"]}},
    options={"rotary_interleaved": bool},
    values=evenly(["halves", "interleaved"]),
    share=0.35,
    brings=("append", "kv_lens"),
    never_with=("sequences", "q_lens", "storage"),
    allowed=lambda spec: None if "rotary_interleaved" in spec.keywords else ["halves"],
    store=_with_rotary_tables,
    when_off={"rotary_interleaved": False},
    simplest=("halves",),
    words="with rotary",
    names_values=True,
    can_be_ignored=False,
    rivals=_rotary_rivals,
)
ROTARY_PARTIAL = KernelFeature("rotary_partial", often=2, needs=("rotary",))


# Engines keep each token's scale in a view of its cache.
SCALE_LAYOUTS = ("guarded", "transposed", "heads_first", "longer_buffer", "wider_buffer", "more_heads", "odd_rows")
LARGEST_CODES = {"int8": 127, "float8_e4m3fn": 448}


def _codes_and_steps(x: Array, case: Case, part: str, rng: Generator) -> tuple[Array, Array]:
    unit = FAINT if part == "subnormal" else 1.0
    largest = np.abs(x / unit).max(3 if case.scale_shape == "token" else (0, 2, 3), keepdims=True)
    steps = largest / 100 * rng.uniform(1, 3, largest.shape) + 2.0**-12
    if part == "whole":  # as calibration leaves them
        steps = np.maximum(largest / LARGEST_CODES[str(case.storage)], 2.0**-12)
    return np.rint(x / unit / steps) * unit, steps


def _quantised(call: Call, dense: Call, rng: Generator) -> Call:
    case, used, tensors = call.case, used_slots(dense), {}
    assert case.storage
    for name in "kv":
        codes, steps = _codes_and_steps(dense[name], case, case.v_codes if name == "v" else "middle", rng)
        scales = np.where(used, steps, filler(case, "float32")) if case.scale_shape == "token" else steps.ravel()
        layout = dense.tensors[name].layout
        follows_the_cache = case.scale_shape == "token" and layout in SCALE_LAYOUTS
        scale_layout = layout if follows_the_cache else "contiguous"
        tensors[f"{name}_scale"] = Tensor(rounded(scales, "float32"), "float32", scale_layout)
        stored = np.where(used, codes, filler(case, case.storage))
        tensors[name] = Tensor(rounded(stored, case.storage), case.storage, layout)
    return _with(call, tensors)


def _scale_rivals(call: Call, spec: Spec, problem: Problem) -> Iterator[Rival]:
    for name in ("k_scale", "v_scale"):
        scales = call[name]
        yield ignored(call, name, **{name: np.ones_like(scales)})
        first = np.broadcast_to(scales[:1] if scales.ndim == 1 else scales[:, :1], scales.shape)
        yield Rival("first_head", f"every head uses the first one's `{name}`", call.changed(**{name: first}))


STORAGE = KernelFeature(
    "storage",
    keywords=("k_scale", "v_scale"),
    values=evenly(Spec.storages),
    share=0.35,
    brings=("kv_lens",),
    never_with=("sequences",),
    allowed=lambda spec: spec.storages,
    store=_quantised,
    words="with a quantised cache",
    can_be_ignored=False,
    rivals=_scale_rivals,
)
SCALE_SHAPE = KernelFeature(
    "scale_shape",
    values={"token": 1},
    share=0.5,
    allowed=lambda spec: spec.scale_shapes,
    needs=("storage",),
    words="with a scale for each token",
)


def _fit_v_codes(draft: Draft, spec: Spec) -> str:
    can_be_subnormal = draft.storage in FORMATS and draft.values not in ("huge", "tiny")
    return "middle" if draft.v_codes == "subnormal" and not can_be_subnormal else str(draft.v_codes)


V_CODES = KernelFeature(
    "v_codes",
    in_values=True,
    values=evenly(["whole", "subnormal"]),
    share=0.5,
    fit=_fit_v_codes,
    needs=("storage",),
    words="by the range of V's codes",
    names_values=True,
)


def _freed(call: Call, dense: Call, rng: Generator) -> Call:
    case = call.case
    assert case.window and case.window[0] is not None
    first_seen = np.array([keys - queries - case.window[0] for queries, keys in case.lengths])
    if case.shared_prefix:  # a page is freed only once no sequence needs it
        first_seen[:] = first_seen.min()
    freed = (np.arange(case.kv_len) < first_seen[:, None])[:, None, :, None]
    floats = {name: each for name, each in _in_slots(call).items() if each.dtype in FORMATS}
    return _with(
        call, {name: each._replace(values=np.where(freed, np.nan, each.values)) for name, each in floats.items()}
    )


def can_free_slots(draft: Draft, spec: Spec) -> bool:
    """Aligned top-left, the first query sits on the first key, and no slot lies behind it."""
    return bool(draft.window) and draft.window[0] is not None and spec.causal == "lower_right"


FREED_SLOTS = KernelFeature(
    "freed_slots",
    share=0.12,
    brings=("kv_lens", "window"),
    never_with=("sequences", "mask", "bias", "key_mask", "dropout_p", "grads"),
    declared_by="freed_behind_window",
    fit=can_free_slots,
    store=_freed,
    words="with NaN in the slots behind the window",
)


def _scattered(tensor: Tensor, items: Array, places: Array, count: int, case: Case) -> Tensor:
    pool = np.full((count, *items.shape[1:]), filler(case, tensor.dtype), items.dtype)
    pool[places] = items
    return tensor._replace(values=rounded(pool, tensor.dtype))


def _in_other_rows(call: Call, dense: Call, rng: Generator) -> Call:
    case = call.case
    count = case.batch + int(rng.integers(3))
    rows = rng.permutation(count)[: case.batch].astype(np.int32)
    tensors = {name: _scattered(each, each.values, rows, count, case) for name, each in _in_slots(call).items()}
    return _with(call, tensors | {"cache_rows": Tensor(rows, "int32")})


CACHE_ROWS = KernelFeature(
    "cache_rows",
    keywords=("cache_rows",),
    share=0.35,
    brings=("kv_lens",),
    never_with=("sequences", "page_size"),
    store=_in_other_rows,
    can_be_ignored=False,
    rivals=lambda call, spec, problem: [ignored(call, "cache_rows", cache_rows=np.arange(len(call["q"])))],
)


def _draw_pages(draw: Draw, case: Case, spec: Spec) -> dict[str, Any]:
    size = draw(weighted("page_size", {size: 3 if size < case.kv_len else 1 for size in spec.page_sizes}))
    past = draw(weighted("past a page's edge", {None: 4, 0: 3, 1: 2, -1: 1}))
    if past is None:
        return {"page_size": size}
    return {"page_size": size, "kv_lens": tuple(max(1, n // size) * size + past for n in case.kv_lens or ())}


def _paged(call: Call, dense: Call, rng: Generator) -> Call:
    case, size = call.case, call.case.page_size or 1
    per_row = -(-case.kv_len // size)
    count = case.batch * per_row + 1
    *order, spare = rng.permutation(count)
    table = np.array(order, np.int32).reshape(case.batch, per_row)
    tensors = {}
    for name, tensor in _in_slots(call).items():
        padding = [(0, 0), (0, 0), (0, per_row * size - case.kv_len), (0, 0)]
        padded = np.pad(tensor.values, padding, constant_values=filler(case, tensor.dtype))
        pages = padded.reshape(case.batch, case.kv_heads, per_row, size, -1).swapaxes(1, 2)
        tensors[name] = _scattered(tensor, pages.reshape(-1, *pages.shape[2:]), table.ravel(), count, case)
    if case.shared_prefix:
        shared = call["kv_lens"].min() // size
        table[: -1 if case.last_row_apart else None, :shared] = table[0, :shared]
    table[np.arange(per_row) * size >= dense["kv_lens"][:, None]] = spare
    return _with(call, tensors | {"block_table": Tensor(table, "int32")})


def _page_rivals(call: Call, spec: Spec, problem: Problem) -> Iterator[Rival]:
    table = call["block_table"]
    yield ignored(call, "block_table", block_table=np.arange(table.size).reshape(table.shape) % len(call["k"]))


def _smaller_pages(case: Case, spec: Spec) -> list[Case]:
    return [case.edit(page_size=size) for size in sorted(spec.page_sizes) if size < (case.page_size or 0)]


PAGE_SIZE = KernelFeature(
    "page_size",
    keywords=("block_table",),
    values=evenly(Spec.page_sizes),
    draw=_draw_pages,
    share=0.35,
    brings=("kv_lens",),
    never_with=("sequences",),
    allowed=lambda spec: spec.page_sizes,
    takes_any_declared=True,
    store=_paged,
    axes="b.",
    simpler=_smaller_pages,
    can_be_ignored=False,
    rivals=_page_rivals,
)
SHARED_PREFIX = KernelFeature("shared_prefix", in_values=True, often=2, needs=("page_size",))
LAST_ROW_APART = KernelFeature(
    "last_row_apart", in_values=True, share=0.5, needs=("shared_prefix",), words="when only some rows share pages"
)


def _may_hold_nan(draft: Draft, spec: Spec) -> bool:
    if spec.finite_pages and draft.page_size:
        return False
    return spec.nan_safe_cache or Case.has_cache(draft)


NAN_SLOTS = KernelFeature(
    "nan_slots", in_values=True, often=4, fit=_may_hold_nan, needs=("kv_lens",), words="with NaN in unused slots"
)

STEPS = KernelFeature(
    "steps",
    on_request=True,
    draw=lambda draw, case, spec: {"steps": draw_steps(draw)},
    never_with=("sequences",),
    is_list=True,
    least=1,
    words="after earlier serving steps",
)
