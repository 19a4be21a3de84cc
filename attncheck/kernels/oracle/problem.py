"""What a Call means: one dense float64 attention problem, however its keys are stored."""

from dataclasses import dataclass

import numpy as np

from attncheck.harness.data.dtypes import Array
from attncheck.kernels.call import Call
from attncheck.kernels.contract import Spec
from attncheck.kernels.oracle.geometry import Geometry, locate


@dataclass(frozen=True)
class Problem:
    """Holds the judged query rows only. KV heads are repeated to match the query heads, or there is one."""

    q: Array
    k: Array
    v: Array
    q_size: Array  # what rounding errors are relative to: |q|, or more after a rotation
    k_size: Array
    visible: Array
    scale: float
    softcap: float | None = None
    bias: Array | None = None  # finite: its -inf has gone into `visible`
    alibi: Array | None = None
    alibi_reach: Array | float = 0.0  # the largest term of the form slope * index
    alibi_shift: Array | float = 0.0  # [B,H,rows]: what a row's scores gain if a kernel adds slope * key instead
    sinks: Array | None = None
    dout: Array = None
    input_roundings: int = 0  # of q and k together, before the scores: rotary and dequantising
    v_scale: Array | None = None  # of a quantised cache, broadcast against the weights; `v` has it multiplied in


def unfold(call: Call, spec: Spec) -> Problem:
    rows = np.arange(call["q"].shape[2]) if call.rows is None else call.rows
    q = call["q"].astype(np.float64)
    q_size = np.abs(q)
    if "rotary_cos" in call:
        q, q_size = rotated(q, call)
    k, v, k_size, v_scale = _keys_and_values(call)
    where = locate(call, spec, rows, k.shape[2])
    if "kv_lens" in call:  # slots that are unused, or freed, may hold NaN
        read = where.visible if call.case.freed_slots else where.owned
        for array in (k, v, k_size):
            np.copyto(array, 0.0, where=~read.any(2)[..., None])
    if 1 < k.shape[1] < q.shape[1]:
        group = q.shape[1] // k.shape[1]
        k, v, k_size = (x.repeat(group, 1) for x in (k, v, k_size))
        v_scale = None if v_scale is None else v_scale.repeat(group, 1)

    def judged(array: Array) -> Array:
        array = array.reshape((1,) * (4 - array.ndim) + array.shape)
        return array if call.rows is None or array.shape[2] == 1 else array[:, :, rows]

    visible, bias = where.visible, None
    if "mask" in call:
        visible = visible & judged(call["mask"])
    if "key_mask" in call:
        visible = visible & call["key_mask"][:, None, None, :]
    if "bias" in call:
        bias = judged(call["bias"]).astype(np.float64)
        hidden = bias == -np.inf
        visible, bias = visible & ~hidden, np.where(hidden, 0.0, bias)
    return Problem(
        q=judged(q),
        k=k,
        v=v,
        q_size=judged(q_size),
        k_size=k_size,
        visible=np.broadcast_to(visible, (*q.shape[:2], len(rows), k.shape[2])),
        scale=call.options.get("scale", q.shape[3] ** -0.5),
        softcap=call.options.get("softcap"),
        bias=bias,
        sinks=call["sinks"].astype(np.float64)[:, None, None] if "sinks" in call else None,
        dout=judged(call["dout"]).astype(np.float64) if "dout" in call else None,
        input_roundings=4 * ("rotary_cos" in call) + 2 * ("k_scale" in call),
        v_scale=v_scale,
        **_alibi(call, where, k.shape[2]),
    )


