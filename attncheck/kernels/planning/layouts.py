"""Where the tensors of a core case lie in memory. A few dozen cases have to meet each layout of each tensor."""

from attncheck.harness.choices import Draw, chance, weighted
from attncheck.harness.data.layouts import ALIASED
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURE_OF
from attncheck.kernels.features.definition import evenly

# Which of q, k and v leave the plain layout, and whether they all take the same one.
PLANS = {("", False): 4, ("qkv", False): 7, ("qkv", True): 2, ("kv", True): 2, ("q", False): 0.7, ("v", True): 1.5}
AS_CALLERS_HAVE_THEM = {"transposed": 2, "packed": 3, "broadcast_heads": 2, "broadcast_batch": 1.5, "longer_buffer": 1}


def with_layouts(draw: Draw, case: Case, spec: Spec) -> Case:
    names, are_alike = draw(weighted("planned layouts", PLANS))
    common = draw(weighted(f"layout of {names}", AS_CALLERS_HAVE_THEM)) if are_alike else None
    if names == "v":  # q and k are made anew by a rotary embedding, and v stays as its projection left it
        common = "transposed"
    layouts = {f"{name}_layout": common or _draw_layout(draw, case, name, spec) for name in names}
    has = {"mask": case.mask or case.key_mask, "bias": case.bias, "dout": case.grads}
    for name in (name for name, is_there in has.items() if is_there):
        if draw(chance(f"planned {name}_layout", 0.6)):
            layouts[f"{name}_layout"] = _draw_layout(draw, case, name, spec)
    case = case.edit(**layouts)
    return case.without("v_layout") if case.dropout_p else case  # its weights are read out through V


def _draw_layout(draw: Draw, case: Case, name: str, spec: Spec) -> str:
    """Guards cost no compile, so later calls on the same shape bring those."""
    allowed = [layout for layout in FEATURE_OF[f"{name}_layout"].values_for(spec) if layout != "guarded"]
    weights = dict(evenly(allowed, column_major=1.5, every_other=1.5, overlapping=1.5, misaligned=1.5, huge_stride=3))
    # Values that repeat hide other faults.
    weights |= {layout: 0.6 for layout in weights if layout in ALIASED and layout != "overlapping"}
    if case.grads:
        weights.pop("huge_stride", None)
    return str(draw(weighted(f"planned {name} layout", weights))) if weights else "contiguous"
