"""Each property either catches what `t.run()` on its cases does not, or says that it only chooses cases."""

from dataclasses import replace

import pytest

from attncheck.harness.trial import BaseTrial, by_name, reference
from attncheck.kernels.properties import PROPERTIES
from harnessing import CountedSearch, first_failure

STEPS = 400
CAUGHT_BY_ITS_CASES = {
    "reference": "scale_ignored",
    "row_sums": "epsilon_in_denominator",
    "weights": "partial_key_tile_dropped",
    "mask_polarity": "mask_inverted",
    "causal_alignment": "causal_top_left",
    "fully_masked_rows": "empty_rows_nan",
    "window_edges": "window_left_one_long",
    "gqa_mapping": "kv_heads_tiled",
    "lse": "lse_in_base_2",
    "gradients": "dq_scaled_twice",
    "hidden_key_gradients": "dk_of_cache_tail_not_cleared",
    "gqa_gradients": "dv_not_summed_over_group",
    "empty_row_gradients": "empty_rows_nan_in_dq",
    "inputs_unchanged": "q_scaled_in_place",
    "output_form": "output_left_in_float32",
    "strides": "q_assumed_contiguous",
    "outside_memory": "reads_one_row_past_v",
    "packed_sequences": "packed_sees_previous_sequences_last_key",
    "kv_cache": "last_page_tail_times_zero",
    "ragged_queries": "ragged_positions_from_longest_query_count",
    "cache_append": "append_clears_the_next_slot",
    "rotary": "rotary_positions_start_at_zero",
}
CAUGHT_BY_ITS_BODY = {
    "value_range": "narrow:extrapolates_where_scores_round_badly",
    "linearity": "narrow:v_enters_the_weights_where_scores_round_badly",
    "future_perturbation": "narrow:causal_subtracts_1e4",
    "padding_isolation": "narrow:key_mask_subtracts_1e4",
    "hidden_key_isolation": "narrow:mask_subtracts_1e4",
    "causal_equals_mask": "narrow:mask_ignored",
    "bool_equals_additive": "narrow:bias_ignored",
    "key_permutation": "narrow:k_cached_by_checksum",
    "query_permutation": "narrow:q_cached_by_checksum",
    "batch_independence": "narrow:lone_batch_row_squeezed",
    "head_independence": "narrow:lone_head_squeezed",
    "bias_shift": "narrow:bias_clamped",
    "split_merge": "narrow:lone_key_has_an_lse_of_0",
    "incremental_decoding": "zoo:causal_top_left_in_decode",
    "dropout_off": "narrow:drops_1_in_256_at_p_0",
    "dropout_scaling": "zoo:dropout_not_rescaled",
    "dropout_rate": "zoo:dropout_rate_a_fifth_too_low",
    "dropout_backward": "zoo:backward_draws_new_dropout_mask",
    "fresh_outputs": "narrow:output_kept_for_the_last_shape",
    "no_history": "narrow:causal_cached_for_the_last_shape",
    "no_stale_options": "narrow:scale_cached_for_the_last_shape",
    "nan_propagates": "zoo:nan_output_replaced_by_zero",
    "packed_equals_alone": "narrow:dense_calls_unscaled",
    "serving_life": "narrow:block_table_cached_for_the_last_shape",
}
NOTED = {
    "sentinel_rows": "sdpa",
    "sentinel_padding": "narrow:causal_adds_finfo_min",
    "masked_nan": "zoo:plain",
    "freed_slots": "zoo:serving",
    "nan_scores": "narrow:weights_through_nan_to_num",
    "score_overflow": "zoo:eager",
    "determinism": "narrow:jitters",
    "invalid_input": "narrow:drops_spare_values",
}


def gutted(chosen):
    return replace(chosen, check=reference.check, alias=chosen.name)


def test_every_property_is_in_the_table_for_what_it_says_of_itself():
    plain = {each.name for each in PROPERTIES if each.only_chooses_cases or each is reference}
    notes = {each.name for each in PROPERTIES if each.note}
    assert set(CAUGHT_BY_ITS_CASES) == plain and set(NOTED) == notes
    assert set(CAUGHT_BY_ITS_BODY) == {each.name for each in PROPERTIES} - plain - notes


@pytest.mark.parametrize(("name", "kernel"), CAUGHT_BY_ITS_BODY.items())
def test_its_body_catches_a_kernel_that_a_plain_run_of_its_cases_passes(backends, name, kernel):
    chosen = by_name(PROPERTIES, name)
    assert first_failure(CountedSearch(backends(kernel), STEPS, [chosen]))
    failure = first_failure(CountedSearch(backends(kernel), STEPS, [gutted(chosen)]))
    assert failure is None, (failure.message, str(failure.case))


@pytest.mark.parametrize(("name", "kernel"), CAUGHT_BY_ITS_CASES.items())
def test_one_that_only_chooses_cases_catches_its_kind_of_fault_with_no_claim_or_call_of_its_own(
    backends, monkeypatch, name, kernel
):
    monkeypatch.delattr(BaseTrial, "claim")
    failure = first_failure(CountedSearch(backends(f"zoo:{kernel}"), STEPS, [by_name(PROPERTIES, name)]))
    assert failure and len(failure.calls) == 1


@pytest.mark.parametrize("kernel", ["narrow:nan_in_q_zeroed", "zoo:nan_key_skipped", "narrow:nan_in_v_zeroed"])
def test_nan_that_is_lost_in_any_other_way_than_as_a_row_of_0_is_a_fault(backends, kernel):
    assert first_failure(CountedSearch(backends(kernel), STEPS, [by_name(PROPERTIES, "nan_propagates")]))


@pytest.mark.parametrize(("name", "kernel"), NOTED.items())
def test_a_note_records_open_behaviour_that_a_plain_run_does_not_show(backends, name, kernel):
    chosen = by_name(PROPERTIES, name)
    for each, is_remarked in ((chosen, True), (gutted(chosen), False)):
        search = CountedSearch(backends(kernel), 200, [each])
        assert first_failure(search) is None
        assert bool(search.tallies[name].remark) == is_remarked
