"""A kernel's cases and calls as they are read from saved files."""

from typing import Any

from attncheck.harness.data.case import MAX_ELEMENTS
from attncheck.harness.data.feature import numbers_in
from attncheck.kernels.call import Call
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURE_OF, FEATURES, POSITIONAL
from attncheck.kernels.measures import NAN_MEASURES
from attncheck.kernels.oracle.expected import expect
from attncheck.kernels.pieces import answer_in_pieces, is_in_pieces

MAX_SAMPLED_SCORES = 2**34  # 16 heads of 32k x 32k


def migrated(fields: dict[str, Any], property_name: str) -> dict[str, Any]:
    """Release 0.1.0 took these choices from the seed. A stored case that does not state them still means that."""
    seed = fields.get("seed", 0)
    if not isinstance(seed, int):
        return fields
    implied = {
        "far_sinks": fields.get("sinks") == "high" and seed % 2 == 1,
        "offset_alternates": bool(fields.get("offset")) and seed % 4 != 0,
        "one_hot_at_edge": fields.get("values") == "one_hot" and seed % 2 == 1,
    }
    by_property: dict[str, dict[str, Any]] = {
        "nan_propagates": {"nan_in": "qkv"[seed % 3]},
        "future_perturbation": {"huge_hidden_keys": seed % 2 == 1},
        "padding_isolation": {"huge_hidden_keys": seed % 2 == 1},
        "dropout_rate": {
            "dropout_room": ("even", "even", "keys", "queries", "batch")[seed % 5],
            "dropout_ragged": seed % 3 == 0,
        },
    }
    implied |= by_property.get(property_name, {})
    return {name: value for name, value in implied.items() if value != Case.plain()[name]} | fields


def check_stored_case(case: Case) -> None:
    for name in ("batch", "q_heads", "kv_heads", "q_len", "kv_len", "head_dim", "out_dim"):
        if getattr(case, name) < 1:
            raise ValueError(f"{name} must be at least 1")
    for feature in FEATURES:
        if min(numbers_in(getattr(case, feature.field)).values(), default=0) < 0:
            raise ValueError(f"{feature.field} cannot be negative")
    if case.q_heads % case.kv_heads:
        raise ValueError("q_heads must be a multiple of kv_heads")
    if not 0 <= case.dropout_p < 1 or (case.softcap is not None and not case.softcap > 0):
        raise ValueError("dropout_p must be from 0 to below 1, and softcap above 0")
    tokens = sum(max(item[-2:]) for item in case.sequences or case.steps or ())
    scores = max(case.batch * case.q_heads * case.q_len * case.kv_len, case.scores, tokens**2)
    is_judged_whole = case.mask or case.bias or case.key_mask or case.tree_mask or case.dropout_p or case.steps
    most_scores = MAX_ELEMENTS if is_judged_whole or case.has("dout_layout") else MAX_SAMPLED_SCORES
    if scores > most_scores or case.elements > MAX_ELEMENTS:
        raise ValueError(
            f"the case is past the size limit of {most_scores:,} scores, or {MAX_ELEMENTS:,} elements in a tensor"
        )


def check_stored_call(call: Call) -> None:
    if not all(name in call and call[name].ndim == 4 for name in "qkv"):
        raise ValueError("tensors must have q, k and v, each of rank 4")
    actual = call.sizes() | {"head_dim": call["q"].shape[3], "dtype": call.tensors["q"].dtype}
    for name, value in actual.items():
        if getattr(call.case, name) != value:
            raise ValueError(f"case.{name} is {getattr(call.case, name)}, but the tensors have {value}")
    if call.rows is None and call.case.own_scores > MAX_ELEMENTS:
        raise ValueError(f"a call past the size limit of {MAX_ELEMENTS:,} scores must have sampled rows")
    try:
        (answer_in_pieces if is_in_pieces(call) else expect)(call, Spec())
    except (ValueError, IndexError, KeyError, TypeError) as error:
        raise ValueError(f"tensors do not fit together: {error}") from None


def basis_of(measure: str, call: Call, spec: Spec) -> str:
    names = []
    if any(FEATURE_OF[name].keywords[0] in call for name in POSITIONAL):
        names.append("causal")
    if measure not in NAN_MEASURES:
        names += ["float32_scores", "tf32", "half_merges", "approximate"]
    return " ".join(f"{name}={getattr(spec, name)}" for name in names)
