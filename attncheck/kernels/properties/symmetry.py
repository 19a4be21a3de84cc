"""Changes to a call that must leave the answer alone, or move it in a known way.

The reference has each symmetry exactly, so two calls that are both within their bounds have it within
the sum of those. Each call is held to its own reference, since rounding the changed inputs moves it too.
"""

import numpy as np

from attncheck.harness.data.dtypes import Array
from attncheck.kernels.features import POSITIONAL
from attncheck.kernels.generation.build import build
from attncheck.kernels.numbers.values import edge
from attncheck.kernels.properties.parts import Span, alone, fullest_span, taken
from attncheck.kernels.trial import Trial, invariant

POSITIONS = [*POSITIONAL, "rotary"]


def _shuffled(t: Trial, length: int, movable: Array) -> Array:
    if len(movable) < 2:
        t.skip("no sequence has two to exchange")
    order = np.arange(length)
    order[movable] = t.rng.permutation(movable)
    return order


def _sequence_to_cut(t: Trial, least_queries: int = 1, least_keys: int = 1) -> Span:
    span = fullest_span(t.dense)
    if len(span.queries) < least_queries or len(span.keys) < least_keys:
        t.skip("no sequence is long enough to cut")
    return span


@invariant(uses=["group"], fixes={"values": "index"}, when=lambda c: c.kv_heads > 1, only_chooses_cases=True)
def gqa_mapping(t: Trial) -> None:
    """Each KV head holds other values, so the output shows which one a query head read: h // group."""
    t.run()


@invariant(without=[*POSITIONS, "key_mask"], when=lambda c: c.kv_len > 1, weight=0.4)
def key_permutation(t: Trial) -> None:
    """Without positions, a sum over keys does not depend on their order."""
    t.run()
    keys = fullest_span(t.dense).keys
    if t.case.kv_lens:  # one order serves every row, so only the keys that all rows have can move
        keys = np.arange(max(t.case.kv_starts or [0]), min(t.case.kv_lens))
    t.run_stored(taken(t.dense, keys=_shuffled(t, t.case.kv_len, keys)))


@invariant(without=[*POSITIONS, "grads"], when=lambda c: c.q_len > 1, weight=0.4)
def query_permutation(t: Trial) -> None:
    """Without positions, each query's row depends on that query alone."""
    t.run()
    t.run_stored(taken(t.dense, queries=_shuffled(t, t.dense["q"].shape[2], fullest_span(t.dense).queries)))


@invariant(any_of=["batch", "sequences"], weight=0.4)
def batch_independence(t: Trial) -> None:
    """A batch row, or a packed sequence, gives the same alone as among the others."""
    t.run()
    if len(t.dense["q"]) > 1:
        t.run_stored(taken(t.dense, batch=t.rng.integers(t.case.batch, size=1)))
    else:
        t.run_stored(alone(t.dense, _sequence_to_cut(t)))


@invariant(when=lambda c: c.q_heads > 1, weight=0.4)
def head_independence(t: Trial) -> None:
    """A head gives the same alone as among the others."""
    t.run()
    head = t.rng.integers(t.case.q_heads, size=1)
    t.run_stored(taken(t.dense, q_heads=head, kv_heads=head // t.case.group))


@invariant(uses=["bias"], fixes={"bias": "normal"}, without=["sinks"], weight=0.5, same_shapes=True)
def bias_shift(t: Trial) -> None:
    """Softmax ignores a constant added to a whole row."""
    t.run()
    t.run(build(t.case.edit(bias="shifted"), t.spec))


@invariant(uses=["return_lse"], weight=2, only_chooses_cases=True)
def lse(t: Trial) -> None:
    """The LSE moves by no more than the largest error in a score."""
    t.run()


@invariant(
    uses=["return_lse"],
    without=[*POSITIONS, "sinks", "grads", "mask", "bias", "key_mask"],
    when=lambda c: c.kv_len > 1,
    supported=lambda s: not s.equal_lengths and s.length_multiple == 1,
    weight=0.4,
)
def split_merge(t: Trial) -> None:
    """Two halves of the keys, weighted by exp(LSE), merge into the whole."""
    t.run()
    span = _sequence_to_cut(t, least_keys=2)
    for keys in np.split(span.keys, [max(1, edge(t.rng, len(span.keys)))]):
        t.run_stored(alone(t.dense, span._replace(queries=span.queries[-len(keys) :], keys=keys)))


@invariant(
    uses=["causal"],
    without=["grads"],
    when=lambda c: any(1 < queries <= keys for queries, keys in c.lengths),
    supported=lambda s: not s.equal_lengths and s.length_multiple == 1 and s.causal == "lower_right",
    weight=0.5,
)
def incremental_decoding(t: Trial) -> None:
    """One query on the keys so far gives its row of the full causal pass."""
    t.run()
    span = _sequence_to_cut(t)
    for later in sorted({edge(t.rng, min(len(span.queries), len(span.keys))), 0}, reverse=True):
        step = span._replace(queries=span.queries[[-1 - later]], keys=span.keys[: len(span.keys) - later])
        t.run_stored(alone(t.dense, step))
