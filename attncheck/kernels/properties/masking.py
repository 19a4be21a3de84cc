"""Hidden keys have no effect, and every way to hide one means the same."""

import numpy as np

from attncheck.harness.data.dtypes import Array
from attncheck.kernels.case import STORAGE_FIELDS
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import HIDING, POSITIONAL
from attncheck.kernels.numbers.values import edge, junk
from attncheck.kernels.oracle.geometry import locate
from attncheck.kernels.oracle.problem import unfold
from attncheck.kernels.properties.parts import by_key, fullest_span
from attncheck.kernels.trial import Trial, invariant

PADDING = ["kv_lens", "key_mask"]
WITH_LOUD_KEYS = {
    "without": ["k_layout", "v_layout", "grads", "nan_slots"],
    "varies": ["huge_hidden_keys"],
    "same_shapes": True,
}


def _run_with_loud_keys(t: Trial, loud: Array) -> None:
    """Values are 0 but on the `loud` keys, so a query that sees none of those must give exactly 0."""
    k, v, case = t.dense["k"], t.dense["v"], t.case
    # Scores of 1e5 get through a mask that only subtracts 1e4. A cache's tail stays within the contract's 100.
    gain = 2**10 if case.huge_hidden_keys and case.dtype != "float16" and not case.kv_lens else 1
    if not (case.offset or case.logits == "sharp" or t.spec.approximate):
        k = np.where(loud, junk(t.rng, *k.shape) * gain, k)
    t.run_stored(t.dense.changed(k=k, v=np.where(loud, junk(t.rng, *v.shape), 0.0)))


@invariant(uses=["causal"], when=lambda c: c.kv_len > 1, **WITH_LOUD_KEYS)
def future_perturbation(t: Trial) -> None:
    """A later key has weight exactly 0, so no change to it reaches an earlier query."""
    keys = fullest_span(t.dense).keys
    if len(keys) < 2:
        t.skip("no sequence has a later key")
    future = np.arange(t.case.kv_len) >= keys[max(1, edge(t.rng, len(keys)))]
    _run_with_loud_keys(t, future[:, None])


@invariant(any_of=[*PADDING, "sequences"], **WITH_LOUD_KEYS)
def padding_isolation(t: Trial) -> None:
    """Padding, and the other sequences of a packed batch, have weight exactly 0, whatever they hold."""
    keys, dense = np.arange(t.case.kv_len), t.dense
    real = np.ones((t.case.batch, t.case.kv_len), bool)
    if "cu_seqlens" in dense:
        real &= np.isin(keys, fullest_span(dense).keys)
    if "kv_lens" in dense:
        real &= keys < dense["kv_lens"][:, None]
    if "key_mask" in dense:
        real &= dense["key_mask"]
    _run_with_loud_keys(t, ~real[:, None, :, None])


@invariant(any_of=[name for name in HIDING if name not in ("causal", *PADDING)], **WITH_LOUD_KEYS)
def hidden_key_isolation(t: Trial) -> None:
    """A key that a mask, a bias or a window hides from a query has weight exactly 0, however high it scores."""
    visible = unfold(t.dense, t.spec).visible
    hidden = ~visible[:, :1, t.rng.integers(visible.shape[2])]
    if not hidden.any():
        t.skip("the case hides no key from the chosen query")
    _run_with_loud_keys(t, by_key(t.dense, hidden))


@invariant(uses=["mask"], fixes={"logits": "zero", "values": "one_hot"}, without=["offset"], only_chooses_cases=True)
def mask_polarity(t: Trial) -> None:
    """With equal scores the weights are the mask itself, normalised: True attends and False does not."""
    t.run()


@invariant(
    uses=["causal"],
    fixes={"values": "one_hot"},
    when=lambda c: c.q_len != c.kv_len or c.kv_lens or c.sequences,
    supported=lambda s: not s.equal_lengths or "kv_lens" in s.keywords,
    only_chooses_cases=True,
)
def causal_alignment(t: Trial) -> None:
    """When lengths differ, the last query sits on the last key (or the first on the first, if declared)."""
    t.run()


def _can_have_empty_rows(spec: Spec) -> bool:
    """By position or length alone, only a query that comes before the first key has none."""
    has_keys_for_each_query = spec.equal_lengths or spec.queries_within_keys
    harmless = {*POSITIONAL, "kv_lens"} - {"tree_mask"} if spec.queries_within_keys else set(POSITIONAL)
    return spec.empty_rows == "zero" and (not has_keys_for_each_query or bool({*HIDING} - {*harmless, *spec.missing}))


@invariant(
    any_of=HIDING,
    fixes={"empty_rows": True},
    supported=_can_have_empty_rows,
    weight=2,
    only_chooses_cases=True,
)
def fully_masked_rows(t: Trial) -> None:
    """A row with no visible key is a sum of nothing: output 0, and an LSE of -inf."""
    t.run()
    if not t.answer(t.call).empty_rows:
        t.skip("the case has no fully masked row")


@invariant(uses=["window"], fixes={"logits": "zero", "values": "one_hot"}, without=["offset"], only_chooses_cases=True)
def window_edges(t: Trial) -> None:
    """The key on each edge of the window has its full weight, and the next one has none."""
    t.run()


@invariant(
    uses=["causal"],
    without=["mask", "prefix_lens", "freed_slots", *STORAGE_FIELDS],
    supported=lambda s: not s.causal_only and "mask" in s.keywords and {"bhqk", "b1qk"} & set(s.mask_shapes),
    weight=0.5,
)
def causal_equals_mask(t: Trial) -> None:
    """`causal` hides the same keys as the explicit mask that says so."""
    t.run()
    visible = locate(t.call, t.spec, np.arange(t.case.q_len), t.case.kv_len).visible
    heads = 1 if "b1qk" in t.spec.mask_shapes else t.case.q_heads
    shape = (t.case.batch, heads, t.case.q_len, t.case.kv_len)
    t.run_stored(t.call.changed(causal=None, mask=np.broadcast_to(visible, shape)))


@invariant(uses=["mask"], without=["bias"], supported=lambda s: "bias" in s.keywords, weight=0.5)
def bool_equals_additive(t: Trial) -> None:
    """exp(-inf) is exactly 0, so a bias of 0 and -inf hides the same keys as the bool mask."""
    t.run()
    t.run_stored(t.call.changed(mask=None, bias=np.where(t.call["mask"], 0.0, -np.inf)))
