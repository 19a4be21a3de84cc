"""Parts of a call whose k and v are not yet in a cache: some rows, heads, queries or keys, or one sequence."""

from typing import NamedTuple

import numpy as np

from attncheck.harness.data.dtypes import Array
from attncheck.kernels.call import Call
from attncheck.kernels.features import AXES

ROLES = {"batch": "b", "q_heads": "h", "kv_heads": "g", "queries": "q", "keys": "k"}


class Span(NamedTuple):
    """One sequence, as indices along the call's own axes."""

    number: int
    queries: Array
    keys: Array


def taken(call: Call, **indices: Array) -> Call:
    """The call with only these indices, in this order, along each named role."""
    arrays = {name: call[name] for name in AXES if name in call}
    for role, index in indices.items():
        for name, array in arrays.items():
            for axis in range(-min(array.ndim, len(AXES[name])), 0):
                if AXES[name][axis] == ROLES[role] and array.shape[axis] > 1:
                    arrays[name] = arrays[name].take(index, axis)
    return call.changed(**arrays)


def span_of(call: Call, number: int) -> Span:
    queries, keys = (0, call["q"].shape[2]), (0, call["k"].shape[2])
    if "cu_seqlens" in call:
        queries = call["cu_seqlens"][number : number + 2]
        keys = call.get("cu_seqlens_k", call["cu_seqlens"])[number : number + 2]
    if "cu_seqlens_q" in call:
        queries = call["cu_seqlens_q"][number : number + 2]
    if "kv_lens" in call:
        keys = (call["kv_starts"][number] if "kv_starts" in call else 0, call["kv_lens"][number])
    return Span(number, np.arange(*queries), np.arange(*keys))


def fullest_span(call: Call) -> Span:
    """Of the first few sequences, the one with the most to attend to."""
    spans = [span_of(call, number) for number in range(min(8, len(call.case.lengths)))]
    return max(spans, key=lambda span: len(span.queries) * len(span.keys))


def alone(call: Call, span: Span) -> Call:
    """A call of the same form, with this one sequence."""
    queries, keys = len(span.queries), len(span.keys)
    lengths = {"kv_lens": [keys], "kv_starts": [0], "cu_seqlens": [0, queries], "cu_seqlens_q": [0, queries]}
    changes: dict[str, Array] = {name: np.array(numbers, np.int32) for name, numbers in lengths.items() if name in call}
    if "cu_seqlens" in call:
        changes["cu_seqlens_k"] = None if keys == queries else np.array([0, keys], np.int32)
    return taken(call, batch=np.array([span.number]), queries=span.queries, keys=span.keys).changed(**changes)


def by_key(call: Call, flags: Array) -> Array:
    """From flags along the keys of the call's Problem, [B,H,keys], to flags that broadcast against its k and v."""
    if "cu_seqlens_q" not in call:
        return flags[..., None]
    used = np.arange(call["k"].shape[2]) < call["kv_lens"][:, None]
    by_slot = np.zeros((*used.shape, flags.shape[1]), bool)
    by_slot[used] = flags[0, :, :-1].T
    return by_slot.swapaxes(1, 2)[..., None]
