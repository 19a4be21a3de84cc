"""What a call may not do beside its answer. The first three are checked on every call of every property."""

import numpy as np

from attncheck.harness.data.layouts import ALIASED
from attncheck.kernels.case import LAYOUT_FIELDS, Case
from attncheck.kernels.features import FEATURES
from attncheck.kernels.generation.build import build
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.properties.parts import by_key
from attncheck.kernels.trial import Trial, invariant

OTHER_VALUES = {feature.field: feature.others for feature in FEATURES if feature.others}
OPTIONS = [feature.field for feature in FEATURES if feature.others or feature.positional]


@invariant(owns=("mutated",), weight=0.2, only_chooses_cases=True)
def inputs_unchanged(t: Trial) -> None:
    """A call writes to no input, and to no memory beside one."""
    t.run()


@invariant(owns=("form",), weight=0.2, only_chooses_cases=True)
def output_form(t: Trial) -> None:
    """The output has the contract's shape, q's dtype and q's device."""
    t.run()


@invariant(owns=("aliased", "reused"), weight=0.5, same_shapes=True)
def fresh_outputs(t: Trial) -> None:
    """An output is new memory: no input's, and none that a later call writes to."""
    t.run()
    t.run(build(t.case.edit(seed=t.case.seed + 1), t.spec))


def _after_one_of(t: Trial, siblings: list[Case]) -> None:
    t.run(build(fit(siblings[t.rng.integers(len(siblings))], t.spec), t.spec))
    t.run()


@invariant(weight=1.5)
def no_history(t: Trial) -> None:
    """A call gives the same whatever came before, even a call of the same shapes, or one that differs in one thing."""
    case = t.case
    siblings = [case.without(name) for name in OPTIONS if case.has(name)] + [case.edit(seed=case.seed + 1)] * 6
    siblings += [case.edit(dtype=t.spec.dtypes[t.rng.integers(len(t.spec.dtypes))])]
    siblings += [case.edit(**{name: getattr(case, name) + 1}) for name in ("q_len", "kv_len", "head_dim", "batch")]
    _after_one_of(t, siblings)


@invariant(any_of=OTHER_VALUES, weight=1.5, planned=3)
def no_stale_options(t: Trial) -> None:
    """A call uses its own options, even after one of the same shapes that gave one of them another value."""
    siblings = []
    for name, others in OTHER_VALUES.items():
        if t.case.has(name):
            siblings += [t.case.edit(**{name: value}) for value in others(getattr(t.case, name))]
    _after_one_of(t, siblings)


@invariant(
    any_of=LAYOUT_FIELDS[:3],
    when=lambda c: c.q_layout != "guarded",
    supported=lambda s: not s.contiguous,
    weight=3,
    only_chooses_cases=True,
)
def strides(t: Trial) -> None:
    """Strides say where the values lie and nothing else."""
    t.run()


@invariant(
    fixes=dict.fromkeys(LAYOUT_FIELDS[:3], "guarded"),
    supported=lambda s: "guarded" in s.layouts,
    weight=2,
    only_chooses_cases=True,
)
def outside_memory(t: Trial) -> None:
    """The memory round q, k and v holds NaN, which shows in the output even if it is read with weight 0."""
    t.run()


def run_with_nan(t: Trial, name: str) -> tuple[int, int, int]:
    """Puts NaN in column 0 of one visible row of q, k or v, and returns a row of the output that depends on it."""
    dense = t.dense
    expected = t.expected(dense)
    if dense.rows is not None or dense.tensors[name].layout in ALIASED or not expected.problem.visible.any():
        t.skip("the case has no visible element of its own to spoil")
    candidates = np.argwhere(expected.problem.visible)
    b, h, i, j = candidates[t.rng.integers(len(candidates))]
    if name == "v" and expected.weights[b, h, i, j] < 2**-10:
        t.skip("a weight this small may be skipped")
    spoilt = dense[name].copy()
    if name == "q":
        spoilt[b, h, i, 0] = np.nan
    else:
        chosen = np.zeros((len(expected.weights), t.case.kv_heads, expected.weights.shape[3]), bool)
        chosen[b, h // t.case.group, j] = True
        spoilt[..., :1][by_key(dense, chosen)] = np.nan
    t.run_stored(dense.changed(**{name: spoilt}), judge=False)
    return int(b), int(h), int(i)


def can_hold_nan(case: Case) -> bool:
    return case.nan_in == "q" or not (case.storage or case.shared_prefix)


@invariant(
    without=["grads", "return_lse", "offset"],
    varies=["nan_in"],
    when=lambda c: c.scale != 0 and can_hold_nan(c),
    same_shapes=True,
    planned=3,
)
def nan_propagates(t: Trial) -> None:
    """NaN in a visible value reaches the output. NaN in a query or a visible key makes its row NaN, or all 0."""
    name = t.case.nan_in
    b, h, i = run_with_nan(t, name)
    allowed = np.full(t.results[-1]["out"].shape, np.inf)
    allowed[b, h, i, 0] = 0
    # Many libraries take a row of NaN scores for a fully masked one. The note `nan_scores` records that.
    measure = "is_nan" if name == "v" else "is_nan_or_in_zero_row"
    t.claim(f"NaN in a visible element of {name} is swallowed", 1.0, allowed, measure=measure)
