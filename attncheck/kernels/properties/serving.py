"""Packed batches and KV caches."""

import numpy as np

from attncheck.kernels.properties.serving_engine import ServingEngine
from attncheck.kernels.properties.symmetry import taken
from attncheck.kernels.trial import Trial, invariant

CACHE_FEATURES = ["page_size", "cache_rows", "kv_starts", "append", "storage"]


@invariant(uses=["sequences"], weight=3, only_chooses_cases=True)
def packed_sequences(t: Trial) -> None:
    """Each sequence of a packed batch attends to itself alone, forward and backward."""
    t.run()


@invariant(uses=["sequences"], without=["grads"], supported=lambda s: "cu_seqlens" not in s.always, weight=0.5)
def packed_equals_alone(t: Trial) -> None:
    """A sequence gives the same in a packed batch as in a dense call of its own."""
    t.run()
    starts = np.cumsum([(0, 0), *(t.case.sequences or ())], axis=0)
    index = int(np.argmax(np.diff(starts, axis=0).min(1)))
    queries, keys = (np.arange(*starts[index : index + 2, side]) for side in (0, 1))
    if len(queries) and len(keys):
        t.run(taken(t.call, queries=queries, keys=keys).changed(cu_seqlens=None, cu_seqlens_k=None))


@invariant(any_of=CACHE_FEATURES, weight=4, only_chooses_cases=True)
def kv_cache(t: Trial) -> None:
    """However keys are stored, the output is attention over the used slots, and the others are never read."""
    t.run()


@invariant(uses=["append"], weight=1.5, only_chooses_cases=True)
def cache_append(t: Trial) -> None:
    """An append writes the new tokens to their slots, and changes no other bit of the cache."""
    t.run()


@invariant(uses=["rotary"], only_chooses_cases=True)
def rotary(t: Trial) -> None:
    """New queries and keys are rotated by the angle of the slot that they go to."""
    t.run()


@invariant(
    uses=["steps"],
    any_of=["page_size", "cache_rows", "append"],
    fixes={"causal": True},
    without=["kv_starts", "storage", "rotary", "offset", "logits", "values", "shared_prefix", "empty_rows"],
    when=lambda c: c.q_heads * c.head_dim <= 512,
    supported=lambda s: (
        {"causal", "kv_lens"} <= s.keywords
        and s.causal == "lower_right"
        and not s.equal_lengths
        and s.length_multiple == 1
    ),
    weight=0.5,
)
def serving_life(t: Trial) -> None:
    """Through prefill, decode, fork, roll back, free and reuse, each step is attention over the tokens so far."""
    engine = ServingEngine(t)
    for action, sequence, tokens in t.case.steps or ():
        engine.play(action, sequence, tokens)
