"""What the tensors of a planned case hold: first the values that show most faults, then all the others."""

from attncheck.harness.choices import Draw, below, chance, one_of, weighted
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURES
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.generation.space import draw_values, joined_by_chance

OF_VALUES = [each for each in FEATURES if each.changes_only_values and not each.on_request]
DETAILS = [each.field for each in OF_VALUES if not each.keywords]
SHOW_LITTLE = {"mask": ("all", "none", "rows", "last_only"), "bias_holes": ("none", "last_only"), "sinks": ("low",)}
# Scores, and V. Bands would widen the bound of a gradient, and equal scores hide all that is done to them.
TELLING = {("sparse", "normal"): 2, ("sparse", "bands"): 3, ("normal", "bands"): 0.5}
OVER_TILES = {"pinholes": 2, "documents": 1.5, "blocks": 1.5, "prefix": 1}  # patterns that only a large mask shows
SWAMPING_KEYS = 200  # beside more, a sink near 0 has no weight to speak of
OFFSETS = {-100.0: 3, -200.0: 2, 100.0: 2, -1e5: 2, 1e5: 1.5, -2e4: 1, 16.0: 0.3}
TELLING_IN_BACKWARD = {("sparse", "normal"): 4, ("sparse", "one_hot"): 1}


def telling(draw: Draw, case: Case, spec: Spec) -> Case:
    """With values on which the bound is narrow, and each feature matters."""
    recipes = TELLING_IN_BACKWARD if case.grads else TELLING
    logits, values = draw(weighted("telling in backward" if case.grads else "telling", recipes))
    case = case.without("offset").edit(logits=logits, values=values)
    if case.dropout_p:  # the weights that it kept are read out through V
        case = case.without("nan_slots").edit(values="one_hot")
    if case.mask in SHOW_LITTLE["mask"]:
        case = case.edit(mask="random")
    if case.bias == "zero":
        case = case.edit(bias="normal")
    weak = [name for name in ("bias_holes", "sinks") if getattr(case, name) in SHOW_LITTLE[name]]
    case = case.edit(**{name: "normal" if name == "sinks" else None for name in weak})
    if case.key_mask and (case.kv_len > 1024 or case.scores > 2**22):  # the other recipes leave few of the keys
        case = case.edit(key_mask="slight")
    if case.key_mask == "empty_row" and case.batch == 1:
        case = case.edit(key_mask="left")
    if case.sinks and case.kv_len > SWAMPING_KEYS and not (case.window or case.chunk or case.alibi):
        case = case.without("far_sinks").edit(sinks="high")
    return fit(case, spec)


def with_equal_weights(draw: Draw, case: Case, spec: Spec) -> Case:
    """Its answer is known on every row, however many there are."""
    return fit(case.without("offset").edit(logits="zero", values="bands", seed=draw(below("seed", 2**16))), spec)


def _with_a_useful_offset(draw: Draw, case: Case) -> Case:
    """A soft cap flattens a common offset, and a sink swamps it. A huge one leaves only the weights' sum sharp."""
    if (case.softcap or case.sinks) and draw(chance("no offset", 0.8)):
        return case.without("offset")
    if case.offset:
        case = case.edit(offset=draw(weighted(f"offset in {case.dtype}", OFFSETS)))
    if abs(case.offset) > 1000 and draw(chance("positive values", 0.7)):
        case = case.edit(values="index")
    return case


def with_any_values(draw: Draw, case: Case, spec: Spec) -> Case:
    on = {each.field for each in FEATURES if case.has(each.field) and each.field not in DETAILS}
    ruled_out = {*spec.missing, *(each.field for each in FEATURES if each.field not in DETAILS)}
    features = [each for each in joined_by_chance(draw, spec, on, ruled_out, 0.42) if each in OF_VALUES]
    other = case.without(*DETAILS).edit(seed=draw(below("seed", 2**16)), **draw_values(draw, spec, features))
    for feature in features:
        if feature.draw:
            other = other.edit(**feature.draw(draw, other, spec))
    refilled = draw(chance("planned refilled", 0.04))
    forward_between = bool(case.grads) and draw(chance("planned forward_between", 0.15))
    other = _with_a_useful_offset(draw, other.edit(refilled=refilled, forward_between=forward_between))
    if other.has("values") and case.dtype == "bfloat16" and draw(chance("past float16", 0.25)):
        other = other.edit(values=draw(one_of("range of v", ("huge", "tiny"))))
    if other.mask and min(case.q_len, case.kv_len) >= 64 and draw(chance("spans tiles", 0.7)):
        other = other.edit(mask=draw(weighted("mask over tiles", OVER_TILES)))
    other = fit(other, spec)
    return other if other.q_len == case.q_len else fit(other.edit(q_len=case.q_len, empty_rows=True), spec)
