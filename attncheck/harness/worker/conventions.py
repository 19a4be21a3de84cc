"""Between the contract's conventions and a backend's declared ones."""

import numpy as np

from attncheck.harness.call import Argument, Call, Request, Tensor
from attncheck.harness.contract import Spec
from attncheck.harness.dtypes import Array
from attncheck.harness.generation.layouts import ALIASED, conform, place

FOLLOW_LAYOUT = ("q", "k", "v", "k_new", "v_new", "dout", "out", "dq", "dk", "dv")
OFF = {"causal": False, "dropout_p": 0.0, "return_lse": False, "rotary_interleaved": False}


def swapped(name: str, array: Array, spec: Spec) -> Array:
    """To or from the declared layout: the exchange is its own inverse."""
    return array.swapaxes(1, 2) if spec.layout == "bshd" and name in FOLLOW_LAYOUT else array


def present(call: Call, spec: Spec) -> Request:
    tensors, options = dict(call.tensors), dict(call.options)
    if "mask" in tensors and spec.mask_true == "blocked":
        tensors["mask"] = tensors["mask"]._replace(values=~call["mask"])
    if "window" in options and spec.window == "counts_self":
        left, right = options["window"]
        options["window"] = (None if left is None else left + 1, right)
    if spec.variants:
        options["variant"] = call.case.variant if call.case.variant in spec.variants else spec.variants[0]
    for name in spec.always - tensors.keys() - options.keys():
        if name == "kv_lens" and "cu_seqlens" not in call:
            tensors[name] = Tensor(np.full(len(call["q"]), call["k"].shape[2], np.int32), "int32")
        elif name == "cu_seqlens_k" and "cu_seqlens" in call:
            tensors[name] = tensors["cu_seqlens"]
        else:
            options[name] = call["q"].shape[-1] ** -0.5 if name == "scale" else OFF.get(name)
    arguments = {name: _placed(name, tensor, spec) for name, tensor in tensors.items()}
    if "k_new" not in call:  # a cache that is written to shares memory with nothing
        _share_packed(arguments, tensors)
    grads = call.case.grads if "dout" in call else ()
    written = ("k", "v") if "k_new" in call else ()
    case = call.case
    between = options | ({"scale": options["scale"] / 2} if options.get("scale") else {})
    return Request(
        arguments,
        options,
        grads,
        written,
        case.mode,
        case.seed,
        case.refilled,
        between if case.forward_between else None,
    )


def _placed(name: str, tensor: Tensor, spec: Spec) -> Argument:
    values, dtype, layout = tensor
    if layout in ALIASED and not np.array_equal(values, conform(values, layout)):
        layout = "contiguous"  # a property changed the values, and they no longer repeat
    inside = spec.layout == "bshd" and name in FOLLOW_LAYOUT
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
