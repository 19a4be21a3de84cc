"""Changes to a call that must leave the answer alone, or move it in a known way.

The reference has each symmetry exactly, so two calls that are both within their bounds have it within
the sum of those. Each call is held to its own reference, since rounding the changed inputs moves it too.
"""

import numpy as np

from attncheck.harness.data.dtypes import Array
from attncheck.kernels.call import Call
from attncheck.kernels.case import STORAGE_FIELDS
from attncheck.kernels.generation.build import build
from attncheck.kernels.generation.values import edge
from attncheck.kernels.trial import Trial, invariant

POSITIONAL = [*STORAGE_FIELDS, "causal", "window", "alibi", "kv_lens", "key_mask"]
# For each role, the axis that has it in each tensor, counted from the end.
AXES = {
    "batch": {"q": -4, "k": -4, "v": -4, "dout": -4, "mask": -4, "bias": -4, "kv_lens": -1, "key_mask": -2},
    "q_heads": {"q": -3, "dout": -3, "mask": -3, "bias": -3, "alibi_slopes": -1, "sinks": -1},
    "kv_heads": {"k": -3, "v": -3},
    "queries": {"q": -2, "dout": -2, "mask": -2, "bias": -2},
    "keys": {"k": -2, "v": -2, "mask": -1, "bias": -1, "key_mask": -1},
}


def taken(call: Call, **indices: Array) -> Call:
    """The call with only these indices, in this order, along each named role."""
    arrays = {name: tensor.values for name, tensor in call.tensors.items()}
    for role, index in indices.items():
        for name, axis in AXES[role].items():
            if name in arrays and arrays[name].ndim >= -axis and arrays[name].shape[axis] > 1:
                arrays[name] = arrays[name].take(index, axis)
    return call.changed(**arrays)


@invariant(uses=["group"], fixes={"values": "index"}, when=lambda c: c.kv_heads > 1, only_chooses_cases=True)
def gqa_mapping(t: Trial) -> None:
    """Each KV head holds other values, so the output shows which one a query head read: h // group."""
    t.run()


@invariant(without=POSITIONAL, when=lambda c: c.kv_len > 1, weight=0.4)
def key_permutation(t: Trial) -> None:
    """Without positions, a sum over keys does not depend on their order."""
    t.run()
    t.run(taken(t.call, keys=t.rng.permutation(t.case.kv_len)))


@invariant(without=[*POSITIONAL, "grads"], when=lambda c: c.q_len > 1, weight=0.4)
def query_permutation(t: Trial) -> None:
    """Without positions, each query's row depends on that query alone."""
    t.run()
    t.run(taken(t.call, queries=t.rng.permutation(t.case.q_len)))


@invariant(uses=["batch"], without=STORAGE_FIELDS, weight=0.4)
def batch_independence(t: Trial) -> None:
    """A batch row gives the same alone as among the others."""
    t.run()
    t.run(taken(t.call, batch=t.rng.integers(t.case.batch, size=1)))


@invariant(without=STORAGE_FIELDS, when=lambda c: c.q_heads > 1, weight=0.4)
def head_independence(t: Trial) -> None:
    """A head gives the same alone as among the others."""
    t.run()
    head = t.rng.integers(t.case.q_heads, size=1)
    t.run(taken(t.call, q_heads=head, kv_heads=head // t.case.group))


@invariant(uses=["bias"], fixes={"bias": "normal"}, without=["sinks"], weight=0.5)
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
    without=[*POSITIONAL, "sinks", "grads", "mask", "bias"],
    when=lambda c: c.kv_len > 1,
    supported=lambda s: not s.equal_lengths and s.length_multiple == 1,
    weight=0.4,
)
def split_merge(t: Trial) -> None:
    """Two halves of the keys, weighted by exp(LSE), merge into the whole."""
    t.run()
    for part in np.split(np.arange(t.case.kv_len), [max(1, edge(t.rng, t.case.kv_len))]):
        t.run(taken(t.call, keys=part))


@invariant(
    uses=["causal"],
    without=[*STORAGE_FIELDS, "kv_lens", "grads"],
    when=lambda c: 1 < c.q_len <= c.kv_len,
    supported=lambda s: not s.equal_lengths and s.length_multiple == 1 and s.causal == "lower_right",
    weight=0.5,
)
def incremental_decoding(t: Trial) -> None:
    """One query on the keys so far gives its row of the full causal pass."""
    t.run()
    for row in sorted({edge(t.rng, t.case.q_len), t.case.q_len - 1}):
        keys = np.arange(row + t.case.kv_len - t.case.q_len + 1)
        t.run(taken(t.call, queries=np.array([row]), keys=keys))
