"""The space of cases, defined once. The sweep and Hypothesis both draw from it, each through a Chooser."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from attncheck.harness.chooser import Chooser, Weights
from attncheck.kernels.case import LAYOUT_FIELDS, Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURE_OF
from attncheck.kernels.features.definition import evenly as _evenly
from attncheck.kernels.generation.cost import capped, trimmed
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.generation.sizes import draw_sequences, draw_sizes, up_to, window_side

DRAWN_FIRST = "causal scale softcap alibi sinks dropout_p return_lse mask mask_shape bias bias_holes bias_shape bias_float32 key_mask empty_rows cache_rows shared_prefix append rotary rotary_partial nan_slots grads forward_between refilled sliced_vectors mode logits offset values upstream"  # noqa: E501
OPTIONS = {name: dict(FEATURE_OF[name].values) for name in (*DRAWN_FIRST.split(), *LAYOUT_FIELDS)}
OFTEN = {name: 0 if feature.on_request else feature.often for name, feature in FEATURE_OF.items()}
CACHE_OPTIONS = ("cache_rows", "append", "rotary", "kv_starts", "page_size", "storage")

# A layout is no different from the plain one unless this size is above 1.
NEEDS_TWO: dict[Any, str] = dict.fromkeys(("broadcast_heads", "transposed", "heads_first", "more_heads"), "kv_heads")
NEEDS_TWO["broadcast_batch"] = "batch"
SPAN_TILES = {"pinholes", "documents", "blocks", "suffix"}  # on a small case these are just random masks
TIED: Weights = {(): 2, ("v_layout",): 2.5, ("v_layout", "q_layout"): 1}
# Where to look while a backend has taken nothing: even the pickiest take a plain case with some model's sizes.
_PLAIN_CASE = {"density": (0.08,), "family": ("dense",), "allowance": (1_200_000,), "kv_len_near": (0,)}
USUAL_CHOICES: dict[str, tuple[Any, ...]] = _PLAIN_CASE | {
    "relation": ("equal", "equal", "decode", "few"),
    "kv_len": (128, 128, 256, 16),
    "head_dim": (16, 32, 64, 64, 128, 128, 256),
    "batch": (1, 1, 2),
    "kv_heads": (1, 1, 2, 4, 8),
    "group": (1, 1, 1, 1, 2, 4, 8, 16),
}


def draw_case(choose: Chooser, spec: Spec, wanted: Collection[str] = (), largest: float = 1e9) -> Case:
    """A case inside the limits, with the `wanted` fields on where it can, costing about `largest` at most."""
    # Some cases have few features and some many: fast paths need the one, interactions the other.
    density = choose.pick("density", {0.08: 1.5, 0.2: 3, 0.35: 4, 0.55: 2})
    cached = any(name in wanted for name in CACHE_OPTIONS)
    family = "cache" if cached else choose.pick("family", {"dense": 6, "cache": 2, "packed": 1})
    if "sequences" in wanted or (wanted and not cached):
        family = "packed" if "sequences" in wanted else "dense"

    def on(name: str) -> bool:
        if name in spec.missing:
            return False
        if name in CACHE_OPTIONS:
            return name in wanted or (family == "cache" and choose.chance(name, 0.35))
        return name in wanted or choose.chance(name, min(0.9, density * OFTEN.get(name, 1)))

    fields = {name: choose.pick(name, _declared(name, spec)) for name in OPTIONS if on(name)}
    # A soft cap flattens a common offset and a sink swamps it, so mostly an offset comes without them.
    if "offset" in fields and choose.chance("bare_offset", 0.75):
        fields = {name: value for name, value in fields.items() if name in wanted or name not in ("softcap", "sinks")}
    if "k_layout" in fields:  # real callers lay k and v out alike, and often q too
        fields |= dict.fromkeys(choose.pick("tied", TIED), fields["k_layout"])
    plural = {*wanted, *(NEEDS_TWO.get(fields.get(name)) for name in LAYOUT_FIELDS[:3])}
    patterns = {fields.get("mask"), fields.get("bias") and fields.get("bias_holes")}
    tiled = bool(patterns & SPAN_TILES) and choose.chance("tiled", 0.4)
    case = Case(seed=choose.below("seed", 2**16)).edit(
        dtype=choose.pick("dtype", _evenly(spec.dtypes, float32=1.5)),
        variant=choose.pick("variant", _evenly(spec.variants or [None])),
        **fields,
        **draw_sizes(choose, spec, plural, tiled),
    )
    case = trimmed(case, spec, choose, largest)

    late: dict[str, Any] = {}
    if on("window"):
        sides = choose.pick("window_sides", {"left": 4, "both": 4, "right": 1})
        left, right = (window_side(choose, name, max(case.q_len, case.kv_len)) for name in ("left", "right"))
        late["window"] = (None if sides == "right" else left, None if sides == "left" else right)
    if on("kv_lens") or family == "cache":
        late["kv_lens"] = tuple(up_to(choose, f"kv_lens{b}", case.kv_len) for b in range(min(case.batch, 4)))
    if on("kv_starts"):
        late["kv_starts"] = tuple(up_to(choose, f"start{b}", n) for b, n in enumerate(late["kv_lens"]))
    if on("page_size"):
        size = choose.pick("page_size", {size: 1 + 2 * (size < case.kv_len) for size in spec.page_sizes})
        late["page_size"] = size
        if (past := choose.pick("past_page_edge", {None: 4, 0: 3, 1: 2, -1: 1})) is not None:
            late["kv_lens"] = tuple(max(1, n // size) * size + past for n in late["kv_lens"])
    if on("storage"):
        late["storage"] = choose.pick("storage", _evenly(spec.storages))
    if family == "packed":
        late["sequences"] = draw_sequences(choose, min(case.q_len, 300), min(case.kv_len, 300))
    return capped(fit(case.edit(**late), spec), spec, largest)


def _declared(name: str, spec: Spec) -> Weights:
    """Fitting would turn every shape that a backend lacks into its first one, and starve the others."""
    options = OPTIONS[name]
    if name.endswith("_shape"):
        return {shape: weight for shape, weight in options.items() if shape in spec.mask_shapes} or options
    return options
