"""Rival explanations: what a kernel with a known kind of mistake would return for a call."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from attncheck.harness.call import Call
from attncheck.harness.contract import Spec
from attncheck.harness.dtypes import Array
from attncheck.harness.generation.values import TILES
from attncheck.harness.oracle.problem import Problem, unfold
from attncheck.harness.worker.conventions import present, swapped

# What is said of a cause when several of its rivals fit alike. Without an entry, nothing is.
IN_GENERAL = {
    "wrong_scale": "the scale is wrong",
    "window_off_by_one": "the window is off by one",
    "key_dropped": "some keys get no weight",
    "strides_ignored": "an input is read as if it were contiguous",
    "softcap_after_bias": "the soft cap is applied after the bias",
    "group_not_summed": "a gradient is not summed over a group's query heads",
}


class Rival(NamedTuple):
    cause: str
    sentence: str
    call: Call | None = None  # the call that the kernel seems to answer instead
    spec: dict[str, Any] | None = None  # or the convention that it seems to follow
    problem: Problem | None = None  # or the problem that it seems to solve
    empty_rows: Array | float | None = None  # or what it gives on rows with no visible key
    last_resort: bool = False  # also describes the effect of many other mistakes
    option: str | None = None  # the keyword that it ignores


def rivals(call: Call, spec: Spec) -> Iterator[Rival]:
    problem = unfold(call, spec)
    yield from _ignored(call)
    yield from _positions(call, spec)
    yield from _masks(call)
    yield from _heads(call)
    yield from _scores(call, spec, problem)
    yield from _strides(call, spec)
    yield from _keys(problem)
    if call.options.get("return_lse"):
        base = 2 if spec.lse_base == "e" else "e"
        yield Rival(f"lse_base_{base}", f"the LSE is in base {base}", spec={"lse_base": base})
    yield Rival("empty_rows_nan", "a row with no visible key gives NaN instead of 0", empty_rows=np.nan)
    mean = (problem.v if call.case.uses_cache else call["v"].repeat(call.case.group, 1)).mean(2, keepdims=True)
    yield Rival("empty_rows_mean", "a row with no visible key gives the mean of V instead of 0", empty_rows=mean)


def _ignored(call: Call) -> Iterator[Rival]:
    names = ["causal", "scale", "window", "softcap", "mask", "bias", "key_mask", "alibi_slopes", "sinks"]
    names += ["kv_starts", "rotary_interleaved", *(["kv_lens"] * (not call.case.uses_cache))]
    as_if_ignored: dict[str, dict[str, Any]] = {name: {name: None} for name in names if name in call}
    if "cache_rows" in call:
        as_if_ignored["cache_rows"] = {"cache_rows": np.arange(len(call["q"]))}
    if "block_table" in call:
        in_order = np.arange(call["block_table"].size).reshape(call["block_table"].shape) % len(call["k"])
        as_if_ignored["block_table"] = {"block_table": in_order}
    if "cu_seqlens" in call:
        as_if_ignored["cu_seqlens"] = {"cu_seqlens": None, "cu_seqlens_k": None}
    for name in ("k_scale", "v_scale"):
        if name in call:
            as_if_ignored[name] = {name: call[name] * 0 + 1}
    for name, arguments in as_if_ignored.items():
        yield Rival("option_ignored", f"`{name}` is ignored", call.changed(**arguments), option=name)


def _positions(call: Call, spec: Spec) -> Iterator[Rival]:
    causal, window = call.options.get("causal"), call.options.get("window")
    left, right = window or (None, None)
    if causal or window or "alibi_slopes" in call:
        what = "causal masking" if causal else "the window" if window else "ALiBi"
        if spec.causal == "lower_right":
            sentence = f"{what} is aligned top-left (query i at key i) instead of lower-right"
            yield Rival("top_left_causal", sentence, spec={"causal": "top_left"})
        else:
            sentence = f"{what} is aligned lower-right, though top-left is declared"
            yield Rival("lower_right_causal", sentence, spec={"causal": "lower_right"})
    for step, word in ((1, "wide"), (-1, "narrow")):
        if causal and (right is None or step < 0):
            sees = "the next key too" if step > 0 else "only the keys before its own"
            sentence = f"causal masking is off by one: a query sees {sees}"
            yield Rival("causal_off_by_one", sentence, call.changed(causal=None, window=(left, step)))
        sides = {"left": (1, 0), "right": (0, 1), "left and right": (1, 1)}
        for side, moves in sides.items():
            if window and all(edge is not None for edge, move in zip(window, moves, strict=True) if move):
                moved = tuple(x if x is None else x + step * move for x, move in zip(window, moves, strict=True))
                sentence = f"the window is off by one: a key too {word} on the {side}"
                yield Rival("window_off_by_one", sentence, call.changed(window=moved))
    if window:
        yield Rival("window_sides_swapped", "the window's sides are swapped", call.changed(window=(right, left)))


def _masks(call: Call) -> Iterator[Rival]:
    for name in ("mask", "key_mask"):
        if name in call:
            sentence = f"`{name}` is inverted: True is taken to hide a key"
            yield Rival("inverted_mask", sentence, call.changed(**{name: ~call[name]}))
    if "mask" in call:
        added = call["mask"] + call.get("bias", 0.0)
        sentence = "the bool mask is added to the scores as 0 and 1"
        yield Rival("mask_added", sentence, call.changed(mask=None, bias=added))
    batch_axes = {"mask": -4, "bias": -4, "key_mask": -2, "kv_starts": -1}
    batch_axes |= {} if "k_new" in call else {"kv_lens": -1}
    head_axes = {"mask": -3, "bias": -3, "alibi_slopes": -1, "sinks": -1, "k_scale": -1, "v_scale": -1}
    for cause, role, axes in (("first_batch_row", "batch row", batch_axes), ("first_head", "head", head_axes)):
        for name, axis in axes.items():
            if name in call and call[name].ndim >= -axis:
                first = call[name].take([0] * call[name].shape[axis], axis)
                yield Rival(cause, f"every {role} uses the first one's `{name}`", call.changed(**{name: first}))


def _heads(call: Call) -> Iterator[Rival]:
    heads, kv_heads = np.arange(call["q"].shape[1]), call["k"].shape[1]
    stored = [name for name in ("k", "v", "k_scale", "v_scale") if name in call]
    mappings = {
        "kv_heads_tiled": ("KV heads are tiled (h % Hkv) instead of grouped (h // group)", heads % kv_heads),
        "first_kv_head": ("every query head reads the first KV head", heads * 0),
    }
    for cause, (sentence, index) in mappings.items():
        if kv_heads > 1 and "k_new" not in call:
            taken = {name: call[name].take(index, 1 if name in "kv" else 0) for name in stored}
            yield Rival(cause, sentence, call.changed(**taken))


def _scores(call: Call, spec: Spec, p: Problem) -> Iterator[Rival]:
    dim, scale = p.q.shape[-1], p.scale
    scales = {"1: none is applied": 1.0, "applied twice": scale**2, "times log2(e)": scale / math.log(2)}
    scales |= {"times ln(2)": scale * math.log(2), "its absolute value": abs(scale)}
    if "scale" in call:
        scales |= {"inverted": 1 / (scale or 1), "multiplied by the default": scale * dim**-0.5}
        scales["its square root"] = abs(scale) ** 0.5
    else:
        scales |= {"taken from v's head dim": p.v.shape[-1] ** -0.5, "sqrt(head dim)": dim**0.5}
        scales["taken from heads * head dim"] = (dim * p.q.shape[1]) ** -0.5
        scales["taken from the head dim padded to a power of 2"] = (1 << (dim - 1).bit_length()) ** -0.5
        scales |= {f"taken from the head dim padded to {n}s": (-(-dim // n) * n) ** -0.5 for n in TILES[:4]}
    for how, wrong in scales.items():
        yield Rival("wrong_scale", f"the scale is wrong ({how})", problem=replace(p, scale=wrong))
    if p.bias is not None:
        sentence = "the bias is added before the scale is applied"
        yield Rival("bias_scaled", sentence, problem=replace(p, bias=p.bias * scale))
    if p.alibi is not None:
        yield Rival("alibi_sign", "ALiBi has the wrong sign", problem=replace(p, alibi=-p.alibi))
    if p.softcap:
        products = p.q @ p.k.swapaxes(-1, -2)

        def scored(scores: Array, visible: Array = p.visible) -> Problem:
            return replace(p, q=p.q * 0, softcap=None, bias=scores, alibi=None, visible=visible)

        added = sum(term for term in (p.bias, p.alibi) if term is not None)
        late = p.softcap * np.tanh((products * scale + added) / p.softcap)
        yield Rival("softcap_after_bias", "the soft cap is applied after the bias", problem=scored(late))
        leaking, unbiased = np.where(p.visible, late, -p.softcap), unfold(call.changed(bias=None), spec).visible
        sentence = "the soft cap is applied after the bias, and undoes its -inf"
        yield Rival("softcap_after_bias", sentence, problem=scored(leaking, unbiased))
        if not unbiased.all():
            sentence = "the soft cap is applied after the mask, and undoes it"
            yield Rival("softcap_after_mask", sentence, problem=scored(leaking, p.visible | True))
        early = p.softcap * np.tanh(products / p.softcap) * scale + added
        yield Rival("softcap_before_scale", "the soft cap is applied before the scale", problem=scored(early))


def _strides(call: Call, spec: Spec) -> Iterator[Rival]:
    misread = {}
    for name, (values, _, strides, offset, size, _) in present(call, spec).arguments.items():
        if (
            name in ("q", "k", "v", "mask", "bias", "dout")
            and call.tensors[name].layout != "contiguous"
            and size < 2**22
        ):
            memory = np.full(max(size, offset + values.size), 1 if values.dtype == bool else np.nan, values.dtype)
            steps = [stride * values.itemsize for stride in strides]
            np.lib.stride_tricks.as_strided(memory[offset:], values.shape, steps)[...] = values
            misread[name] = swapped(name, memory[offset : offset + values.size].reshape(values.shape), spec)
    for name, array in misread.items():
        sentence = f"the strides of `{name}` are ignored: it is read as if contiguous"
        yield Rival("strides_ignored", sentence, call.changed(**{name: array}))


def _keys(p: Problem) -> Iterator[Rival]:
    n = p.k.shape[2]
    keys = np.arange(n)
    dropped = {"the last key gets": keys == n - 1, "the first key gets": keys == 0}
    last_visible = np.where(p.visible, keys, -1).max(-1, keepdims=True)
    dropped["each row's last visible key gets"] = keys == last_visible
    for tile in (tile for tile in (*TILES, 2048, 4096, 2**15, 2**16) if tile <= n):
        dropped[f"the keys past the last whole tile of {tile} get"] = keys >= n // tile * tile
        dropped[f"the keys from index {tile} on get"] = keys >= tile
        dropped[f"key {tile} gets"] = keys == tile
        dropped[f"the last key of each tile of {tile} gets"] = keys % tile == tile - 1
    for which, hidden in dropped.items():
        problem = replace(p, visible=p.visible & ~hidden)
        yield Rival("key_dropped", f"{which} no weight", problem=problem, last_resort=True)
