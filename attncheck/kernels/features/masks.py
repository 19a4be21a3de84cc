"""Tensors that hide keys: a bool mask, a bias, and padding."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from numpy.random import Generator

from attncheck.harness.data.call import Tensor
from attncheck.harness.data.dtypes import FORMATS, Array, rounded
from attncheck.harness.data.layouts import conform
from attncheck.kernels.call import Call
from attncheck.kernels.case import STORAGE_FIELDS, Case, MaskPattern, MaskShape
from attncheck.kernels.contract import Spec
from attncheck.kernels.features.definition import KernelFeature, Pattern, Rival, Tensors, evenly, inverted
from attncheck.kernels.numbers import patterns, values
from attncheck.kernels.oracle.problem import Problem

PATTERNS = evenly(
    get_args(MaskPattern), random=3, prefix=3, suffix=1.5, blocks=2, documents=1.5, pinholes=2, none=0.3, all=0.5
)


def _shape_of(tensor: str) -> KernelFeature:
    return KernelFeature(
        f"{tensor}_shape",
        values=evenly(get_args(MaskShape)[1:]),
        often=2,
        allowed=lambda spec: spec.mask_shapes,
        needs=(tensor,),
        words=f"when the {tensor} is broadcast",
        names_values=True,
    )


def _mask_pattern(case: Case, rng: Generator) -> Array:
    assert case.mask
    return conform(patterns.pattern(case.mask, patterns.shape_of(case, case.mask_shape), rng), case.mask_layout)


def _mask_rivals(call: Call, spec: Spec, problem: Problem) -> Iterator[Rival]:
    yield inverted(call, "mask")
    added = call["mask"] + call.get("bias", 0.0)
    yield Rival("mask_added", "the bool mask is added to the scores as 0 and 1", call.changed(mask=None, bias=added))


MASK = KernelFeature(
    "mask",
    keywords=("mask",),
    values=PATTERNS,
    hides_keys=True,
    never_with=STORAGE_FIELDS,
    pattern=Pattern(_mask_pattern, lambda kept, case, rng: {"mask": Tensor(kept, "bool", case.mask_layout)}),
    axes="bhqk",
    read=lambda call: {"mask": (call.case.mask or "triangle") if "mask" in call else None},
    presented=lambda mask, spec: ~mask if spec.mask_true == "blocked" else mask,
    simplest=("all", "last_only", "ends", "none", "triangle", "random"),
    rivals=_mask_rivals,
)
MASK_SHAPE = _shape_of("mask")


def _bias_pattern(case: Case, rng: Generator) -> Array:
    holes = case.bias_holes or ("random" if case.bias == "sentinel" else "all")
    return conform(patterns.pattern(holes, patterns.shape_of(case, case.bias_shape), rng), case.bias_layout)


def _bias(kept: Array, case: Case, rng: Generator) -> Tensors:
    if case.bias == "fine":
        finite = values.normal(rng, *kept.shape)
    else:
        size = {"normal": 1, "shifted": 1, "large": 8}.get(case.bias or "", 0)
        finite = values.eighths(rng, *kept.shape) * size + 0.0
    if case.bias == "shifted":
        finite += rng.choice([-128, -16, 16, 128], size=(*kept.shape[:-1], 1))
    lowest = -min(FORMATS[case.dtype].largest, FORMATS["float32"].largest)
    bias = np.where(kept, conform(finite, case.bias_layout), lowest if case.bias == "sentinel" else -np.inf)
    dtype = "float32" if case.bias_float32 else case.dtype
    return {"bias": Tensor(rounded(bias, dtype), dtype, case.bias_layout)}


def _read_bias(call: Call) -> dict[str, Any]:
    case = call.case
    if "bias" not in call:
        return {"bias": None}
    if case.bias:
        return {}
    return {"bias": "zero", "bias_holes": case.mask or "triangle", "bias_shape": case.mask_shape}


def _bias_rivals(call: Call, spec: Spec, p: Problem) -> Iterator[Rival]:
    assert p.bias is not None
    sentence = "the bias is added before the scale is applied"
    yield Rival("bias_scaled", sentence, problem=replace(p, bias=p.bias * p.scale))


BIAS = KernelFeature(
    "bias",
    keywords=("bias",),
    values={"normal": 2, "fine": 2.5, "zero": 1, "large": 1, "shifted": 0.5, "sentinel": 1},
    hides_keys=True,
    never_with=STORAGE_FIELDS,
    pattern=Pattern(_bias_pattern, _bias),
    axes="bhqk",
    read=_read_bias,
    simplest=("zero", "normal", "fine"),
    rivals=_bias_rivals,
)
BIAS_HOLES = KernelFeature(
    "bias_holes",
    in_values=True,
    values=PATTERNS,
    often=2,
    needs=("bias",),
    simplest=("last_only", "ends", "none", "triangle", "random"),
    words="with -inf in the bias",
)
BIAS_SHAPE = _shape_of("bias")
BIAS_FLOAT32 = KernelFeature(
    "bias_float32",
    fit=lambda draft, spec: spec.float32_bias and draft.dtype != "float32",
    needs=("bias",),
    words="with a float32 bias",
)


def _key_mask(kept: Array, case: Case, rng: Generator) -> Tensors:
    real = kept[:, 0, 0]
    # Padding lies at the sides only, so the keys between two real ones are real too.
    real = np.logical_or.accumulate(real, -1) & np.logical_or.accumulate(real[:, ::-1], -1)[:, ::-1]
    return {"key_mask": Tensor(real, "bool", case.mask_layout)}


KEY_MASK = KernelFeature(
    "key_mask",
    keywords=("key_mask",),
    values=evenly(["right", "left", "both", "empty_row", "slight"]),
    hides_keys=True,
    never_with=STORAGE_FIELDS,
    pattern=Pattern(lambda case, rng: patterns.key_mask(case, rng)[:, None, None, :], _key_mask),
    axes="bk",
    simplest=("right", "left"),
    rivals=lambda call, spec, problem: [inverted(call, "key_mask")],
)

EMPTY_ROWS = KernelFeature(
    "empty_rows",
    in_values=True,
    often=1.5,
    fit=lambda draft, spec: spec.empty_rows != "undefined",
    words="when a row has no visible key",
)
