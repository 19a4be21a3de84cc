"""Hidden keys have no effect, and every way to hide one means the same."""

import numpy as np

from attncheck.harness.data.dtypes import Array
from attncheck.kernels.call import Call
from attncheck.kernels.case import STORAGE_FIELDS
from attncheck.kernels.generation.values import edge, junk
from attncheck.kernels.oracle.geometry import locate
from attncheck.kernels.oracle.problem import unfold
from attncheck.kernels.trial import Trial, invariant

HIDING = ["mask", "bias", "kv_lens", "key_mask", "causal", "window"]
SHARED_MEMORY = ["k_layout", "v_layout"]


def _with_loud_keys(t: Trial, loud: Array) -> Call:
    """Values are 0 but on the `loud` keys, so a query that sees none of those must give exactly 0."""
    k, v, case = t.call["k"], t.call["v"], t.case
    quiet_keys = case.offset or case.logits == "sharp" or t.spec.approximate
    # Scores of 1e5 get through a mask that only subtracts 1e4. A cache's tail stays within the contract's 100.
    gain = 2**10 if case.huge_hidden_keys and case.dtype != "float16" and not case.kv_lens else 1
    k = k if quiet_keys else np.where(loud, junk(t.rng, *k.shape) * gain, k)
    return t.call.changed(k=k, v=np.where(loud, junk(t.rng, *v.shape), 0.0))


@invariant(
    uses=["causal"],
    without=[*STORAGE_FIELDS, *SHARED_MEMORY, "grads"],
    varies=["huge_hidden_keys"],
    when=lambda c: c.kv_len > 1,
)
def future_perturbation(t: Trial) -> None:
    """A later key has weight exactly 0, so no change to it reaches an earlier query."""
    future = np.arange(t.case.kv_len) >= max(1, edge(t.rng, t.case.kv_len))
    t.run(_with_loud_keys(t, future[:, None]))


@invariant(
    any_of=["kv_lens", "key_mask"],
    without=[*STORAGE_FIELDS, *SHARED_MEMORY, "grads", "nan_slots"],
    varies=["huge_hidden_keys"],
)
def padding_isolation(t: Trial) -> None:
    """Padding has weight exactly 0, whatever it holds."""
    real = np.ones((t.case.batch, t.case.kv_len), bool)
    if "kv_lens" in t.call:
        real &= np.arange(t.case.kv_len) < t.call["kv_lens"][:, None]
    if "key_mask" in t.call:
        real &= t.call["key_mask"]
    t.run(_with_loud_keys(t, ~real[:, None, :, None]))


@invariant(
    any_of=["mask", "bias", "window"],
    without=[*STORAGE_FIELDS, *SHARED_MEMORY, "grads", "nan_slots"],
    varies=["huge_hidden_keys"],
)
def hidden_key_isolation(t: Trial) -> None:
    """A key that a mask, a bias or a window hides from a query has weight exactly 0, however high it scores."""
    visible = unfold(t.call, t.spec).visible
    hidden = ~visible[:, :1, t.rng.integers(visible.shape[2])]
    if not hidden.any():
        t.skip("the case hides no key from the chosen query")
    t.run(_with_loud_keys(t, hidden[..., None]))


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


@invariant(
    any_of=HIDING,
    fixes={"empty_rows": True},
    supported=lambda s: s.empty_rows == "zero" and (not s.equal_lengths or set(HIDING[:4]) & s.keywords),
    weight=2,
    only_chooses_cases=True,
)
def fully_masked_rows(t: Trial) -> None:
    """A row with no visible key is a sum of nothing: output 0, and an LSE of -inf."""
    t.run()
    if not t.expected().empty_rows:
        t.skip("the case has no fully masked row")


@invariant(uses=["window"], fixes={"logits": "zero", "values": "one_hot"}, without=["offset"], only_chooses_cases=True)
def window_edges(t: Trial) -> None:
    """The key on each edge of the window has its full weight, and the next one has none."""
    t.run()


@invariant(
    uses=["causal"],
    without=[*STORAGE_FIELDS, "mask"],
    supported=lambda s: "mask" in s.keywords and {"bhqk", "b1qk"} & set(s.mask_shapes),
    weight=0.5,
)
def causal_equals_mask(t: Trial) -> None:
    """`causal` hides the same keys as the explicit mask that says so."""
    t.run()
    visible = locate(t.call, t.spec, np.arange(t.case.q_len), t.case.kv_len).visible
    heads = 1 if "b1qk" in t.spec.mask_shapes else t.case.q_heads
    shape = (t.case.batch, heads, t.case.q_len, t.case.kv_len)
    t.run(t.call.changed(causal=None, mask=np.broadcast_to(visible, shape)))


@invariant(uses=["mask"], without=["bias"], supported=lambda s: "bias" in s.keywords, weight=0.5)
def bool_equals_additive(t: Trial) -> None:
    """exp(-inf) is exactly 0, so a bias of 0 and -inf hides the same keys as the bool mask."""
    t.run()
    t.run(t.call.changed(mask=None, bias=np.where(t.call["mask"], 0.0, -np.inf)))
