"""The space of a kernel's cases, as the body of one Hypothesis strategy."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from attncheck.harness.choices import Draw, Usual, below, chance, one_of, usually, weighted
from attncheck.kernels.case import CACHE_FIELDS, Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURE_OF, FEATURES
from attncheck.kernels.features.definition import KernelFeature, evenly
from attncheck.kernels.generation.combinations import companions, exclusive_groups, required
from attncheck.kernels.generation.cost import ALLOWANCES, affordable
from attncheck.kernels.generation.limits import fit_to_its_variant
from attncheck.kernels.numbers.sizes import draw_sizes, usual_sizes

# Some cases have few features and some many: fast paths need the one, interactions the other.
DENSITIES = {0.08: 1.5, 0.2: 3, 0.35: 4, 0.55: 2}
FAMILIES = {"dense": 6, "cache": 2, "packed": 1}
FIELDS_OF_FAMILY = {"dense": (), "cache": CACHE_FIELDS, "packed": ("sequences",)}
LAID_OUT_LIKE_K = {(): 2, ("v_layout",): 2.5, ("v_layout", "q_layout"): 1}
# A layout is no different from the plain one unless this size is above 1.
SIZE_FOR_LAYOUT = dict.fromkeys(("broadcast_heads", "transposed", "heads_first", "more_heads"), "kv_heads")
SIZE_FOR_LAYOUT["broadcast_batch"] = "batch"
SPAN_TILES = {"pinholes", "documents", "blocks", "suffix"}  # on a small case these are just random masks


def draw_case(draw: Draw, spec: Spec, wanted: Collection[str], fixed: Mapping[str, Any], largest: float) -> Case:
    wanted = {*wanted, *required(spec)}
    features = _draw_features(draw, spec, wanted, fixed)
    case = Case().edit(
        dtype=draw(weighted("dtype", evenly(spec.dtypes, float32=1.5))),
        variant=draw(one_of("variant", spec.variants)) if spec.variants else None,
        seed=draw(below("seed", 2**16)),
    )
    case = case.edit(**draw_values(draw, spec, features))
    case = _as_callers_have_it(draw, case, wanted)
    case = case.edit(**draw_sizes(draw, spec, _sizes_above_one(case, wanted), _draw_whole_tiles(draw, case)))
    case = affordable(draw, case, spec, largest)
    for feature in features:
        if feature.draw:
            case = case.edit(**feature.draw(draw, case, spec))
    case = _with_one_of_each_group(draw, case.edit(**fixed), spec, {*wanted, *fixed})
    return fit_to_its_variant(case, spec, {*wanted, *fixed})


def usual_choices(spec: Spec) -> Usual:
    """Where to look while a backend has taken nothing: even the pickiest take a plain case with some model's sizes."""
    plain = usually("density", DENSITIES, 0.08) | usually("family", FAMILIES, "dense")
    return plain | usually("allowance", ALLOWANCES, max(ALLOWANCES)) | usual_sizes(spec)


def _draw_features(draw: Draw, spec: Spec, wanted: set[str], fixed: Mapping[str, Any]) -> list[KernelFeature]:
    """Which are on."""
    density, family = draw(weighted("density", DENSITIES)), _draw_family(draw, spec, wanted)
    on = {name for name in wanted if name in FEATURE_OF and name not in spec.missing}
    on |= {"dense": set(), "cache": {"kv_lens"}, "packed": {"sequences"}}[family]
    on |= {brought for name in on for brought in companions(name, spec)}
    ruled_out = {*spec.missing, *fixed, *(other for name in on for other in FEATURE_OF[name].never_with)}
    if family != "cache":
        ruled_out.update(CACHE_FIELDS)
    return joined_by_chance(draw, spec, on, ruled_out, density, fixed)


def joined_by_chance(
    draw: Draw, spec: Spec, on: set[str], ruled_out: set[str], density: float, fixed: Collection[str] = ()
) -> list[KernelFeature]:
    """The features that are on, and others that go with them."""
    for feature in FEATURES:
        if feature.field in on or feature.field in ruled_out or not _can_join(feature, on, fixed):
            continue
        if draw(chance(feature.field, feature.probability(density))):
            on.update((feature.field, *companions(feature.field, spec)))
    return [feature for feature in FEATURES if feature.field in on]


def _can_join(feature: KernelFeature, on: set[str], fixed: Collection[str]) -> bool:
    if feature.on_request or not feature.often or not on.isdisjoint(feature.never_with):
        return False
    return not feature.needs or any(name in on or name in fixed for name in feature.needs)


def _draw_family(draw: Draw, spec: Spec, wanted: set[str]) -> str:
    """How the keys are stored."""
    ruled_out = set(spec.missing)
    for name in wanted & FEATURE_OF.keys():
        ruled_out.update(FEATURE_OF[name].never_with)
    possible = {"dense": FAMILIES["dense"]}
    for family, fields in FIELDS_OF_FAMILY.items():
        if wanted.intersection(fields):
            return family
        if not ruled_out.issuperset(fields):
            possible[family] = FAMILIES[family]
    return draw(weighted("family", possible))  # type: ignore[no-any-return]


def draw_values(draw: Draw, spec: Spec, features: list[KernelFeature]) -> dict[str, Any]:
    """Of the features whose values do not depend on the sizes."""
    fields = {}
    for feature in features:
        values = feature.values_for(spec)
        if values and not feature.draw:
            fields[feature.field] = draw(weighted(feature.field, values)) if len(values) > 1 else next(iter(values))
    return fields


def _as_callers_have_it(draw: Draw, case: Case, wanted: set[str]) -> Case:
    # A soft cap flattens a common offset and a sink swamps it, so mostly an offset comes without them.
    if case.offset and draw(chance("bare offset", 0.75)):
        case = case.without(*({"softcap", "sinks"} - wanted))
    if case.has("k_layout"):  # real callers lay k and v out alike, and often q too
        case = case.edit(**dict.fromkeys(draw(weighted("laid out like k", LAID_OUT_LIKE_K)), case.k_layout))
    return case


def _with_one_of_each_group(draw: Draw, case: Case, spec: Spec, wanted: set[str]) -> Case:
    """Fitting would always keep the first of the features that exclude each other."""
    wanted = wanted | {other for name in wanted & FEATURE_OF.keys() for other in companions(name, spec)}
    for index, group in enumerate(exclusive_groups(spec)):
        on = [name for name in group if case.has(name)]
        if len(on) > 1:
            kept = draw(one_of(f"exclusive {index}", [name for name in on if name in wanted] or on))
            lost = {name for name in on if name != kept}
            case = case.without(*lost, *(name for name in FEATURE_OF if lost.intersection(companions(name, spec))))
    return case


def _sizes_above_one(case: Case, wanted: set[str]) -> set[str]:
    layouts = (case.q_layout, case.k_layout, case.v_layout)
    return wanted | {SIZE_FOR_LAYOUT[layout] for layout in layouts if layout in SIZE_FOR_LAYOUT}


def _draw_whole_tiles(draw: Draw, case: Case) -> bool:
    return bool({case.mask, case.bias_holes} & SPAN_TILES) and draw(chance("whole tiles", 0.4))
