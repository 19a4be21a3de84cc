"""The answer to a call of any size. A large one is worked out for a few sequences and KV heads at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from attncheck.harness.data.dtypes import Array
from attncheck.harness.data.evidence import ANY_FINITE
from attncheck.kernels.call import Call
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import AXES
from attncheck.kernels.features.caches import IN_SLOTS
from attncheck.kernels.features.definition import Tensors, int32_tensor
from attncheck.kernels.oracle.equal_weights import has_equal_weights, mean_of_visible
from attncheck.kernels.oracle.expected import ANYTHING, ON_DEVICE_FROM, Answer, Range, cache_ranges, expect

PIECE = 2**18  # keys times head dim, or judged scores: about what a processor's cache holds
WHOLE = slice(None)


class Piece(NamedTuple):
    """Each is a slice of the whole call's axis."""

    sequences: slice
    kv_heads: slice
    queries: slice = WHOLE
    keys: slice = WHOLE


def is_in_pieces(call: Call) -> bool:
    """The gradient of a bias is summed over all that it is broadcast to, so it needs the whole."""
    case = call.case
    if "bias" in case.grads:
        return False
    if call.rows is not None and (case.sequences or case.q_lens or has_equal_weights(call)):
        return True
    return _size(call) > 2 * PIECE


def is_too_large_for_one_piece(call: Call) -> bool:
    """Diagnosis works on the whole, and goes without for such a call."""
    return _size(call) > 16 * PIECE


def _size(call: Call) -> int:
    case = call.case
    share = 1 if call.rows is None else len(call.rows) / case.q_rows[2]
    return int(max(case.batch * case.q_heads * case.kv_len * max(case.head_dim, case.out_dim), share * case.scores))


def answer_in_pieces(call: Call, spec: Spec, grads: bool = True, device: str | None = None) -> Answer:
    ranges = _nothing_judged(call, grads)
    sharp = overflows = empty_rows = False
    for piece in _pieces(call):
        part = _part(call, piece)
        if part is None:
            continue
        on_device = device if part.case.scores >= ON_DEVICE_FROM else None
        answer = expect(part, spec, grads=grads, device=on_device)
        if part.rows is not None and has_equal_weights(part):
            answer.ranges["out"] = _tighter(answer.ranges["out"], mean_of_visible(part, spec))
        # A piece that leaves its gradients open may spoil those of the others.
        ranges = {name: whole for name, whole in ranges.items() if name in answer.ranges}
        for name, whole in ranges.items():
            _put(name, answer.ranges[name], whole, piece, call)
        sharp, overflows = sharp or answer.sharp, overflows or answer.overflows
        empty_rows |= answer.empty_rows
    if "k_new" in call:
        ranges |= cache_ranges(call, spec)
    return Answer(ranges, sharp, overflows, empty_rows)


def _nothing_judged(call: Call, grads: bool) -> dict[str, Range]:
    """For a sequence with no sampled row. It has no upstream gradient, so its keys get none."""
    allowances = {"out": ANY_FINITE} | ({"lse": ANYTHING} if call.options.get("return_lse") else {})
    if grads and "dout" in call:
        allowances |= {f"d{name}": ANY_FINITE if name == "q" else 0.0 for name in call.case.grads}
    shapes = {name: call.case.kind.shape_of(name, call) for name in allowances}
    return {name: Range(np.zeros(shape), np.full(shape, allowances[name])) for name, shape in shapes.items()}


def _tighter(a: Range, b: Range) -> Range:
    is_a = a.allowed <= b.allowed
    return Range(np.where(is_a, a.value, b.value), np.where(is_a, a.allowed, b.allowed))


