"""Between the contract's conventions and a backend's declared ones."""

from typing import Any

import numpy as np

from attncheck.harness.data.call import Argument, Request, Tensor
from attncheck.harness.data.dtypes import Array
from attncheck.harness.data.layouts import ALIASED, conform, place
from attncheck.kernels.call import Call
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURES, WHEN_OFF
from attncheck.kernels.generation.limits import variant_for

FOLLOW_LAYOUT = ("q", "k", "v", "k_new", "v_new", "k_scale", "v_scale", "dout", "out", "dq", "dk", "dv")


def swapped(name: str, array: Array, spec: Spec) -> Array:
    """To or from the declared layout: the exchange is its own inverse."""
    return array.swapaxes(1, 2) if _has_heads_inside(name, array, spec) else array


def _has_heads_inside(name: str, array: Array, spec: Spec) -> bool:
    return spec.layout == "bshd" and name in FOLLOW_LAYOUT and array.ndim == 4


def present(call: Call, spec: Spec) -> Request:
    case, appends = call.case, "k_new" in call
    tensors, options = _in_declared_conventions(call, spec)
    if spec.causal_only and "causal" not in spec.keywords:
        options.pop("causal", None)
    if spec.variants:
        options["variant"] = variant_for(case, spec)
    _add_those_always_passed(call, spec, tensors, options)
    arguments = {name: _placed(name, tensor, spec) for name, tensor in tensors.items()}
    if not appends:  # a cache that is written to shares memory with nothing
        _share_packed(arguments, tensors)
    between = dict(options) if case.forward_between else None
    if between and between.get("scale"):
        between["scale"] /= 2
    return Request(
        arguments,
        options,
        inputs=("q", "k", "v"),
        outputs=("out", "lse") if options.get("return_lse") else ("out",),
        swapped=FOLLOW_LAYOUT if spec.layout == "bshd" else (),
        grads=case.grads if "dout" in call else (),
        written=("k", "v") if appends else (),
        mode=case.mode,
        seed=case.seed,
        is_random=bool(options.get("dropout_p")),
        refilled=case.refilled,
        between=between,
    )


def _in_declared_conventions(call: Call, spec: Spec) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, options = dict(call.tensors), dict(call.options)
    for feature in FEATURES:
        if feature.presented is None:
            continue
        name = feature.keywords[0]
        if name in tensors:
            tensors[name] = tensors[name]._replace(values=feature.presented(call[name], spec))
        elif name in options:
            options[name] = feature.presented(options[name], spec)
    return tensors, options


def _add_those_always_passed(call: Call, spec: Spec, tensors: dict[str, Tensor], options: dict[str, Any]) -> None:
    for name in sorted(spec.always - tensors.keys() - options.keys()):
        if name == "kv_lens" and "cu_seqlens" not in call:
            tensors[name] = Tensor(np.full(len(call["q"]), call["k"].shape[2], np.int32), "int32")
        elif name == "cu_seqlens_k" and "cu_seqlens" in call:
            tensors[name] = tensors["cu_seqlens"]
        elif name == "scale":
            options[name] = call["q"].shape[-1] ** -0.5
        else:
            options[name] = WHEN_OFF.get(name)


def _placed(name: str, tensor: Tensor, spec: Spec) -> Argument:
    values, dtype, layout = tensor
    if layout in ALIASED and not np.array_equal(values, conform(values, layout)):
        layout = "contiguous"  # a property changed the values, and they no longer repeat
    inside = _has_heads_inside(name, values, spec)
    strides, offset, size = place(values.shape, layout, inside)
    if inside:
        strides = (strides[0], strides[2], strides[1], strides[3])
    return Argument(swapped(name, values, spec), dtype, strides, offset, size, name)


def _share_packed(arguments: dict[str, Argument], tensors: dict[str, Tensor]) -> None:
    """Packed q, k and v of one shape become the three thirds of one projection's output."""
    owner = tensors["k"]
    if owner.layout != "packed":
        return
    _, heads, _, dim = owner.values.shape
    for third, name in enumerate("qkv"):
        tensor = tensors[name]
        if (tensor.layout, tensor.dtype, tensor.values.shape) == ("packed", owner.dtype, owner.values.shape):
            argument = arguments[name]
            arguments[name] = argument._replace(offset=argument.offset + third * heads * dim, buffer="k")
