"""Packed batches and KV caches."""

from attncheck.kernels.case import CACHE_FIELDS
from attncheck.kernels.properties.parts import alone, fullest_span
from attncheck.kernels.properties.serving_engine import ServingEngine
from attncheck.kernels.trial import Trial, invariant


@invariant(uses=["sequences"], weight=3, only_chooses_cases=True)
def packed_sequences(t: Trial) -> None:
    """Each sequence of a packed batch attends to itself alone, forward and backward."""
    t.run()


@invariant(uses=["sequences"], without=["grads"], supported=lambda s: "cu_seqlens" not in s.always, weight=0.5)
def packed_equals_alone(t: Trial) -> None:
    """A sequence gives the same in a packed batch as in a dense call of its own."""
    t.run()
    span = fullest_span(t.call)
    if len(span.queries) and len(span.keys):
        t.run_stored(alone(t.call, span).changed(cu_seqlens=None, cu_seqlens_k=None))


@invariant(any_of=CACHE_FIELDS, weight=4, only_chooses_cases=True)
def kv_cache(t: Trial) -> None:
    """However keys are stored, the output is attention over the used slots, and the others are never read."""
    t.run()


@invariant(uses=["q_lens"], weight=3, only_chooses_cases=True)
def ragged_queries(t: Trial) -> None:
    """Each sequence's queries are its last tokens, in prefill as in decoding, and whatever pages it shares."""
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
    without=["rotary", "offset", "logits", "values", "shared_prefix", "empty_rows", "freed_slots"],
    avoids=["kv_starts"],
    when=lambda c: c.q_heads * c.head_dim <= 512,
    supported=lambda s: (
        {"causal", "kv_lens"}.isdisjoint(s.missing)
        and s.causal == "lower_right"
        and not s.equal_lengths
        and s.length_multiple == 1
    ),
    weight=0.5,
    planned=2,
)
def serving_life(t: Trial) -> None:
    """Through prefill, decode, fork, roll back, free and reuse, each step is attention over the tokens so far."""
    engine = ServingEngine(t)
    for action, sequence, tokens in t.case.steps or ():
        engine.play(action, sequence, tokens)
