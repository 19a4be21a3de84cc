"""The core obligations, and small cases that meet many of them at once."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator

from attncheck.harness.choices import Draw, one_of, weighted
from attncheck.harness.data.feature import Weights
from attncheck.harness.planner import Level, Obligation, Region, Row
from attncheck.kernels.case import Case
from attncheck.kernels.features import FEATURE_OF
from attncheck.kernels.features.definition import KernelFeature, evenly
from attncheck.kernels.generation.limits import fit_to_its_variant
from attncheck.kernels.planning import as_in_models, sizes
from attncheck.kernels.planning.layouts import with_layouts
from attncheck.kernels.planning.numbers import telling
from attncheck.kernels.planning.options import Options, pick, word_for

SHAPES, CALLS, CANDIDATES = 60, 3, 16
OPTION_DENSITIES = {0.15: 1, 0.3: 2, 0.5: 2}
MOST_HEAD_DIMS = 32  # of those that a backend declares
# The bound is narrower at a small head dim, and the large ones get their share at scale.
HEAD_DIMS = {64: 2, 128: 1, 16: 3, 32: 2, 8: 3, 4: 2, 5: 1, 20: 1, 33: 1, 40: 1, 80: 0.7, 192: 0.4, 256: 0.5}
V_DIMS = {"the same": 5, "a narrower": 1, "a wider": 1}
# Nearly every kernel has a path of its own for each of these.
PHASES = {
    "prefill": frozenset([("keys", sizes.SOME_TILES), ("relation", sizes.EQUAL)]),
    "decoding": frozenset([("keys", sizes.LONG), ("relation", sizes.DECODE)]),
}
DECODING_A_DRAFT = frozenset([("keys", sizes.LONG), ("relation", sizes.FEW)])  # one query sees all of a causal cache
# Kernels are tuned for the windows of GPT-OSS, Gemma 3 and Mistral, each with its head dim.
MODELS_WINDOWS = {128: 64, 1024: 128, 4096: 128}
NOT_TRIVIAL = ("more than 16 keys", True)


class Core:
    def __init__(self, options: Options, goes_far: bool) -> None:
        self.options, self.spec, self.goes_far = options, options.spec, goes_far
        self.possible = sizes.possible_levels(self.spec)
        self.factors: dict[str, Weights] = {
            "dtype": evenly(self.spec.dtypes, float32=1.5, float64=0.5),
            "variant": evenly(self.spec.variants or [None]),
            "head_dim": evenly(self._declared_head_dims()) if self.spec.head_dims else HEAD_DIMS,
            "v_dim": V_DIMS if options.can_have("v_dim") else {"the same": 1},
        }
        for factor, weights in sizes.FACTORS.items():
            self.factors[factor] = {
                name: weights[name] for name in weights if (factor, name) in self.possible
            } or weights

    def region(self) -> Region:
        obligations = [*self._of_options(), *self._of_sizes_and_types()]
        if self.goes_far:
            obligations += [*self._of_models_shapes(), *self._of_variants_in_decoding()]
        return Region(self._rows, self._draw, obligations, SHAPES, CALLS)

    def _declared_head_dims(self) -> list[int]:
        """All, or those that models use and an even spread of the others."""
        usual = [dim for dim in as_in_models.HEAD_DIMS if dim in (self.spec.head_dims or ())]
        others = sorted({*(self.spec.head_dims or ())} - {*usual}, reverse=True)
        return usual + others[:: max(1, -(-len(others) // (MOST_HEAD_DIMS - len(usual))))]

    def _of_options(self) -> Iterator[Obligation]:
        options = self.options
        for a, b in options.pairs:
            if a not in options.with_companions(b) and b not in options.with_companions(a):
                yield Obligation(f"{word_for(a)} with {word_for(b)}", frozenset([(a, True), (b, True)]), (a, b))
        for name in options.switches:
            yield Obligation(word_for(name), frozenset([(name, True)]), (name,))
            phases = PHASES | ({"decoding": DECODING_A_DRAFT} if "causal" in options.with_companions(name) else {})
            for phase, levels in phases.items():
                if levels <= self.possible:
                    yield Obligation(f"{word_for(name)} in {phase}", levels | {(name, True)}, (name,))
        yield from self._of_overhanging_queries()
        yield from self._of_models_windows()
        yield Obligation("no option", frozenset([("alone", None)]), ("out",))
        for name in (name for name in options.names if name not in options.always):
            yield Obligation(f"{word_for(name)} alone", frozenset([("alone", name), (name, True)]), (name,))

    def _of_overhanging_queries(self) -> Iterator[Obligation]:
        """The first queries then sit before the first key. Causal masking would hide what others do there."""
        relation = ("relation", sizes.MORE_QUERIES)
        for name in self.options.names if relation in self.possible else ():
            if FEATURE_OF[name].reach and self.options.with_companions(name) == {name}:
                not_causal = {("causal", False)} if name != "causal" and "causal" in self.options.names else set()
                needs = frozenset({relation, (name, True), *not_causal})
                yield Obligation(f"{word_for(name)} with {sizes.MORE_QUERIES}", needs, (name,))

    def _of_models_windows(self) -> Iterator[Obligation]:
        if "window" not in self.options.names or not PHASES["decoding"] <= self.possible:
            return
        for keys, dim in MODELS_WINDOWS.items():
            needs = {("window of", keys), ("window", True), ("relation", sizes.DECODE)}
            needs |= {("head_dim", dim)} if dim in self.factors["head_dim"] else set()
            needs |= {("grads", False)} if "grads" in self.options.switches else set()
            yield Obligation(f"a window of {keys:,} keys in decoding", frozenset(needs), ("window",))

    def _of_sizes_and_types(self) -> Iterator[Obligation]:
        named: dict[str, Level] = {dtype: ("dtype", dtype) for dtype in self.spec.dtypes}
        named |= {f"the variant {name}": ("variant", name) for name in self.spec.variants}
        named |= {
            f"head dim {dim}": ("head_dim", dim)
            for dim in (self.factors["head_dim"] if self.spec.head_dims else (64, 128))
        }
        named |= {f"{name} head dim for v": ("v_dim", name) for name in list(self.factors["v_dim"])[1:]}
        named |= {name: (factor, name) for factor in sizes.FACTORS for name in self.factors[factor]}
        for name, level in named.items():
            yield Obligation(name, frozenset([level]), ("out",))
            is_rare = level[0] == "head_dim" and level[1] not in as_in_models.HEAD_DIMS
            if "grads" in self.options.switches and not is_rare:
                yield Obligation(f"{name} in backward", frozenset([level, ("grads", True)]), ("grads",))
        for name in (name for name in sizes.ODD_SHAPES if ("odd shape", name) in self.possible):
            plainly = [("alone", None), ("grads", False)] if "grads" in self.options.switches else [("alone", None)]
            yield Obligation(name, frozenset([("odd shape", name), *plainly]), ("out",))
        if any(("keys", name) in self.possible for name in (sizes.ONE_TILE, sizes.SOME_TILES)):
            yield Obligation(NOT_TRIVIAL[0], frozenset([NOT_TRIVIAL]), ("out",), may_be_declined=False)

    def _of_models_shapes(self) -> Iterator[Obligation]:
        """As training calls the kernel: with nothing but causal masking, or not even that."""
        names, switches = self.options.names, self.options.switches
        first_variant = ("variant", next(iter(self.spec.variants), None))
        masks: dict[str, list[Level]] = {"": [("alone", None)]}
        if "causal" in names and "causal" not in self.options.always:
            masks[", causal"] = [("alone", "causal"), ("causal", True)]
        for shape, (words, levels) in itertools.product(sizes.MODELS_SHAPES, masks.items()):
            if ("odd shape", shape) not in self.possible:
                continue
            needs = frozenset([("odd shape", shape), first_variant, *levels])
            if "grads" in switches:
                yield Obligation(f"{shape}{words}, in backward", needs | {("grads", True)}, ("grads",))
                needs |= {("grads", False)}
            yield Obligation(f"{shape}{words}", needs, ("out",))

    def _of_variants_in_decoding(self) -> Iterator[Obligation]:
        for name in self.spec.variants if PHASES["decoding"] <= self.possible else ():
            yield Obligation(f"the variant {name} in decoding", PHASES["decoding"] | {("variant", name)}, ("out",))

    def levels(self, case: Case) -> Iterator[Level]:
        options = self.options
        yield from (("dtype", case.dtype), ("variant", case.variant), ("head_dim", case.head_dim))
        yield from ((name, case.has(name)) for name in options.switches)
        yield "v_dim", list(V_DIMS)[(case.out_dim != case.head_dim) + (case.out_dim > case.head_dim)]
        yield from sizes.size_levels(case)
        if any(keys > 16 for _, keys in case.lengths):
            yield NOT_TRIVIAL
        if case.window and case.window[0] is not None:
            yield "window of", case.window[0] + 1
        on = {name for name in options.names if case.has(name)}
        yield from (("alone", name) for name in on if on == options.with_companions(name))
        if on == options.always:
            yield "alone", None

    def _rows(self, rng: random.Random, given: Row) -> Iterator[Row]:
        density = 0.0 if "alone" in given else pick(rng, OPTION_DENSITIES)
        # A mask has many patterns and shapes to get through.
        chances = {name: density * (1.3 if FEATURE_OF[name].pattern else 1) for name in self.options.names}
        chances |= {name: density / 2 for name in chances if FEATURE_OF[name].on_request}
        chances |= {name: 0.5 for name in ("grads", "group") if name in self.options.switches}
        for _ in range(CANDIDATES):
            row = {name: pick(rng, weights) for name, weights in self.factors.items()}
            yield row | self.options.row(rng, given, chances) | given

    def _draw(self, draw: Draw, row: Row) -> Case:
        case, features = self.options.draw(draw, row, density=0.3)
        for name in (name for name in ("mask", "bias") if case.has(name)):
            shapes = evenly(self.spec.mask_shapes, bhqk=2, b1qk=1.5)
            is_prefill = PHASES["prefill"] <= set(row.items())
            whole = {shape: 1.0 for shape in shapes if shape.endswith("qk") and is_prefill}
            case = case.edit(**{f"{name}_shape": draw(weighted(f"{name}_shape {is_prefill}", whole or shapes))})
        case = with_layouts(draw, case, self.spec)
        return self._finished(draw, self._with_sizes(draw, case, row), features, row)

    def draw_plainly(self, draw: Draw, row: Row, like: Case | None) -> Case:
        """Only what the row asks for; with `like`, on that case's types and sizes."""
        defaults: Row = {"keys": sizes.ONE_TILE, "relation": sizes.EQUAL, "edge": sizes.WHOLE, "head_dim": 64}
        if like:
            defaults |= {name: value for name, value in sizes.size_levels(like) if name in sizes.FACTORS}
            defaults |= {"dtype": like.dtype, "variant": like.variant, "head_dim": like.head_dim}
        else:
            defaults["relation"] = draw(one_of("plain relation", (sizes.EQUAL, sizes.MORE_KEYS)))
        if NOT_TRIVIAL[0] in row and defaults["keys"] == sizes.SHORT:
            defaults["keys"] = sizes.ONE_TILE
        case, features = self.options.draw(draw, defaults | row, density=0.0)
        case = self._with_sizes(draw, case, defaults | row)
        if like and not row.keys() & {*sizes.FACTORS, "odd shape", NOT_TRIVIAL[0]}:
            case = case.edit(batch=like.batch, kv_heads=like.kv_heads, q_len=like.q_len, kv_len=like.kv_len)
        if like and like.has("group") and "odd shape" not in row:
            case = case.edit(group=like.group)
        if row.get("variant") in (self.spec.limits_with or ()):
            case = fit_to_its_variant(case, self.spec, [name for name, value in row.items() if value is True])
        return self._finished(draw, case, features, row)

    def _with_sizes(self, draw: Draw, case: Case, row: Row) -> Case:
        case, dim = sizes.with_sizes(draw, case, row, self.spec), row["head_dim"]
        if "odd shape" in row:
            return case.edit(**sizes.NAMED_SHAPES[row["odd shape"]])
        others = {
            "a narrower": [other for other in self.factors["head_dim"] if dim / 4 <= other < dim],
            "a wider": [other for other in self.factors["head_dim"] if dim < other <= dim * 4],
        }.get(row.get("v_dim", ""))
        return case.edit(v_dim=draw(one_of("planned v_dim", others))) if others else case

    def _finished(self, draw: Draw, case: Case, features: list[KernelFeature], row: Row) -> Case:
        if keys := row.get("window of"):
            case = case.edit(batch=1, kv_heads=1, group=min(2, case.group), q_len=1, kv_len=keys * 5 // 4 + 3)
        for feature in features:
            if draw_of_it := feature.draw_to_matter or feature.draw:
                case = case.edit(**draw_of_it(draw, case, self.spec))
        if keys:
            case = case.edit(window=(keys - 1, None))
        return telling(draw, case.edit(empty_rows=case.empty_rows or case.q_len > case.kv_len), self.spec)
