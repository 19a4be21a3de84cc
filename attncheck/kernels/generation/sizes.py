"""The space's sizes: lengths at the edges of tiles, heads, head dims, and how they stand to each other."""

from collections.abc import Collection
from typing import Any

from attncheck.harness.chooser import Chooser

Weights = dict[Any, float]
from attncheck.kernels.contract import Spec

TINY: Weights = {1: 2, 2: 1.5, 3: 1.5, 4: 1, 5: 1, 6: 0.5, 7: 0.5}
TILE_EDGES: Weights = {8: 2, 16: 3, 32: 3.5, 48: 1, 64: 7, 96: 1, 128: 4.5, 160: 0.3, 192: 2.5, 256: 2.5, 320: 0.5}
TILE_EDGES |= {384: 0.5, 512: 1.5, 768: 0.3, 1024: 0.8, 2048: 0.5, 4096: 0.3, 8192: 0.1}
LONG: Weights = {16384: 0.05, 32768: 0.15, 65536: 0.4}
WIDE_WINDOWS: Weights = {2**8: 1, 2**12: 1, 2**15: 1, 2**16: 1, 2**17: 1}  # as models have, on a short prompt
HEAD_DIMS: Weights = {1: 2, 2: 3, 3: 2, 4: 4, 5: 1, 7: 1, 8: 6, 12: 1, 16: 6, 20: 1, 24: 1, 32: 3, 33: 0.7}
HEAD_DIMS |= {40: 1, 48: 0.7, 59: 0.3, 64: 3, 65: 0.3, 72: 0.5, 80: 0.7, 96: 0.7, 111: 0.3, 128: 1.5}
HEAD_DIMS |= {160: 0.4, 192: 0.4, 203: 0.2, 256: 0.6, 320: 0.1, 512: 0.15, 576: 0.1}
BATCHES: Weights = {1: 50, 2: 30, 3: 10, 4: 3, 5: 2, 9: 1, 17: 0.7, 33: 0.5, 65: 0.5, 257: 0.5, 65537: 0.15}
KV_HEADS: Weights = {1: 45, 2: 32, 3: 10, 4: 5, 5: 2, 8: 2, 12: 1, 17: 0.7, 33: 0.5, 65: 0.4, 300: 0.4}
GROUPS: Weights = {1: 50, 2: 20, 3: 12, 4: 6, 5: 2, 6: 2, 7: 2, 8: 3, 16: 1, 33: 0.4}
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


def _length(choose: Chooser, name: str, edges: Weights = LENGTHS) -> int:
    edge = choose.pick(name, edges)
    if edge in TINY:
        return int(edge)
    near = choose.pick(f"{name}_near", NEAR)
    return int(edge + (choose.below(f"{name}_past", edge // 2) if near == "anywhere" else near))


def _lengths(choose: Chooser, relation: str) -> tuple[int, int]:
    """The numbers of queries and of keys."""
    if relation == "whole_tiles":
        kv_len = choose.pick("whole_kv_len", WHOLE_TILES)
        return (kv_len if choose.chance("whole_square", 0.7) else choose.pick("whole_q_len", WHOLE_TILES)), kv_len
    kv_len = _length(choose, "kv_len", LONG_CACHES if relation == "long_cache" else LENGTHS)
    if relation in ("equal", "decode"):
        return (kv_len if relation == "equal" else 1), kv_len
    if relation in ("few", "long_cache"):
        return choose.pick("few", FEW | ({1: 6} if relation == "long_cache" else {})), kv_len
    if relation == "nearly_equal":
        return max(1, kv_len + choose.pick("more_queries", dict.fromkeys((-1, 1, -2, 2), 1))), kv_len
    other = _length(choose, "q_len")
    if relation == "shorter_by_edge":
        return kv_len, kv_len + other
    return (other if relation == "free" else kv_len + other), kv_len


def draw_sizes(choose: Chooser, spec: Spec, plural: Collection[str | None], tiled: bool) -> dict[str, Any]:
    """`plural` names the sizes that must be above 1, and `tiled` asks for a whole tile of queries and keys."""
    relation = "whole_tiles" if tiled else choose.pick("relation", RELATIONS)
    q_len, kv_len = _lengths(choose, relation)
    plural = {*plural, "batch", "group"} if relation == "long_cache" else plural
    dims = HEAD_DIMS if spec.head_dims is None else {dim: HEAD_DIMS.get(dim, 0.5) for dim in spec.head_dims}
    sizes = {
        "batch": max(choose.pick("batch", BATCHES), 1 + ("batch" in plural)),
        "kv_heads": max(choose.pick("kv_heads", KV_HEADS), 1 + ("kv_heads" in plural)),
        "group": max(choose.pick("group", GROUPS), 1 + ("group" in plural)),
        "q_len": q_len,
        "kv_len": kv_len,
        "head_dim": choose.pick("head_dim", dims),
    }
    if choose.chance("coincidence", 0.06):  # code that tells axes apart by their sizes
        name, like = choose.pick("coinciding", COINCIDENCES)
        sizes[name] = sizes["kv_heads"] * sizes["group"] if like == "q_heads" else sizes[like]
    if choose.chance("other_v_dim", 0.25):
        # Latent attention's v is the power of two below k's head dim, which adds a rotary part to it.
        below = 1 << max(0, (sizes["head_dim"] - 1).bit_length() - 1)
        sizes["v_dim"] = below if choose.chance("latent", 0.35) else choose.pick("v_dim", dims)
    if spec.compiles:  # each new shape costs a compile
        q_len, kv_len = choose.pick("shape", {(5, 5): 1, (3, 131): 1, (129, 129): 1})
        sizes = {"batch": 2, "kv_heads": 2, "group": 2, "q_len": q_len, "kv_len": kv_len, "head_dim": 16}
    return sizes


def _reach(choose: Chooser, name: str, length: int) -> int:
    """A distance from 0 up to about `length`."""
    # Only long sequences have room for the far edges, so they spend themselves on those.
    options = {edge: weight * (1 + 2 * (4 * edge >= length)) for edge, weight in LENGTHS.items() if edge <= length}
    edge = choose.pick(name, {0: 4, length: 1} | options)
    return int(edge + (choose.pick(f"{name}_near", {0: 2, -1: 2, 1: 1}) if edge >= 8 else 0))


def window_side(choose: Chooser, name: str, length: int) -> int:
    return (
        choose.pick(f"{name}_wide", WIDE_WINDOWS)
        if choose.chance(f"{name}_wide", 0.06)
        else _reach(choose, name, length)
    )


def up_to(choose: Chooser, name: str, length: int) -> int:
    kind = choose.pick(f"{name}_kind", {"edge": 4, "any": 3, "full": 2, "one_short": 1, "empty": 1})
    if kind == "edge":
        return _reach(choose, name, length)
    return (
        choose.below(name, length + 1)
        if kind == "any"
        else {"full": length, "one_short": max(0, length - 1)}.get(kind, 0)
    )


def draw_sequences(choose: Chooser, q_len: int, kv_len: int) -> tuple[tuple[int, int], ...]:
    indices = range(choose.pick("sequence_count", {2: 4, 3: 4, 1: 1, 5: 1}))
    queries = [up_to(choose, f"queries{index}", q_len) for index in indices]
    keys = {"equal": queries, "equal_in_total": queries[::-1]}.get(
        choose.pick("key_counts", {"equal": 3, "equal_in_total": 1, "free": 5})
    ) or [up_to(choose, f"keys{index}", kv_len) for index in indices]
    return tuple(zip(queries, keys, strict=True))