def _keys_and_values(call: Call) -> tuple[Array, Array, Array, Array | None]:
    """k, v, the size of each k, and any scale of v: each [B,Hkv,keys,...], however they are stored."""
    cache = cache_after(call)
    if "k_scale" not in call:
        k, v, k_size = (_gathered(stored, call) for stored in cache.values())
        return k, v, k_size, None
    k_scale, v_scale = (_for_each_slot(call[name], cache["k"].shape) for name in ("k_scale", "v_scale"))
    scaled = (cache["k"] * k_scale, cache["v"] * v_scale, cache["k_size"] * k_scale, v_scale)
    k, v, k_size, v_scale = (_gathered(stored, call) for stored in scaled)
    return k, v, k_size, np.where(v_scale > 0, v_scale, 1.0).swapaxes(2, 3)


def _for_each_slot(scales: Array, shape: tuple[int, ...]) -> Array:
    scales = scales[:, None, None] if scales.ndim == 1 else scales
    return np.broadcast_to(scales.astype(np.float64), (*shape[:3], 1))


def _alibi(call: Call, where: Geometry, keys: int) -> dict[str, Array]:
    if "alibi_slopes" not in call:
        return {}
    slopes = call["alibi_slopes"].astype(np.float64)
    heads = np.arange(slopes.shape[-1])[:, None, None]
    slopes = slopes[heads] if slopes.ndim == 1 else slopes[where.sequence, heads]
    return {
        "alibi": -slopes * np.abs(where.position - np.arange(keys)),
        "alibi_reach": slopes * (keys + call["q"].shape[2]),
        "alibi_shift": (slopes * (where.position - where.first))[..., 0],
    }


def cache_after(call: Call) -> dict[str, Array]:
    """k and v, in their stored shape, once any new tokens are written; and the size of each k."""
    k, v = call["k"].astype(np.float64), call["v"].astype(np.float64)
    cache = {"k": k, "v": v, "k_size": np.abs(k)}
    if "k_new" in call:
        new = {"k": call["k_new"], "v": call["v_new"], "k_size": np.abs(call["k_new"])}
        if "rotary_cos" in call:
            new["k"], new["k_size"] = rotated(call["k_new"].astype(np.float64), call)
        for name, array in cache.items():
            array[appended_slots(call)] = new[name].swapaxes(1, 2)
    return cache


def appended_slots(call: Call) -> tuple[Array, slice, Array]:
    """An index into the stored k or v, giving [B,new tokens,H,D]."""
    slots = call["kv_lens"][:, None] + np.arange(call["k_new"].shape[2])
    if "block_table" in call:
        size = call["k"].shape[2]
        return np.take_along_axis(call["block_table"], slots // size, 1), slice(None), slots % size
    rows = call.get("cache_rows", np.arange(len(slots)))
    return rows[:, None], slice(None), slots


def rotated(x: Array, call: Call) -> tuple[Array, Array]:
    """New tokens rotated at their slots, and the size of the terms that each element sums."""
    slots = call["kv_lens"][:, None] + np.arange(x.shape[2])
    cos, sin = (call[name][slots][:, None] for name in ("rotary_cos", "rotary_sin"))
    half = cos.shape[-1]
    first, second = slice(0, half), slice(half, 2 * half)
    if call.options.get("rotary_interleaved"):
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    turned, size = x.copy(), np.abs(x)
    a, b = x[..., first], x[..., second]
    turned[..., first], turned[..., second] = a * cos - b * sin, a * sin + b * cos
    size[..., first], size[..., second] = abs(a * cos) + abs(b * sin), abs(a * sin) + abs(b * cos)
    return turned, size


def _gathered(stored: Array, call: Call) -> Array:
    if "block_table" in call:
        pages = stored[call["block_table"]].swapaxes(1, 2)
        stored = pages.reshape(*pages.shape[:2], -1, pages.shape[-1])
    elif "cache_rows" in call:
        stored = stored[call["cache_rows"]]
    if "cu_seqlens_q" not in call:
        return stored
    # The used keys of every sequence end to end, as in a packed batch, and one more so that there is always one.
    used = np.arange(stored.shape[2]) < call["kv_lens"][:, None]
    return np.pad(stored.swapaxes(1, 2)[used], [(0, 1), (0, 0), (0, 0)]).swapaxes(0, 1)[None]
