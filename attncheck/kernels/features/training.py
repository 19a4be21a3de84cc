"""Dropout, gradients, and the calls that a training loop makes round this one."""

from typing import Annotated, Any, get_args

from pydantic import Field

from attncheck.harness.data.layouts import ALIASED
from attncheck.kernels.case import CACHE_FIELDS, STORAGE_FIELDS, Upstream
from attncheck.kernels.contract import Spec
from attncheck.kernels.features.definition import Draft, KernelFeature, evenly

DROPOUT = KernelFeature(
    "dropout_p",
    keywords=("dropout_p",),
    options={"dropout_p": Annotated[float, Field(ge=0, lt=1)]},
    values={0.5: 1.5, 0.25: 1, 0.1: 1, 0.75: 1, 0.02: 1},
    on_request=True,
    never_with=STORAGE_FIELDS,
    fit=lambda draft, spec: 0.0 if spec.approximate else draft.dropout_p,
    when_off={"dropout_p": 0.0},
    simplest=(0.5,),
    can_be_ignored=False,
)
# For the statistical tests: the axis with room for a mask to repeat along it, and whether the last tile is ragged.
FOR_STATISTICS: dict[str, Any] = {"on_request": True, "is_recipe": True, "needs": ("dropout_p",)}
DROPOUT_ROOM = KernelFeature("dropout_room", values={"keys": 0.5, "queries": 0.5, "batch": 0.5}, **FOR_STATISTICS)
DROPOUT_RAGGED = KernelFeature("dropout_ragged", values={True: 0.5}, simplest=(False,), **FOR_STATISTICS)


def _fit_grads(draft: Draft, spec: Spec) -> tuple[str, ...]:
    if spec.approximate:
        return ()
    return tuple(name for name in draft.grads if name != "bias" or (draft.bias and spec.bias_gradient))


GRADS = KernelFeature(
    "grads",
    values={
        ("q", "k", "v", "bias"): 8,
        ("q", "k", "v"): 2,
        **evenly([("q",), ("k",), ("v",), ("bias",), ("q", "k"), ("k", "v"), ("q", "v"), ("v", "bias")]),
    },
    often=1.4,
    never_with=CACHE_FIELDS,
    fit=_fit_grads,
    simplest=(("q",), ("k",), ("v",), ("bias",), ("q", "k", "v")),
    words="when inputs need gradients",
)
FORWARD_BETWEEN = KernelFeature(
    "forward_between", in_values=True, needs=("grads",), words="when another forward call comes before backward"
)
MODE = KernelFeature(
    "mode",
    values=evenly(["no_grad", "inference_mode"]),
    often=0.6,
    fit=lambda draft, spec: "default" if draft.grads else draft.mode,
    names_values=True,
)
UPSTREAM = KernelFeature(
    "upstream", values=evenly(get_args(Upstream)[1:]), is_recipe=True, needs=("grads",), simplest=("ones", "normal")
)


def _can_be_negated_in_place(draft: Draft) -> bool:
    shares_memory = any(layout in ALIASED for layout in (draft.q_layout, draft.k_layout, draft.v_layout))
    return not (shares_memory or draft.append or draft.storage)


REFILLED = KernelFeature(
    "refilled",
    in_values=True,
    often=0.15,
    fit_to_sizes=_can_be_negated_in_place,
    words="when the same tensors come again with new values",
)
