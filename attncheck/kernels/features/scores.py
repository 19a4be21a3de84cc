"""What changes the scores or the softmax, and the LSE."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import numpy as np
from numpy.random import Generator
from pydantic import Field

from attncheck.harness.data.dtypes import Array
from attncheck.kernels.call import Call
from attncheck.kernels.contract import Spec
from attncheck.kernels.features.definition import KernelFeature, Rival, Tensors, evenly, vector
from attncheck.kernels.numbers import values
from attncheck.kernels.oracle.problem import Problem, unfold


def _scale_rivals(call: Call, spec: Spec, p: Problem) -> Iterator[Rival]:
    wrong = {
        "inverted": 1 / (p.scale or 1),
        "multiplied by the default": p.scale * p.q.shape[-1] ** -0.5,
        "its square root": math.sqrt(abs(p.scale)),
    }
    for how, scale in wrong.items():
        yield Rival("wrong_scale", f"the scale is wrong ({how})", problem=replace(p, scale=scale))


SCALE = KernelFeature(
    "scale",
    keywords=("scale",),
    options={"scale": float},
    values=evenly([1.0, 0.5, 0.125, 0.3, 0.02, 2.0, 0.0, -1.0, -0.25]),
    of_the_model=True,
    fit=lambda draft, spec: (abs(draft.scale) or 1.0) if spec.positive_scale else draft.scale,
    simplest=(1.0, 0.5, 0.0, -1.0),
    names_values=True,
    others=lambda scale: [scale * 2 or 1.0],
    rivals=_scale_rivals,
)


def _softcap_rivals(call: Call, spec: Spec, p: Problem) -> Iterator[Rival]:
    def scored(scores: Array, visible: Array = p.visible) -> Problem:
        return replace(p, q=p.q * 0, softcap=None, bias=scores, alibi=None, visible=visible)

    cap, products = call.options["softcap"], p.q @ p.k.swapaxes(-1, -2)
    added = sum(term for term in (p.bias, p.alibi) if term is not None)
    late = cap * np.tanh((products * p.scale + added) / cap)
    yield Rival("softcap_after_bias", "the soft cap is applied after the bias", problem=scored(late))
    leaking, unbiased = np.where(p.visible, late, -cap), unfold(call.changed(bias=None), spec).visible
    sentence = "the soft cap is applied after the bias, and undoes its -inf"
    yield Rival("softcap_after_bias", sentence, problem=scored(leaking, unbiased))
    if not unbiased.all():
        sentence = "the soft cap is applied after the mask, and undoes it"
        yield Rival("softcap_after_mask", sentence, problem=scored(leaking, p.visible | True))
    early = cap * np.tanh(products / cap) * p.scale + added
    yield Rival("softcap_before_scale", "the soft cap is applied before the scale", problem=scored(early))


SOFTCAP = KernelFeature(
    "softcap",
    keywords=("softcap",),
    options={"softcap": Annotated[float, Field(gt=0)]},
    values=evenly([1.0, 0.3, 2.5, 10.0, 50.0]),
    of_the_model=True,
    simplest=(1.0,),
    others=lambda cap: [cap * 2],
    rivals=_softcap_rivals,
)


def _slopes(call: Call, spec: Spec, rng: Generator) -> Tensors:
    case = call.case
    slopes = 2.0 ** -((rng.permutation(case.q_heads) + rng.integers(8)) % 16 / 2)
    if case.alibi_shape == "bh":
        slopes = slopes * 2.0 ** -(rng.integers(6, size=(len(case.sequences or ()) or case.batch, 1)) / 2)
    return {"alibi_slopes": vector(case, values.with_zeros(rng, slopes), "float32")}


def _alibi_rivals(call: Call, spec: Spec, p: Problem) -> Iterator[Rival]:
    assert p.alibi is not None
    yield Rival("alibi_sign", "ALiBi has the wrong sign", problem=replace(p, alibi=-p.alibi))


ALIBI = KernelFeature(
    "alibi",
    keywords=("alibi_slopes",),
    positional="ALiBi",
    of_the_model=True,
    build=_slopes,
    axes="bh",
    rivals=_alibi_rivals,
)
ALIBI_SHAPE = KernelFeature(
    "alibi_shape",
    values={"bh": 1},
    share=0.5,
    allowed=lambda spec: spec.alibi_shapes,
    needs=("alibi",),
    words="with slopes for each batch row",
)


def _sinks(call: Call, spec: Spec, rng: Generator) -> Tensors:
    case = call.case
    centre = {"normal": 0, "high": 96 if case.far_sinks else 8, "low": -96}[case.sinks or "normal"]
    return {"sinks": vector(case, values.with_zeros(rng, values.normal(rng, case.q_heads)) + centre, "float32")}


SINKS = KernelFeature(
    "sinks",
    keywords=("sinks",),
    values={"normal": 3, "high": 1, "low": 1},
    of_the_model=True,
    build=_sinks,
    axes="h",
    simplest=("normal",),
)
FAR_SINKS = KernelFeature(
    "far_sinks",
    in_values=True,
    share=0.5,
    fit=lambda draft, spec: draft.sinks == "high",
    needs=("sinks",),
    in_triggers=False,
)


def _lse_rivals(call: Call, spec: Spec, problem: Problem) -> Iterator[Rival]:
    base = 2 if spec.lse_base == "e" else "e"
    yield Rival(f"lse_base_{base}", f"the LSE is in base {base}", spec={"lse_base": base})
    if "sinks" in call and spec.lse_sinks == "included":
        yield Rival("lse_without_sinks", "the LSE leaves the sinks out", spec={"lse_sinks": "excluded"})
    elif "sinks" in call:
        yield Rival(
            "lse_with_sinks", "the LSE has the sinks in, against its declaration", spec={"lse_sinks": "included"}
        )
    if "alibi_slopes" in call and spec.lse_alibi == "exact":
        yield Rival("lse_shifted_by_alibi", "the LSE is too large by slope * position", spec={"lse_alibi": "shifted"})


RETURN_LSE = KernelFeature(
    "return_lse",
    keywords=("return_lse",),
    options={"return_lse": bool},
    when_off={"return_lse": False},
    can_be_ignored=False,
    rivals=_lse_rivals,
)
