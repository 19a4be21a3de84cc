"""Sequences of different lengths in one call: padded at the end or the start, or packed end to end."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from attncheck.harness.choices import Draw, chance, weighted
from attncheck.harness.data.call import Tensor
from attncheck.harness.data.dtypes import rounded
from attncheck.harness.data.layouts import conform
from attncheck.kernels.call import Call
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features.definition import KernelFeature, Rival, Tensors, ignored, int32_tensor, vector
from attncheck.kernels.numbers import values
from attncheck.kernels.numbers.sizes import inside, up_to
from attncheck.kernels.oracle.geometry import locate
from attncheck.kernels.oracle.problem import Problem


def _draw_sequences(draw: Draw, case: Case, spec: Spec) -> dict[str, Any]:
    indices = range(draw(weighted("sequence count", {1: 1, 2: 4, 3: 4, 5: 1.5})))
    queries = [up_to(draw, f"queries {index}", min(case.q_len, 300)) for index in indices]
    if len(queries) > 2 and draw(chance("first is the mean", 0.2)):  # the total then looks like that of equal ones
        queries[-1] += -sum(queries[1:]) % (len(queries) - 1)
        queries[0] = sum(queries[1:]) // (len(queries) - 1)
    relation = draw(weighted("key counts", {"equal": 3, "equal_in_total": 1, "free": 5}))
    if relation == "free":
        keys = [up_to(draw, f"keys {index}", min(case.kv_len, 300)) for index in indices]
    else:
        keys = queries if relation == "equal" else queries[::-1]
    return {"sequences": tuple(zip(queries, keys, strict=True))}


def _draw_beside_a_full_sequence(draw: Draw, case: Case, spec: Spec) -> dict[str, Any]:
    first, *others = _draw_sequences(draw, case, spec)["sequences"]
    return {"sequences": (first, (case.q_len, case.kv_len), *others[:2])}


def _packed(call: Call, spec: Spec, rng: Generator) -> Tensors:
    q_starts, kv_starts = np.cumsum([(0, 0), *(call.case.sequences or ())], axis=0, dtype=np.int32).T.copy()
    tensors = {"cu_seqlens": Tensor(q_starts, "int32")}
    if (q_starts != kv_starts).any():
        tensors["cu_seqlens_k"] = Tensor(kv_starts, "int32")
    return tensors


def _read_sequences(call: Call) -> dict[str, Any]:
    if "cu_seqlens" not in call:
        return {"sequences": None}
    queries, keys = np.diff(call["cu_seqlens"]), np.diff(call.get("cu_seqlens_k", call["cu_seqlens"]))
    return {"sequences": tuple(zip(queries.tolist(), keys.tolist(), strict=True))}


def _each_sequence_alone(case: Case) -> list[Case]:
    return [case.edit(sequences=None, q_len=q, kv_len=kv) for q, kv in case.sequences or () if q and kv]


def _lengths_by_rank(case: Case, spec: Spec) -> Iterator[Case]:
    """The smallest lengths that keep equal ones equal."""
    sequences = case.sequences or ()
    ranks = sorted({length for pair in sequences for length in pair})
    for least in (0, 1):
        ranked = tuple((ranks.index(q) + least, ranks.index(kv) + least) for q, kv in sequences)
        yield case.edit(sequences=ranked, empty_rows=True)


def _with_square_sequence(case: Case, index: int, length: int) -> Case:
    sequences = list(case.sequences or ())
    sequences[index] = (length, length)
    return case.edit(sequences=tuple(sequences))


SEQUENCES = KernelFeature(
    "sequences",
    keywords=("cu_seqlens",),
    extra_keywords={"cu_seqlens_k": {"sequences": True, "lengths_differ": True}},
    often=0,  # it is drawn as a family of cases
    draw=_draw_sequences,
    draw_to_matter=_draw_beside_a_full_sequence,
    plainest=lambda draft: ((draft.q_len, draft.kv_len),),
    sets_shapes=True,
    build=_packed,
    read=_read_sequences,
    instead=_each_sequence_alone,
    simpler=_lengths_by_rank,
    is_list=True,
    least=0,
    lowered=_with_square_sequence,
    widened=lambda case, more_q, more_kv: tuple((q + more_q, kv + more_kv) for q, kv in case.sequences or ()),
    can_be_ignored=False,
    rivals=lambda call, spec, problem: [ignored(call, "cu_seqlens", cu_seqlens=None, cu_seqlens_k=None)],
)


def _draw_kv_lens(draw: Draw, case: Case, spec: Spec) -> dict[str, Any]:
    """More rows repeat these. Five, so that an index that wraps at a power of two reads another length."""
    return {"kv_lens": tuple(up_to(draw, f"kv_lens {row}", case.kv_len) for row in range(min(case.batch, 5)))}


def _draw_first_row_nearly_full(draw: Draw, case: Case, spec: Spec) -> dict[str, Any]:
    others = _draw_kv_lens(draw, case, spec)["kv_lens"][1:]
    return {"kv_lens": (case.kv_len - inside(draw, "unused", case.kv_len // 3), *others)}


def _padded(call: Call, spec: Spec, rng: Generator) -> Tensors:
    """The lengths, and junk in k and v past them. A cache fills its own unused slots."""
    case = call.case
    tensors = {"kv_lens": vector(case, np.array(case.kv_lens), "int32")}
    if case.uses_cache:
        return tensors
    unused = (np.arange(case.kv_len) >= np.array(case.kv_lens)[:, None])[:, None, :, None]
    # Junk times a large q would overflow float16, and would move a scale shared in quantising.
    keys_overflow = case.dtype == "float16" and (case.offset or case.logits == "sharp")
    for name in "kv":
        array, dtype, layout = call.tensors[name]
        if case.nan_slots:
            array = np.where(unused, np.nan, array)
        elif not spec.approximate and not (name == "k" and keys_overflow):
            array = np.where(unused, values.junk(rng, *array.shape), array)
        tensors[name] = Tensor(conform(rounded(array, dtype), layout), dtype, layout)
    return tensors


def _read_kv_lens(call: Call) -> dict[str, Any]:
    if "kv_lens" not in call:
        return {"kv_lens": None}
    appended = call["k_new"].shape[2] if "k_new" in call else 0
    return {"kv_lens": tuple((call["kv_lens"] + appended).tolist())}


def _without_padding(case: Case) -> list[Case]:
    plain = case.without("kv_lens")
    return [plain, *(plain.edit(kv_len=length) for length in (case.kv_lens or ())[:4] if length)]


def _longer_rows(case: Case, more_queries: int, more_keys: int) -> tuple[int, ...]:
    assert case.kv_lens
    if case.q_lens:  # each row's length goes with its queries
        return tuple(length + more_keys for length in case.kv_lens)
    return case.kv_lens[0] + more_keys, case.kv_lens[-1] + more_keys // 2


def _kv_lens_rivals(call: Call, spec: Spec, problem: Problem) -> Iterator[Rival]:
    if not call.case.uses_cache:  # a cache cannot be read without them
        yield ignored(call, "kv_lens", kv_lens=None)


KV_LENS = KernelFeature(
    "kv_lens",
    keywords=("kv_lens",),
    hides_keys=True,
    often=1.2,
    draw=_draw_kv_lens,
    draw_to_matter=_draw_first_row_nearly_full,
    plainest=lambda draft: (draft.kv_len,),
    never_with=("sequences",),
    per_row=True,
    build=_padded,
    axes="b",
    read=_read_kv_lens,
    instead=_without_padding,
    least=0,
    others=lambda lengths: [lengths[::-1], tuple(length // 2 for length in lengths)],
    widened=_longer_rows,
    can_be_ignored=False,
    rivals=_kv_lens_rivals,
)


def _draw_ragged(draw: Draw, case: Case, spec: Spec) -> dict[str, Any]:
    """A step of an engine, in which each sequence is in prefill, decoding or idle."""
    count = min(draw(weighted("ragged count", {1: 1, 2: 4, 3: 4, 5: 2, 9: 0.3})), max(2, 2**13 // case.kv_len))
    q_lens, kv_lens = [], []
    for row in range(count):
        phase = draw(weighted(f"phase {row}", {"decode": 3, "prefill": 5, "idle": 1.5}))
        prefilled = max(1, up_to(draw, f"queries {row}", min(max(case.q_len, 4), 130))) if phase == "prefill" else 0
        q_lens.append(1 if phase == "decode" else prefilled)
        kv_lens.append(max(q_lens[-1], up_to(draw, f"kv_lens {row}", case.kv_len)))
    sizes = {"batch": count, "q_len": max(1, *q_lens), "kv_len": max(case.kv_len, *kv_lens)}
    return {**sizes, "q_lens": tuple(q_lens), "kv_lens": tuple(kv_lens)}


def _draw_beside_a_full_row(draw: Draw, case: Case, spec: Spec) -> dict[str, Any]:
    fields = _draw_ragged(draw, case, spec)
    q_lens, kv_lens = (*fields["q_lens"][:3], min(case.q_len, case.kv_len)), (*fields["kv_lens"][:3], case.kv_len)
    return {"batch": len(q_lens), "q_len": max(q_lens), "kv_len": max(kv_lens), "q_lens": q_lens, "kv_lens": kv_lens}


def _ragged(call: Call, spec: Spec, rng: Generator) -> Tensors:
    return {"cu_seqlens_q": Tensor(np.cumsum([0, *(call.case.q_lens or ())], dtype=np.int32), "int32")}


def _read_q_lens(call: Call) -> dict[str, Any]:
    return {"q_lens": tuple(np.diff(call["cu_seqlens_q"]).tolist()) if "cu_seqlens_q" in call else None}


def _more_queries_each(case: Case, more_queries: int, more_keys: int) -> tuple[int, ...]:
    """An idle sequence stays idle."""
    return tuple(count and count + more_queries for count in case.q_lens or ())


def _ragged_rivals(call: Call, spec: Spec, p: Problem) -> Iterator[Rival]:
    counts = np.diff(call["cu_seqlens_q"])
    if counts.sum() % len(counts) == 0:
        even = np.arange(len(counts) + 1) * (counts.sum() // len(counts))
        sentence = "the queries are split evenly between the sequences, whatever `cu_seqlens_q` says"
        yield Rival("queries_split_evenly", sentence, call.changed(cu_seqlens_q=even))
    if call.options.get("causal") and call.rows is None:
        where = locate(call, spec, np.arange(counts.sum()), p.k.shape[2])
        early = where.position - (counts.max() - counts[where.sequence])
        sentence = "each sequence's queries are placed as if it had as many as the longest"
        problem = replace(p, visible=p.visible & (np.arange(p.k.shape[2]) <= early))
        yield Rival("queries_padded_to_longest", sentence, problem=problem)


Q_LENS = KernelFeature(
    "q_lens",
    keywords=("cu_seqlens_q",),
    over_last_keys=True,
    share=0.4,
    draw=_draw_ragged,
    draw_to_matter=_draw_beside_a_full_row,
    brings=("kv_lens", "page_size"),
    plainest=lambda draft: (draft.q_len,),
    never_with=("sequences",),
    per_row=True,
    sets_shapes=True,
    build=_ragged,
    read=_read_q_lens,
    least=0,
    widened=_more_queries_each,
    others=lambda counts: [counts[::-1]],
    can_be_ignored=False,
    rivals=_ragged_rivals,
)


def _draw_kv_starts(draw: Draw, case: Case, spec: Spec) -> dict[str, Any]:
    return {"kv_starts": tuple(up_to(draw, f"start {row}", end) for row, end in enumerate(case.kv_lens or ()))}


KV_STARTS = KernelFeature(
    "kv_starts",
    keywords=("kv_starts",),
    share=0.35,
    draw=_draw_kv_starts,
    brings=("kv_lens",),
    plainest=lambda draft: (0,),
    never_with=("sequences", "page_size"),
    per_row=True,
    build=lambda call, spec, rng: {"kv_starts": int32_tensor(call.case.kv_starts)},
    axes="b",
    least=0,
)
