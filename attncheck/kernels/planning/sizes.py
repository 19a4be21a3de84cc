"""The sizes of the plan's core cases: classes of lengths, and a case in each."""

from __future__ import annotations

import math
from collections.abc import Iterator

from attncheck.harness.choices import Draw, one_of, weighted
from attncheck.harness.data.feature import Weights
from attncheck.harness.planner import Level, Row
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.generation.cost import cost
from attncheck.kernels.generation.limits import fit

SHORT, ONE_TILE, SOME_TILES, LONG = "up to 16 keys", "17 to 64 keys", "65 to 400 keys", "over 400 keys"
EQUAL, DECODE, FEW = "equal lengths", "one query", "2 to 8 queries"
MORE_KEYS, MORE_QUERIES = "more keys than queries", "more queries than keys"
WHOLE, ONE_PAST, ONE_SHORT, RAGGED = "whole tiles", "one key past a tile", "one key short of a tile", "a ragged tile"

FACTORS: dict[str, Weights] = {
    "keys": {SHORT: 1.2, ONE_TILE: 1.8, SOME_TILES: 4.5, LONG: 1.3},
    "relation": {EQUAL: 3, DECODE: 2, FEW: 1.5, MORE_KEYS: 3, MORE_QUERIES: 1.5},
    "edge": {WHOLE: 3, ONE_PAST: 2.5, ONE_SHORT: 1.2, RAGGED: 1.5},
}
LONGEST = {SHORT: 16, ONE_TILE: 64, SOME_TILES: 400, LONG: math.inf}
# A large power of two is the edge of every smaller tile too.
TILE_EDGES: dict[str, Weights] = {
    SHORT: {2: 1, 3: 1, 5: 1, 8: 1, 15: 1},
    ONE_TILE: {32: 1, 64: 1},
    SOME_TILES: {64: 1, 96: 0.5, 128: 3, 192: 1, 256: 3.5, 320: 0.5},
    LONG: {512: 2, 768: 0.5, 1024: 2, 2048: 1},
}
PAST_THE_EDGE: dict[str, Weights] = {
    WHOLE: {0: 1},
    ONE_PAST: {1: 1},
    ONE_SHORT: {-1: 1},
    RAGGED: {-7: 1, 2: 1, 16: 1, 21: 1},
}
QUERIES = {16: 1, 17: 1, 32: 1, 33: 1, 45: 1, 64: 3, 65: 2, 100: 1, 128: 1, 129: 1, 192: 1}

MOST_TILES = 100  # of 32 x 32 scores, over all heads: an interpreted kernel takes milliseconds for each
MOST_COST = 120_000
CUTS = (("batch", 2), ("kv_heads", 2), ("group", 3), ("batch", 1), ("group", 2), ("kv_heads", 1))

# Shapes that code treats apart, by design or by mistake.
ODD_SHAPES: dict[str, Row] = {
    "one query and one key": {"batch": 1, "q_heads": 1, "kv_heads": 1, "q_len": 1, "kv_len": 1},
    "sizes that all coincide": dict.fromkeys(("batch", "q_heads", "kv_heads", "q_len", "kv_len", "head_dim"), 4)
    | dict.fromkeys(("q_layout", "k_layout", "v_layout"), "transposed"),
    "latent attention": {"head_dim": 192, "v_dim": 128},
}
# A GPU kernel is compiled once without bounds checks, for lengths that fill its tiles, and once with them.
MODELS_SHAPES: dict[str, Row] = {
    f"head dim {dim} on {tiles} tiles": {"head_dim": dim, "v_dim": None, "q_len": length, "kv_len": length}
    for dim in (64, 128)
    for tiles, length in (("whole", 256), ("ragged", 203))
}
NAMED_SHAPES = ODD_SHAPES | MODELS_SHAPES


def size_levels(case: Case) -> Iterator[Level]:
    queries, keys = max(case.sequences or [(case.q_len, case.kv_len)], key=math.prod)
    yield "keys", next(name for name, longest in LONGEST.items() if keys <= longest)
    if keys > 16:
        yield "edge", {0: WHOLE, 1: ONE_PAST, 31: ONE_SHORT}.get(keys % 32, RAGGED)
    if queries >= keys:
        yield "relation", EQUAL if queries == keys else MORE_QUERIES
    elif queries <= 8:
        yield "relation", DECODE if queries == 1 else FEW
    else:
        yield "relation", MORE_KEYS
    for name, fields in NAMED_SHAPES.items():
        if fields.items() <= vars(case).items():
            yield "odd shape", name


def possible_levels(spec: Spec) -> set[Level]:
    lengths = (1, 2, 16, 31, 32, 33, 45, 64, 128, 129, 300, 512)
    cases = [Case(q_len=queries, kv_len=keys, empty_rows=True) for queries in lengths for keys in lengths]
    cases += [Case().edit(**fields) for fields in NAMED_SHAPES.values()]
    return {level for case in cases for level in size_levels(fit(case, spec))}


def with_sizes(draw: Draw, case: Case, row: Row, spec: Spec) -> Case:
    keys = _draw_keys(draw, row["keys"], row["edge"])
    if keys > 480 and (spec.equal_lengths or row["relation"] not in (DECODE, FEW)):  # or it would be no small case
        keys = keys % 32 + (512 if row["relation"] == MORE_KEYS else 416)
    groups = {2: 3, 3: 2, 4: 2, 7: 0.7, 8: 1, 16: 1}
    case = case.edit(
        batch=draw(weighted("planned batch", {1: 1, 2: 4, 3: 1.5})),
        kv_heads=draw(weighted("planned kv_heads", {1: 1, 2: 4, 3: 1})),
        group=draw(weighted("planned group", groups)) if row.get("group") else 1,
        q_len=_draw_queries(draw, row["relation"], keys),
        kv_len=keys,
        head_dim=row["head_dim"],
    )
    for name, most in CUTS:
        if _is_too_large(fit(case, spec) if spec.equal_lengths else case):
            case = case.edit(**{name: min(most, getattr(case, name))})
    return case


def _is_too_large(case: Case) -> bool:
    tiles = case.batch * case.kv_heads * -(-case.group * case.q_len // 32) * -(-case.kv_len // 32)
    return tiles > MOST_TILES or cost(case) > MOST_COST


def _draw_keys(draw: Draw, name: str, edge: str) -> int:
    if name == SHORT:
        return int(draw(weighted(name, TILE_EDGES[name])))
    past = draw(weighted(edge, PAST_THE_EDGE[edge]))
    shortest = max(longest for longest in LONGEST.values() if longest < LONGEST[name])
    edges = {keys: weight for keys, weight in TILE_EDGES[name].items() if shortest < keys + past <= LONGEST[name]}
    return int(draw(weighted(f"{name} {edge}", edges)) + past)


def _draw_queries(draw: Draw, relation: str, keys: int) -> int:
    if relation == DECODE:
        return 1
    if relation == FEW:
        return max(1, min(keys - 1, draw(one_of("few queries", (2, 3, 4, 5, 8)))))
    if relation == MORE_QUERIES:
        return keys + int(draw(one_of("more queries by", (1, 3, 16, 32, 64))))
    if relation == MORE_KEYS:
        fewer = {count: weight for count, weight in QUERIES.items() if count < keys}
        return int(draw(weighted("fewer queries", fewer or {max(1, keys - 2): 1})))
    return keys
