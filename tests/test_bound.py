"""Terms of the bound that one way of rounding needs. Each must cover that way, and leave other cases alone."""

from dataclasses import replace

import numpy as np
import pytest

from attncheck.harness.trial import Step, reference
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.generation.build import build
from attncheck.kernels.oracle.bound import Arithmetic, backward_bound, forward_bound
from attncheck.kernels.oracle.problem import unfold
from attncheck.kernels.oracle.reference import backward, forward
from attncheck.kernels.properties.masking import future_perturbation, hidden_key_isolation

# The search found both. They fail, at 1.4 and 4.2 times the bound, if their term is taken out.
CAPPED = Case(
    batch=2, q_heads=2, kv_len=1024, head_dim=2, dtype="float16", softcap=50.0, grads=("q", "k", "v"),
    upstream="tiny", seed=42787,
)  # fmt: skip
QUANTISED = Case(
    q_heads=6, kv_heads=2, q_len=33, kv_len=8, head_dim=5, v_dim=64, dtype="float16", scale=1.0, kv_lens=(8,),
    storage="float8_e4m3fn", logits="sharp", values="one_hot", seed=59371,
)  # fmt: skip
FLOAT16 = Arithmetic.of("float16", Spec())


@pytest.mark.parametrize(("kernel", "case"), [("cap_applied_last", CAPPED), ("v_scale_in_weights", QUANTISED)])
def test_an_underflow_that_is_scaled_up_afterwards_is_within_the_bound(backends, kernel, case):
    outcome = backends(f"zoo:{kernel}").attempt(Step(reference, case))
    assert outcome.status == "passed", outcome.reason
    # A case far inside the bound would not show that the term is needed, or that it is narrow.
    assert outcome.peak > 0.25


def test_a_weight_that_a_vector_exp_flushes_just_above_the_smallest_normal_is_within_the_bound(backends):
    sizes = {"q_heads": 4, "kv_heads": 4, "q_len": 64, "kv_len": 64, "head_dim": 3, "seed": 35515}
    case = Case(mask="pinholes", logits="sharp", values="index", **sizes)
    assert backends("sdpa").attempt(Step(hidden_key_isolation, case)).status == "passed"


def test_a_weight_that_underflows_before_and_after_the_division_is_within_the_bound(backends):
    """It is 2.6e-8. exp rounds up to 6e-8, and so does that over a sum of 1.65."""
    sizes = {"q_heads": 16, "kv_heads": 16, "q_len": 2, "kv_len": 2, "head_dim": 2, "seed": 9991}
    case = Case(dtype="float16", causal=True, sinks="normal", **sizes)
    outcome = backends("zoo:manual_softmax").attempt(Step(future_perturbation, case))
    assert outcome.status == "passed" and outcome.peak > 0.5


def output_bound(problem):
    return forward_bound(problem, forward(problem), FLOAT16).out


def test_v_scale_widens_the_bound_by_no_more_than_one_underflow_for_each_stored_value():
    call = build(QUANTISED, Spec())
    problem = unfold(call, Spec())
    added = output_bound(problem) - output_bound(replace(problem, v_scale=None))
    stored = abs(call["v"]).sum(2, keepdims=True).repeat(QUANTISED.group, 1)
    assert added.max() > 0
    assert (added <= FLOAT16.eta * stored).all()


def test_a_v_scale_of_1_or_more_widens_nothing():
    problem = unfold(build(QUANTISED, Spec()), Spec())
    large = replace(problem, v_scale=np.full_like(problem.v_scale, 2.0))
    assert np.array_equal(output_bound(large), output_bound(replace(problem, v_scale=None)))


def gradient_bounds(problem, softcap):
    """With exact scores and the problem's own forward pass, `softcap` changes only the term under test."""
    f = forward(problem)
    fb, b = forward_bound(problem, f, FLOAT16), backward(problem, f)
    return backward_bound(
        replace(problem, softcap=softcap), f, fb._replace(score=0 * fb.score), b, FLOAT16, CAPPED.group
    )


def test_a_soft_cap_widens_dq_by_no_more_than_one_underflow_times_the_cap_for_each_key():
    problem = unfold(build(CAPPED, Spec()), Spec())
    added = gradient_bounds(problem, CAPPED.softcap)["dq"] - gradient_bounds(problem, 1.0)["dq"]
    assert added.max() > 0
    assert (added <= FLOAT16.eta * CAPPED.softcap * problem.k_size.sum(2, keepdims=True)).all()


def test_a_soft_cap_leaves_the_gradient_of_a_hidden_key_exact():
    problem = unfold(build(CAPPED.edit(kv_lens=(1000, 1000)), Spec()), Spec())
    bounds = gradient_bounds(problem, CAPPED.softcap)
    assert bounds["dk"][:, :, :1000].all()
    assert not bounds["dk"][:, :, 1000:].any()
