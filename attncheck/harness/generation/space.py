"""The space of cases, defined once. The sweep and Hypothesis both draw from it, each through a Chooser."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, get_args

from attncheck.harness.case import LAYOUT_FIELDS, Case, Layout, Logits, MaskShape, Pattern, Upstream, Values
from attncheck.harness.contract import Spec
from attncheck.harness.generation.chooser import Chooser, Weights
from attncheck.harness.generation.cost import capped, trimmed
from attncheck.harness.generation.limits import fit
from attncheck.harness.generation.sizes import draw_sequences, draw_sizes, up_to, window_side


def _evenly(options: Sequence[Any], **heavier: float) -> Weights:
    return {option: heavier.get(str(option), 1.0) for option in options}


PATTERNS = _evenly(
    get_args(Pattern), random=3, prefix=3, suffix=1.5, blocks=2, documents=1.5, pinholes=2, none=0.3, all=0.5
)
LAYOUTS = _evenly(get_args(Layout)[1:], guarded=3, transposed=5, broadcast_heads=2.5, huge_stride=0.4)
GRADS = {("q", "k", "v", "bias"): 8, ("q", "k", "v"): 2} | _evenly(
    [("q",), ("k",), ("v",), ("bias",), ("q", "k"), ("k", "v"), ("q", "v"), ("v", "bias")]
)

# Each optional field of a Case, with the values it takes when it is on.
OPTIONS: dict[str, Weights] = {
    "causal": {True: 1},
    "scale": _evenly([1.0, 0.5, 0.125, 0.3, 0.02, 2.0, 0.0, -1.0, -0.25]),
    "softcap": _evenly([1.0, 0.3, 2.5, 10.0, 50.0]),
    "alibi": {True: 1},
    "sinks": {"normal": 3, "high": 1, "low": 1},
    "dropout_p": {0.5: 1.5, 0.25: 1, 0.1: 1, 0.75: 1, 0.02: 0.5},
    "return_lse": {True: 1},
    "mask": PATTERNS,
    "mask_shape": _evenly(get_args(MaskShape)[1:]),
    "bias": {"normal": 2, "fine": 2.5, "zero": 1, "large": 1, "shifted": 0.5, "sentinel": 1},
    "bias_holes": PATTERNS,
    "bias_shape": _evenly(get_args(MaskShape)[1:]),
    "bias_float32": {True: 1},
    "key_mask": _evenly(["right", "left", "both", "empty_row"]),
    "empty_rows": {True: 1},
    "cache_rows": {True: 1},
    "shared_prefix": {True: 1},
    "append": {True: 1},
    "rotary": _evenly(["halves", "interleaved"]),
    "rotary_partial": {True: 1},
    "nan_slots": {True: 1},
    "grads": GRADS,
    "forward_between": {True: 1},
    "refilled": {True: 1},
    "sliced_vectors": {True: 1},
    "mode": _evenly(["no_grad", "inference_mode"]),
    "logits": _evenly(get_args(Logits)[1:-1], zero=2, needle=2),  # the last is a needle's simplest form
    "offset": {100.0: 2, -100.0: 4, -200.0: 3, 16.0: 0.5, -16.0: 0.5, -2e4: 1, 2e4: 0.3, -1e5: 1, 1e5: 0.3},
    "values": _evenly(get_args(Values)[1:], one_hot=3),
    "upstream": _evenly(get_args(Upstream)[1:]),
    **dict.fromkeys(LAYOUT_FIELDS, LAYOUTS),
}
# How often a field is on, as a multiple of the case's density of features.
OFTEN = {"causal": 1.5, "grads": 1.4, "logits": 1.4, "empty_rows": 1.5, "mode": 0.6, "refilled": 0.15, "offset": 1.3}
OFTEN |= dict.fromkeys(("mask_shape", "bias_shape", "bias_holes", "shared_prefix", "rotary_partial"), 2)
OFTEN |= {"q_layout": 0.8, "k_layout": 1.1, "v_layout": 0.7} | {"nan_slots": 4, "dropout_p": 0}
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
