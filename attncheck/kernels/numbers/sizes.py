"""The space's sizes: lengths at the edges of tiles, heads, head dims, and how they stand to each other."""

from collections.abc import Collection
from typing import Any

from attncheck.harness.choices import Draw, Usual, below, chance, one_of, usually, weighted
from attncheck.kernels.contract import Spec

Weights = dict[Any, float]

TINY: Weights = {1: 2, 2: 1.5, 3: 1.5, 4: 1, 5: 1, 6: 0.5, 7: 0.5}
TILE_EDGES: Weights = {8: 2, 16: 3, 32: 3.5, 48: 1, 64: 7, 96: 1, 128: 4.5, 160: 0.3, 192: 2.5, 256: 2.5, 320: 0.5}
TILE_EDGES |= {384: 0.5, 512: 1.5, 768: 0.3, 1024: 0.8, 2048: 0.5, 4096: 0.3, 8192: 0.1}
LONG: Weights = {16384: 0.05, 32768: 0.15, 65536: 0.4}
HEAD_DIMS: Weights = {1: 2, 2: 3, 3: 2, 4: 4, 5: 1, 7: 1, 8: 6, 12: 1, 16: 6, 20: 1, 24: 1, 32: 3, 33: 0.7}
HEAD_DIMS |= {40: 1, 48: 0.7, 59: 0.3, 64: 3, 65: 0.3, 72: 0.5, 80: 0.7, 96: 0.7, 111: 0.3, 128: 1.5}
HEAD_DIMS |= {160: 0.4, 192: 0.4, 203: 0.2, 256: 0.6, 320: 0.1, 512: 0.15, 576: 0.1}
BATCHES: Weights = {1: 50, 2: 30, 3: 10, 4: 3, 5: 2, 9: 1, 17: 0.7, 33: 0.5, 65: 0.5, 257: 0.5, 65537: 0.15}
KV_HEADS: Weights = {1: 45, 2: 32, 3: 10, 4: 5, 5: 2, 8: 2, 12: 1, 17: 0.7, 33: 0.5, 65: 0.4, 300: 0.4}
GROUPS: Weights = {1: 50, 2: 20, 3: 12, 4: 6, 5: 2, 6: 2, 7: 2, 8: 3, 16: 1, 33: 0.4}
MOST_OPTIONS = 200  # of a backend's own head dims: one choice of Hypothesis has 255 at most
LENGTHS = TINY | TILE_EDGES | LONG
NEAR: Weights = {0: 4, 1: 3, -1: 1.5, 2: 0.3, -2: 0.5, "anywhere": 2}
RELATIONS: Weights = {"equal": 28, "decode": 10, "few": 10, "free": 36, "shorter_by_edge": 9, "longer_by_edge": 5}
# Kernels have paths of their own for the shapes that matter most: whole tiles, and few queries on a long cache.
RELATIONS |= {"nearly_equal": 4, "whole_tiles": 8, "long_cache": 7}
FEW: Weights = {2: 1.5, 3: 1, 4: 1.5, 5: 1, 8: 0.7}
WHOLE_TILES: Weights = {32: 1, 64: 3, 128: 5, 256: 2, 512: 0.3}
LONG_CACHES: Weights = {256: 3, 512: 2, 1024: 3, 2048: 1, 4096: 0.5}
COINCIDENCES: Weights = {("q_len", "q_heads"): 2, ("batch", "q_heads"): 2, ("q_len", "batch"): 1}
COINCIDENCES |= {("q_len", "head_dim"): 1, ("kv_len", "head_dim"): 1}


def usual_sizes(spec: Spec) -> Usual:
    return (
        usually("relation", RELATIONS, "equal", "equal", "decode", "few")
        | usually("kv_len", LENGTHS, 128, 128, 256, 16)
        | usually("kv_len near", NEAR, 0)
        | usually("head_dim", _head_dims(spec), 16, 32, 64, 64, 128, 128, 256)
        | usually("batch", BATCHES, 1, 1, 2)
        | usually("kv_heads", KV_HEADS, 1, 1, 2, 4, 8)
        | usually("group", GROUPS, 1, 1, 1, 1, 2, 4, 8, 16)
    )