def _pieces(call: Call) -> Iterator[Piece]:
    case = call.case
    spans = list(_packed_spans(call))
    count = len(spans) or case.batch
    each = max(1, _size(call) // (count * case.kv_heads * (count if case.q_lens else 1)))
    heads = 1 if case.group > 1 else max(1, PIECE // each)  # one KV head needs no repeating for its group
    rows = max(1, PIECE // (each * min(heads, case.kv_heads) // case.group + 1))
    if not spans:
        spans = [Piece(slice(start, start + rows), WHOLE) for start in range(0, count, rows)]
    for span in spans:
        for start in range(0, case.kv_heads, heads):
            yield span._replace(kv_heads=slice(start, start + heads))


def _packed_spans(call: Call) -> Iterator[Piece]:
    q_starts = call.get("cu_seqlens", call.get("cu_seqlens_q", ()))
    for index in range(len(q_starts) - 1):
        keys = WHOLE
        if "cu_seqlens" in call:
            keys = slice(*call.get("cu_seqlens_k", q_starts)[index : index + 2])
        yield Piece(slice(index, index + 1), WHOLE, slice(*q_starts[index : index + 2]), keys)


def _slices(piece: Piece, call: Call) -> dict[str, slice]:
    """By the letters of `AXES`."""
    group = call.case.group
    heads = slice(piece.kv_heads.start * group, piece.kv_heads.stop * group)
    return {"b": piece.sequences, "h": heads, "g": piece.kv_heads, "q": piece.queries, "k": piece.keys, ".": WHOLE}


def _index(array: Array, axes: str, slices: dict[str, slice]) -> tuple[slice, ...]:
    """An axis of size 1 is broadcast."""
    pairs = zip(axes[-array.ndim :], array.shape, strict=True)
    return tuple(slices[axis] if size > 1 else WHOLE for axis, size in pairs)


def _part(call: Call, piece: Piece) -> Call | None:
    """One piece as a call of its own, with no packing. None if it has no row to judge."""
    queries = np.arange(call["q"].shape[2])[piece.queries]
    rows = None if call.rows is None else np.flatnonzero(np.isin(queries, call.rows))
    if not len(queries if rows is None else rows):
        return None
    has_keys = piece.keys == WHOLE or piece.keys.stop > piece.keys.start
    slices = _slices(piece if has_keys else piece._replace(keys=slice(1)), call)
    tensors = {name: tensor for name, tensor in call.tensors.items() if not name.startswith("cu_seqlens")}
    pooled = _own_slots(call, piece)
    for name, tensor in tensors.items():
        axes = "g" if name in IN_SLOTS and tensor.values.ndim == 1 else AXES.get(name)
        if axes and name not in pooled:
            tensors[name] = tensor._replace(values=tensor.values[_index(tensor.values, axes, slices)])
    tensors |= pooled if has_keys else {"kv_lens": int32_tensor([0])}
    part = Call(call.case.without("sequences", "q_lens"), tensors, call.options, rows)
    sizes = part.sizes()
    if "block_table" in part:
        sizes["kv_len"] = part["block_table"].shape[1] * part["k"].shape[2]
    return replace(part, case=part.case.edit(**sizes))


def _own_slots(call: Call, piece: Piece) -> Tensors:
    """Where a cache is a pool, a smaller one that holds only the pages or rows of this piece."""
    name = next((name for name in ("block_table", "cache_rows") if name in call), None)
    if name is None:
        return {}
    used = call[name][piece.sequences]
    if "cu_seqlens_q" in call:
        used = used[:, : 1 + int(call["kv_lens"][piece.sequences.start]) // call["k"].shape[2]]
    tensors = {name: int32_tensor(np.arange(used.size).reshape(used.shape))}
    for name, tensor in call.tensors.items():
        if name in IN_SLOTS and tensor.values.ndim == 4:
            tensors[name] = tensor._replace(values=tensor.values[used.ravel(), piece.kv_heads])
    return tensors


def _put(name: str, part: Range, whole: Range, piece: Piece, call: Call) -> None:
    axes = {"lse": "bhq", "dk": "bgk.", "dv": "bgk."}.get(name, "bhq.")
    if "k" in axes and piece.keys != WHOLE and piece.keys.stop == piece.keys.start:
        return
    index = _index(whole.value, axes, _slices(piece, call))
    whole.value[index], whole.allowed[index] = part
