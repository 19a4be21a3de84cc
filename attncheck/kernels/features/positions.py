"""What a query sees because of where it sits. `oracle/geometry.py` has the formulas."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from numpy.random import Generator
from pydantic import Field

from attncheck.harness.choices import Draw, chance, one_of, weighted
from attncheck.harness.data.call import Tensor
from attncheck.harness.data.dtypes import Array
from attncheck.harness.data.trigger import Condition
from attncheck.harness.faults.lab import Lab, Reproducer
from attncheck.kernels.call import Call
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features.definition import Draft, KernelFeature, Reach, Rival, Tensors, int32_tensor, inverted
from attncheck.kernels.numbers.sizes import distance, inside, up_to
from attncheck.kernels.oracle.geometry import locate
from attncheck.kernels.oracle.problem import Problem, unfold


def _causal_rivals(call: Call, spec: Spec, problem: Problem) -> Iterator[Rival]:
    left, right = call.options.get("window", (None, None))
    if right is None:
        sentence = "causal masking is off by one: a query sees the next key too"
        yield Rival("causal_off_by_one", sentence, call.changed(causal=None, window=(left, 1)))
    sentence = "causal masking is off by one: a query sees only the keys before its own"
    yield Rival("causal_off_by_one", sentence, call.changed(causal=None, window=(left, -1)))


CAUSAL = KernelFeature(
    "causal",
    keywords=("causal",),
    options={"causal": bool},
    hides_keys=True,
    positional="causal masking",
    reach=lambda causal: (None, 0),
    often=1.5,
    when_off={"causal": False},
    rivals=_causal_rivals,
)


def _draw_window(draw: Draw, case: Case, spec: Spec, hides_keys: bool = False) -> dict[str, Any]:
    # The first queries sit before the first key, and only the right side decides what they see.
    overhangs = hides_keys and case.q_len > case.kv_len + 1 and not case.causal

    def side(name: str) -> int:
        if draw(chance(f"wide {name}", 0.06)):  # as models have, on a short prompt
            return int(draw(one_of(f"wide {name}", (2**8, 2**12, 2**15, 2**16, 2**17))))
        if overhangs and name == "right" and draw(chance("past the keys", 0.7)):
            return (case.q_len + case.kv_len) // 2 - 1
        if hides_keys:
            is_closed = draw(chance(f"no {name}", 0.25 if name == "right" else 0.1))  # that is causal by another name
            return 0 if is_closed else inside(draw, name, case.kv_len)
        return distance(draw, name, max(case.q_len, case.kv_len))

    has_one_size = spec.one_sided_window or spec.symmetric_window
    weights = {"both": 2, "right": 1} if overhangs else {"left": 4, "both": 4, "right": 1}
    sides = "left" if has_one_size else draw(weighted("overhanging sides" if overhangs else "window sides", weights))
    return {"window": (None if sides == "right" else side("left"), None if sides == "left" else side("right"))}


def _fit_window(draft: Draft, spec: Spec) -> Reach | None:
    left, right = draft.window
    if spec.one_sided_window:
        right = None
    elif spec.symmetric_window:
        left = right = right if left is None else left
    return None if left is None and right is None else (left, right)


def _counted_as_declared(window: Reach, spec: Spec) -> Reach:
    left, right = window
    if spec.window == "counts_self" and left is not None:
        return left + 1, right
    return window


def moved_window(window: Reach, on_left: int, on_right: int) -> Reach:
    left, right = window
    return (None if left is None else left + on_left), (None if right is None else right + on_right)


def _other_windows(window: Reach) -> Iterator[Reach]:
    left, right = window
    if left is not None:
        yield int(not left), right
    if right is not None:
        yield left, int(not right)


def _one_side_open(case: Case, spec: Spec) -> list[Case]:
    left, right = case.window or (None, None)
    return [case.edit(window=(left, None)), case.edit(window=(None, right))]


def _failing_sides(lab: Lab, reproducer: Reproducer) -> Condition:
    """The window's own sides, if with room to spare it fails and its wider neighbours pass."""
    case = reproducer.case
    assert isinstance(case, Case) and case.window
    kv_lens = case.kv_lens and tuple(keys + 6 for keys in case.kv_lens)
    roomy = lab.fails_near(reproducer, case.edit(q_len=case.q_len + 6, kv_len=case.kv_len + 6, kv_lens=kv_lens))
    if roomy is None or case.sequences:
        return True
    wider = (moved_window(case.window, more, more) for more in (1, 3))
    if all(lab.experiment(roomy, roomy.case.edit(window=window)).passed for window in wider):
        return sorted({side for side in case.window if side is not None})
    return True


def _window_rivals(call: Call, spec: Spec, problem: Problem) -> Iterator[Rival]:
    left, right = window = call.options["window"]
    for step, word in ((1, "wide"), (-1, "narrow")):
        moves = {}
        if left is not None:
            moves["left"] = (step, 0)
        if right is not None:
            moves["right"] = (0, step)
        if len(moves) == 2:
            moves["left and right"] = (step, step)
        for side, move in moves.items():
            sentence = f"the window is off by one: a key too {word} on the {side}"
            yield Rival("window_off_by_one", sentence, call.changed(window=moved_window(window, *move)))
    yield Rival("window_sides_swapped", "the window's sides are swapped", call.changed(window=(right, left)))