def draw_sizes(draw: Draw, spec: Spec, above_one: Collection[str], whole_tiles: bool) -> dict[str, Any]:
    relation = "whole_tiles" if whole_tiles else draw(weighted("relation", RELATIONS))
    if relation == "long_cache":
        above_one = {*above_one, "batch", "group"}
    q_len, kv_len = _lengths(draw, relation)
    if spec.queries_within_keys and q_len > kv_len:
        q_len, kv_len = kv_len, q_len
    sizes = {"q_len": q_len, "kv_len": kv_len}
    for name, weights in (("batch", BATCHES), ("kv_heads", KV_HEADS), ("group", GROUPS)):
        sizes[name] = max(draw(weighted(name, weights)), 2 if name in above_one else 1)
    sizes["head_dim"] = draw(weighted("head_dim", _head_dims(spec)))
    if draw(chance("coincidence", 0.06)):  # code that tells axes apart by their sizes
        name, like = draw(weighted("coinciding", COINCIDENCES))
        sizes[name] = sizes["kv_heads"] * sizes["group"] if like == "q_heads" else sizes[like]
    if "v_dim" in above_one or draw(chance("v_dim", 0.25)):
        sizes["v_dim"] = _v_dim(draw, spec, sizes["head_dim"])
    return sizes


def _head_dims(spec: Spec) -> Weights:
    if spec.head_dims is None:
        return HEAD_DIMS
    every = -(-len(spec.head_dims) // MOST_OPTIONS)
    return {dim: HEAD_DIMS.get(dim, 0.5) for i, dim in enumerate(spec.head_dims) if dim in HEAD_DIMS or i % every == 0}


def _v_dim(draw: Draw, spec: Spec, head_dim: int) -> int:
    if draw(chance("latent", 0.35)):  # v is the power of two below k's head dim, which adds a rotary part to it
        return 1 << max(0, (head_dim - 1).bit_length() - 1)
    return int(draw(weighted("v_dim", _head_dims(spec))))


def _lengths(draw: Draw, relation: str) -> tuple[int, int]:
    """The numbers of queries and of keys."""
    if relation == "whole_tiles":
        kv_len = draw(weighted("whole kv_len", WHOLE_TILES))
        is_square = draw(chance("whole square", 0.7))
        return kv_len if is_square else draw(weighted("whole q_len", WHOLE_TILES)), kv_len
    if relation == "long_cache":
        return draw(weighted("few or one", FEW | {1: 6})), _length(draw, "long cache", LONG_CACHES)
    kv_len = _length(draw, "kv_len")
    if relation == "equal":
        return kv_len, kv_len
    if relation == "decode":
        return 1, kv_len
    if relation == "few":
        return draw(weighted("few", FEW)), kv_len
    if relation == "nearly_equal":
        return max(1, kv_len + draw(one_of("more queries", (-1, 1, -2, 2)))), kv_len
    other = _length(draw, "q_len")
    if relation == "shorter_by_edge":
        return kv_len, kv_len + other
    if relation == "longer_by_edge":
        return kv_len + other, kv_len
    return other, kv_len


def _length(draw: Draw, name: str, edges: Weights = LENGTHS) -> int:
    edge: int = draw(weighted(name, edges))
    if edge in TINY:
        return edge
    near = draw(weighted(f"{name} near", NEAR))
    return edge + int(draw(below(f"{name} past", edge // 2)) if near == "anywhere" else near)


def distance(draw: Draw, name: str, length: int) -> int:
    """From 0 up to about `length`, and mostly at the edge of a tile."""
    # Only long sequences have room for the far edges, so they spend themselves on those.
    edges = {edge: weight * (3 if 4 * edge >= length else 1) for edge, weight in LENGTHS.items() if edge <= length}
    edge = draw(weighted(name, {0: 4, "whole": 1} | edges))
    if edge == "whole":
        edge = length
    return int(edge + (draw(weighted(f"{name} near", {0: 2, -1: 2, 1: 1})) if edge >= 8 else 0))


def inside(draw: Draw, name: str, length: int) -> int:
    """A distance that leaves a good part of `length` on either side of it, mostly at the edge of a tile."""
    edges = {edge: weight for edge, weight in LENGTHS.items() if length <= 16 * edge <= 12 * length} or {0: 1}
    edge: int = draw(weighted(f"{name} inside", edges))
    return edge + (draw(weighted(f"{name} near", {0: 2, -1: 2, 1: 1})) if edge >= 8 else 0)


def up_to(draw: Draw, name: str, length: int) -> int:
    """A part of a length."""
    how = draw(weighted(f"{name} is", {"full": 2, "edge": 4, "any": 3, "one_short": 1, "empty": 1}))
    if how == "edge":
        return distance(draw, name, length)
    if how == "any":
        return int(draw(below(f"{name} any", length + 1)))
    return {"full": length, "one_short": max(0, length - 1), "empty": 0}[how]
