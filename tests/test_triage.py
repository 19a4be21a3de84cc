import pytest

import zoo
from attncheck import engine
from attncheck.harness.data.call import Place
from attncheck.harness.data.identity import Identity, same_fault
from attncheck.harness.data.trigger import Between
from attncheck.harness.faults.triage import Triage
from attncheck.harness.trial import Step, reference
from attncheck.kernels.case import Case
from harnessing import CountedSearch, faults_in


def first_fault(subject, steps=4000):
    (fault,) = faults_in(subject, steps, stop_at_first=True)
    return fault


@pytest.mark.parametrize(
    "name",
    [
        "causal_top_left",
        "causal_sees_next_key",
        "mask_inverted",
        "kv_heads_tiled",
        "groups_all_read_first_kv_head",
        "default_scale_from_v_dim",
        "window_left_one_short",
        "lse_in_base_2",
        "softcap_after_bias",
        "sinks_ignored",
        "q_assumed_contiguous",
        "partial_key_tile_dropped",
        "empty_rows_nan",
        "empty_rows_average_values",
        "kv_lens_from_first_batch_row",
        "bias_added_before_scale",
        "window_ignored_in_decode",
        "dq_scaled_twice",
        "backward_causal_top_left",
        "backward_ignores_window",
        "softcap_derivative_missing",
        "softmax_derivative_lacks_row_sum",
        "dv_not_summed_over_group",
    ],
)
def test_a_known_mistake_is_named_once(backends, name):
    (fault,) = faults_in(backends(f"zoo:{name}"), 500)
    assert fault.explanation.cause == zoo.FAULTS[name].cause
    assert fault.case.kv_len <= (zoo.FAULTS[name].keys or 2)


def test_top_left_causal_breaks_many_properties_and_is_one_finding(backends):
    (fault,) = faults_in(backends("samples:top_left"), 400)
    assert {"reference", "causal_alignment", "future_perturbation"} <= fault.breaks
    assert fault.trigger == {"causal": True, "lengths_differ": True}


def test_two_faults_are_two_findings_and_an_unknown_one_is_given_no_cause(backends):
    ignored, scaled = sorted(faults_in(backends("samples:two_faults"), 800), key=lambda f: f.case.kv_len)
    assert ignored.explanation.sentence == "`softcap` is ignored"
    assert scaled.explanation is None
    assert scaled.trigger == {"kv_len": Between(at_least=129), "dtype": ["float16"]}


def test_a_fault_at_one_window_size_names_that_size(backends):
    assert first_fault(backends("zoo:window_left_zero_means_unbounded")).trigger == {"window": [0]}


def test_a_fault_that_needs_a_late_maximum_shrinks_to_its_tile(backends):
    assert first_fault(backends("zoo:output_not_rescaled_for_new_maximum")).case.kv_len == 129


def test_a_fault_that_needs_two_equal_sizes_shrinks_both(backends):
    subject, case = backends("zoo:axes_of_q_guessed_from_their_sizes"), Case(kv_len=2, q_layout="transposed")
    step = Step(reference, case.edit(kv_heads=14, q_len=14))
    assert Triage(subject, (), 30).settle(step, subject.attempt(step).failure).culprit.case.q_len == 2


def test_a_fault_seen_under_one_mask_pattern_is_not_called_a_dropped_key(backends):
    assert first_fault(backends("zoo:loop_stops_at_masked_tile")).explanation is None


def test_a_segfault_is_shrunk_to_its_threshold_and_the_search_goes_on(backends):
    search = CountedSearch(backends("samples:segfaults_past_70_keys"), 300)
    search.run()
    (fault,) = search.triage.faults
    assert (fault.failure.symptom, fault.case.kv_len, fault.case.q_len) == ("crash", 71, 1)
    assert "SIGSEGV" in fault.diagnosis
    assert search.summary().checked > 100


def test_a_trigger_names_nothing_that_only_came_with_the_queries(backends):
    (fault,) = faults_in(backends("samples:aborts_past_3_causal_queries"), 200)
    assert fault.trigger == {"causal": True, "q_len": Between(at_least=4)}


def test_a_fault_with_two_triggers_claims_neither_as_the_only_one(backends):
    subject = backends("zoo:head_index_wraps_at_256")
    triage = Triage(subject, (), 30)
    for kv_heads in (257, 1):
        step = Step(reference, Case(q_heads=257, kv_heads=kv_heads, kv_len=2))
        fault = triage.settle(step, subject.attempt(step).failure).culprit
        assert ("only with 257" in fault.diagnosis) == (kv_heads == 257)
    assert len(triage.faults) == 1


@pytest.mark.parametrize(("dtypes", "is_same"), [(["float16"], True), (["float32", "float16"], False)])
def test_a_fault_of_half_precision_accounts_for_none_that_shows_in_float32(dtypes, is_same):
    in_half = Identity("wrong", "out", Place(), {"dtype": ["float16", "bfloat16"]})
    capped = Identity("wrong", "out", Place(), {"softcap": True, "dtype": dtypes})
    assert same_fault(in_half, capped, "kernel") == is_same


def test_an_abort_is_a_finding(backends):
    fault = first_fault(backends("samples:aborts_when_causal"))
    assert "SIGABRT" in fault.diagnosis
    assert fault.trigger == {"causal": True}


def test_a_hang_is_a_finding_and_is_not_met_again(backends):
    search = CountedSearch(backends("samples:hangs_with_a_window", timeout=2), 200)
    search.run()
    (fault,) = search.triage.faults
    assert (fault.failure.symptom, fault.case.kv_len, fault.trigger) == ("hang", 1, {"window": True})
    assert sum(tally.failed for tally in search.tallies.values()) == 1


def test_a_kill_that_does_not_repeat_is_no_fault_and_is_shown(backends):
    search = CountedSearch(backends("samples:killed_once"), 1)
    assert search.take(Step(reference, Case())).status == "passed"
    assert "SIGKILL" in search.summary().remarks[0]


def test_a_worker_that_keeps_growing_is_replaced(backends):
    subject = backends("samples:keeps_memory")
    first = subject.process.child
    assert faults_in(subject, 1600) == []
    assert subject.process.child != first


def test_a_fault_that_fires_one_call_in_three_shrinks(backends):
    fault = first_fault(backends("zoo:last_row_lost_one_call_in_three"))
    assert fault.reproducer.tries > 1
    assert fault.case.kv_len <= 2


def test_a_fault_that_needs_an_earlier_call_keeps_just_that_call(backends):
    fault = first_fault(backends("zoo:scale_cached_by_shape"))
    assert len(fault.reproducer.before) == 1
    assert fault.case.kv_len <= 2


def test_an_engines_life_shrinks_to_a_few_steps(backends):
    life = engine.select(["serving_life"])
    (fault,) = faults_in(backends("samples:remembers_block_tables"), 200, life, stop_at_first=True)
    assert len(fault.case.steps) == 2


def test_a_fault_that_had_no_time_for_its_trigger_swallows_no_other(backends):
    subject = backends("samples:ignores_the_cap_and_the_window")
    triage = Triage(subject, (), shrink_seconds=0.0)
    for option in ({"softcap": 1.0}, {"window": (1, None)}, {"softcap": 0.3}):
        step = Step(reference, Case(q_len=8, kv_len=8, head_dim=8, **option))
        triage.settle(step, subject.attempt(step).failure)
    assert [fault.suspected for fault in triage.faults] == [{"softcap": True}, {"window": True}]
