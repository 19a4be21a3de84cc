"""A diagnosis states only what was tried and told apart."""

import pytest

from attncheck.harness.faults.triage import Triage
from attncheck.harness.trial import Step, reference
from attncheck.kernels.case import Case
from harnessing import faults_in


def settled(subject, case, seconds=30):
    step = Step(reference, case)
    return Triage(subject, (), seconds).settle(step, subject.attempt(step).failure).culprit


@pytest.mark.parametrize("seed", range(3))
def test_top_left_causal_is_not_put_down_to_rows_with_no_visible_key(backends, seed):
    (fault,) = faults_in(backends("unlucky:top_left_through_sdpa"), 300, seed=seed, stop_at_first=True)
    assert "empty_rows" not in fault.trigger and "top-left" in fault.diagnosis


def test_nor_when_it_is_first_seen_on_such_a_row(backends):
    fault = settled(backends("unlucky:top_left_through_sdpa"), Case(q_len=9, kv_len=4, causal=True, empty_rows=True))
    assert "no visible key" not in fault.diagnosis


def test_a_dtype_in_which_the_case_passes_is_not_named(backends):
    fault = settled(backends("unlucky:slightly_off_in_float16"), Case(q_len=4, kv_len=4, head_dim=4, dtype="float16"))
    assert fault.trigger["dtype"] == ["float16"] and "bfloat16" not in fault.diagnosis


@pytest.mark.parametrize("seconds", [0.05, 0.2, 0.5, 8])
def test_a_scale_from_the_head_dim_of_v_is_never_called_no_scale(backends, seconds):
    case = Case(q_len=3, kv_len=5, head_dim=16, v_dim=1)
    fault = settled(backends("unlucky:slow_with_scale_from_v"), case, seconds)
    assert "none is applied" not in fault.diagnosis
    assert seconds < 8 or "v's head dim" in fault.diagnosis


def test_dropout_is_named_though_the_property_that_found_the_fault_cannot_do_without_it(backends):
    (fault,) = faults_in(backends("zoo:lse_sums_only_kept_weights"), 2000, stop_at_first=True)
    assert {"dropout_p", "return_lse"} <= set(fault.trigger)


def test_with_no_time_for_experiments_no_condition_is_stated(backends):
    case = Case(batch=3, q_len=9, kv_len=4, causal=True, empty_rows=True, dtype="float16")
    assert settled(backends("samples:top_left"), case, seconds=0).trigger == {}
