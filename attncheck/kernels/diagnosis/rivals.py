"""Rival explanations: what a kernel with a usual mistake would return for a call. Each feature adds its own."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from attncheck.kernels.call import Call
from attncheck.kernels.contract import Spec
from attncheck.kernels.conventions import present, swapped
from attncheck.kernels.features import FEATURES
from attncheck.kernels.features.definition import KernelFeature, Rival, ignored
from attncheck.kernels.numbers.values import TILES
from attncheck.kernels.oracle.problem import Problem, unfold

# What is said of a cause when several of its rivals fit alike. Without an entry, nothing is.
IN_GENERAL = {
    "wrong_scale": "the scale is wrong",
    "window_off_by_one": "the window is off by one",
    "prefix_off_by_one": "the prefix is off by one",
    "key_dropped": "some keys get no weight",
    "strides_ignored": "an input is read as if it were contiguous",
    "softcap_after_bias": "the soft cap is applied after the bias",
    "group_not_summed": "a gradient is not summed over a group's query heads",
}


def rivals(call: Call, spec: Spec) -> Iterator[Rival]:
    problem = unfold(call, spec)
    features = [feature for feature in FEATURES if feature.keywords and feature.keywords[0] in call]
    for feature in features:
        if feature.can_be_ignored:
            yield ignored(call, feature.keywords[0], **{feature.keywords[0]: None})
        yield from _only_the_first(call, feature)
        if feature.rivals:
            yield from feature.rivals(call, spec, problem)
    yield from _other_alignment(spec, features)
    yield from _heads(call)
    yield from _scales(call, problem)
    yield from _strides(call, spec)
    yield from _keys(problem)
    yield Rival("empty_rows_nan", "a row with no visible key gives NaN instead of 0", empty_rows=np.nan)
    mean = (problem.v if call.case.is_stored else call["v"].repeat(call.case.group, 1)).mean(2, keepdims=True)
    yield Rival("empty_rows_mean", "a row with no visible key gives the mean of V instead of 0", empty_rows=mean)


def _only_the_first(call: Call, feature: KernelFeature) -> Iterator[Rival]:
    name = feature.keywords[0]
    for letter, cause, role in (("b", "first_batch_row", "batch row"), ("h", "first_head", "head")):
        axis = feature.axes.find(letter) - len(feature.axes)
        if letter in feature.axes and call[name].ndim >= -axis:
            first = call[name].take([0] * call[name].shape[axis], axis)
            yield Rival(cause, f"every {role} uses the first one's `{name}`", call.changed(**{name: first}))


def _other_alignment(spec: Spec, features: list[KernelFeature]) -> Iterator[Rival]:
    what = next((feature.positional for feature in features if feature.positional), None)
    if what and spec.causal == "lower_right":
        sentence = f"{what} is aligned top-left (query i at key i) instead of lower-right"
        yield Rival("top_left_causal", sentence, spec={"causal": "top_left"})
    elif what:
        sentence = f"{what} is aligned lower-right, though top-left is declared"
        yield Rival("lower_right_causal", sentence, spec={"causal": "lower_right"})


def _heads(call: Call) -> Iterator[Rival]:
    heads, kv_heads = np.arange(call["q"].shape[1]), call["k"].shape[1]
    if kv_heads == 1 or "k_new" in call:
        return
    stored = {name: call[name] for name in ("k", "v", "k_scale", "v_scale") if name in call}
    mappings = {
        "kv_heads_tiled": ("KV heads are tiled (h % Hkv) instead of grouped (h // group)", heads % kv_heads),
        "first_kv_head": ("every query head reads the first KV head", heads * 0),
    }
    for cause, (sentence, index) in mappings.items():
        taken = {name: array.take(index, 1 if array.ndim == 4 else 0) for name, array in stored.items()}
        yield Rival(cause, sentence, call.changed(**taken))


def _scales(call: Call, p: Problem) -> Iterator[Rival]:
    dim, scale = p.q.shape[-1], p.scale
    scales = {"1: none is applied": 1.0, "applied twice": scale**2, "times log2(e)": scale / math.log(2)}
    scales |= {"times ln(2)": scale * math.log(2), "its absolute value": abs(scale)}
    if "scale" not in call:
        scales |= {"taken from v's head dim": p.v.shape[-1] ** -0.5, "sqrt(head dim)": dim**0.5}
        scales["taken from heads * head dim"] = (dim * p.q.shape[1]) ** -0.5
        scales["taken from the head dim padded to a power of 2"] = (1 << (dim - 1).bit_length()) ** -0.5
        scales |= {f"taken from the head dim padded to {n}s": (-(-dim // n) * n) ** -0.5 for n in TILES[:4]}
    for how, wrong in scales.items():
        yield Rival("wrong_scale", f"the scale is wrong ({how})", problem=replace(p, scale=wrong))


def _strides(call: Call, spec: Spec) -> Iterator[Rival]:
    for name, (values, _, strides, offset, size, _) in present(call, spec).arguments.items():
        has_layout = name in call.tensors and f"{name}_layout" in vars(call.case)
        if not has_layout or call.tensors[name].layout == "contiguous" or size >= 2**22:
            continue
        memory = np.full(max(size, offset + values.size), 1 if values.dtype == bool else np.nan, values.dtype)
        steps = [stride * values.itemsize for stride in strides]
        np.lib.stride_tricks.as_strided(memory[offset:], values.shape, steps)[...] = values
        misread = swapped(name, memory[offset : offset + values.size].reshape(values.shape), spec)
        sentence = f"the strides of `{name}` are ignored: it is read as if contiguous"
        yield Rival("strides_ignored", sentence, call.changed(**{name: misread}))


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