WINDOW = KernelFeature(
    "window",
    keywords=("window",),
    options={"window": tuple[int | None, int | None]},
    hides_keys=True,
    positional="the window",
    reach=lambda window: window,
    of_the_model=True,
    draw=_draw_window,
    draw_to_matter=lambda draw, case, spec: _draw_window(draw, case, spec, hides_keys=True),
    plainest=lambda draft: (1, 1),
    fit=_fit_window,
    presented=_counted_as_declared,
    simpler=_one_side_open,
    least=0,
    narrow=_failing_sides,
    words_for_values="with a window side of {}",
    others=_other_windows,
    rivals=_window_rivals,
)


def _chunk_rivals(call: Call, spec: Spec, p: Problem) -> Iterator[Rival]:
    chunk, unchunked = call.options["chunk"], call.changed(chunk=None)
    for step, word in ((1, "long"), (-1, "short")):
        if chunk + step:
            yield Rival("chunk_off_by_one", f"each chunk is a key too {word}", call.changed(chunk=chunk + step))
    if "window" not in call:
        yield Rival("chunk_slides", "`chunk` acts as a sliding window", unchunked.changed(window=(chunk - 1, None)))


CHUNK = KernelFeature(
    "chunk",
    keywords=("chunk",),
    options={"chunk": Annotated[int, Field(gt=0)]},
    hides_keys=True,
    positional="the chunk",
    reach=lambda chunk: (0, 0),
    of_the_model=True,
    often=0.7,
    draw=lambda draw, case, spec: {"chunk": max(1, distance(draw, "chunk", case.kv_len))},
    draw_to_matter=lambda draw, case, spec: {"chunk": max(1, inside(draw, "chunk", case.kv_len))},
    plainest=lambda draft: 2,
    fit=lambda draft, spec: max(1, draft.chunk),
    least=1,
    others=lambda chunk: [chunk + 1],
    widened=lambda case, more_queries, more_keys: (case.chunk or 0) + more_keys % 4,
    rivals=_chunk_rivals,
)


def _draw_prefix_lens(draw: Draw, case: Case, spec: Spec) -> dict[str, Any]:
    return {"prefix_lens": tuple(up_to(draw, f"prefix {row}", case.kv_len) for row in range(min(case.batch, 4)))}


def _within_each_row(draft: Draft) -> tuple[int, ...]:
    return tuple(map(min, draft.prefix_lens, draft.kv_lens or [draft.kv_len] * draft.batch))


def _prefix_rivals(call: Call, spec: Spec, problem: Problem) -> Iterator[Rival]:
    for step, word in ((1, "long"), (-1, "short")):
        sentence = f"the prefix is off by one: a key too {word}"
        yield Rival("prefix_off_by_one", sentence, call.changed(prefix_lens=call["prefix_lens"] + step))


PREFIX_LENS = KernelFeature(
    "prefix_lens",
    keywords=("prefix_lens",),
    positional="the prefix",
    often=0.7,
    draw=_draw_prefix_lens,
    brings=("causal",),
    plainest=lambda draft: (1,),
    never_with=("sequences",),
    per_row=True,
    fit_to_sizes=_within_each_row,
    build=lambda call, spec, rng: {"prefix_lens": int32_tensor(call.case.prefix_lens)},
    axes="b",
    least=0,
    others=lambda lengths: [tuple(length // 2 for length in lengths)],
    widened=lambda case, more_queries, more_keys: tuple(n + more_keys // 2 for n in case.prefix_lens or ()),
    rivals=_prefix_rivals,
)


def _ancestors(shape: str, batch: int, nodes: int, rng: Generator) -> Array:
    """[B,nodes,nodes]: whether a draft token may attend to another. In a tree that is itself, or an ancestor."""
    kept = np.tile(np.eye(nodes, dtype=bool), (batch, 1, 1))
    if shape == "random":
        return rng.random(kept.shape, dtype=np.float32) < 0.5
    if shape == "chain":
        return kept | np.tri(nodes, dtype=bool)
    for node in range(1, nodes if shape == "tree" else 0):
        kept[:, node] |= kept[np.arange(batch), rng.integers(max(0, node - 4), node, size=batch)]
    return kept


def _tree(call: Call, spec: Spec, rng: Generator) -> Tensors:
    case = call.case
    assert case.tree_mask
    kept = _ancestors(case.tree_mask, case.batch, case.q_len, rng)
    if not case.empty_rows:
        where = locate(call, spec, np.arange(case.q_len), case.kv_len)
        kept |= (where.nearest - (where.end - case.q_len) == np.arange(case.q_len))[:, 0]
    return {"tree_mask": Tensor(kept, "bool")}


def _tree_rivals(call: Call, spec: Spec, p: Problem) -> Iterator[Rival]:
    tree = call["tree_mask"]
    yield inverted(call, "tree_mask")
    yield Rival("tree_transposed", "`tree_mask` is transposed", call.changed(tree_mask=tree.swapaxes(1, 2)))
    if call.rows is None:
        visible = unfold(call.changed(tree_mask=None), spec).visible.copy()
        visible[..., : tree.shape[2]] &= tree[:, None]
        sentence = "`tree_mask` is applied to a row's first keys instead of its last"
        yield Rival("tree_on_first_keys", sentence, problem=replace(p, visible=visible))


TREE_MASK = KernelFeature(
    "tree_mask",
    keywords=("tree_mask",),
    values={"tree": 3, "random": 2, "siblings": 1, "chain": 0.5},
    hides_keys=True,
    positional="the tree",
    over_last_keys=True,
    often=0.7,
    never_with=("sequences", "q_lens"),
    build=_tree,
    axes="bqq",
    simplest=("siblings", "chain", "tree"),
    rivals=_tree_rivals,
)
