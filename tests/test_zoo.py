import pytest

import zoo
from attncheck import engine
from attncheck.harness.case import Case
from attncheck.harness.subject import Step
from attncheck.harness.trial import reference
from attncheck.properties import PROPERTIES
from harnessing import CountedSearch, first_failure

# For each property, a kernel that it alone must be able to catch.
CAUGHT_BY = {
    "reference": "scale_ignored",
    "row_sums": "epsilon_in_denominator",
    "weights": "partial_key_tile_dropped",
    "value_range": "causal_sees_next_key",
    "linearity": "nan_after_16_hidden_keys",
    "future_perturbation": "causal_sees_next_key",
    "padding_isolation": "kv_lens_inclusive",
    "hidden_key_isolation": "mask_subtracts_1e4",
    "mask_polarity": "mask_inverted",
    "causal_alignment": "causal_top_left",
    "fully_masked_rows": "empty_rows_nan",
    "window_edges": "window_left_one_long",
    "causal_equals_mask": "causal_hides_diagonal",
    "bool_equals_additive": "rows_emptied_by_bias_nan",
    "gqa_mapping": "kv_heads_tiled",
    "key_permutation": "lone_key_in_last_tile_dropped",
    "query_permutation": "lone_query_in_last_tile_unwritten",
    "batch_independence": "mask_from_first_batch_row",
    "head_independence": "bias_from_first_head",
    "bias_shift": "maximum_not_subtracted",
    "lse": "lse_in_base_2",
    "split_merge": "lse_without_the_maximum",
    "incremental_decoding": "causal_top_left_in_decode",
    "gradients": "dq_scaled_twice",
    "hidden_key_gradients": "dk_of_cache_tail_not_cleared",
    "gqa_gradients": "dv_not_summed_over_group",
    "empty_row_gradients": "empty_rows_nan_in_dq",
    "dropout_off": "scale_ignored",
    "dropout_scaling": "dropout_not_rescaled",
    "dropout_rate": "dropout_rate_a_fifth_too_low",
    "dropout_backward": "backward_draws_new_dropout_mask",
    "inputs_unchanged": "q_scaled_in_place",
    "output_form": "output_left_in_float32",
    "fresh_outputs": "output_buffer_reused",
    "no_history": "alibi_slopes_cached_by_shape",
    "no_stale_options": "scale_cached_by_shape",
    "strides": "q_assumed_contiguous",
    "outside_memory": "reads_one_row_past_v",
    "nan_propagates": "nan_output_replaced_by_zero",
    "packed_sequences": "packed_sees_previous_sequences_last_key",
    "packed_equals_alone": "packed_boundaries_ignored",
    "kv_cache": "last_page_tail_times_zero",
    "cache_append": "append_clears_the_next_slot",
    "rotary": "rotary_positions_start_at_zero",
    "serving_life": "append_stays_on_its_first_page",
}


@pytest.mark.parametrize("name", zoo.FAULTS)
def test_the_search_catches(backends, name):
    assert first_failure(CountedSearch(backends(f"zoo:{name}"), steps=8000))


@pytest.mark.parametrize("name", zoo.CORRECT)
def test_the_search_passes(backends, name):
    search = CountedSearch(backends(f"zoo:{name}"), steps=1200, seed=len(name))
    failure = first_failure(search)
    assert failure is None, (failure.message, str(failure.case))
    assert all(tally.checked for tally in search.tallies.values() if not tally.unsupported)


@pytest.mark.parametrize("name", [each.name for each in PROPERTIES if not each.note])
def test_each_property_catches_a_kernel_by_itself(backends, name):
    search = CountedSearch(backends(f"zoo:{CAUGHT_BY[name]}"), 400, engine.select([name]))
    assert first_failure(search)


def test_cancellation_in_autograd_through_a_split_merge_is_within_the_bound(backends):
    sizes = {"kv_len": 7, "head_dim": 2, "seed": 15942}
    case = Case(bias="large", grads=("k",), logits="integers", values="one_hot", upstream="one_column", **sizes)
    assert backends("zoo:split_kv").attempt(Step(reference, case)).status == "passed"


def test_a_float32_dbias_beside_float64_inputs_may_round_under_dropout(backends):
    sizes = {"q_len": 2, "kv_len": 2, "head_dim": 3, "dtype": "float64", "variant": "MATH", "seed": 3}
    case = Case(
        dropout_p=0.5, bias="zero", bias_float32=True, grads=("bias",), logits="integers", values="one_hot", **sizes
    )
    assert backends("sdpa-math").attempt(Step(*engine.select(["dropout_backward"]), case)).status == "passed"


def test_an_append_to_a_packed_cache_is_no_write_to_q(backends):
    case = Case(kv_lens=(1,), append=True, q_layout="packed", k_layout="packed")
    assert backends("zoo:serving").attempt(Step(reference, case)).status == "passed"


def test_a_quantised_kernel_is_held_to_its_declared_limit(backends):
    search = CountedSearch(backends("samples:int8_inside"), 1500)
    assert first_failure(search) is None
    assert search.tallies["reference"].checked > 50
    assert first_failure(CountedSearch(backends("samples:int8_inside_causal_ignored"), 1500))
    assert first_failure(CountedSearch(backends("zoo:int8_inside"), 1500))


@pytest.mark.parametrize("name", ["takes_one_case_in_a_thousand", "decodes_one_model"])
def test_the_search_moves_to_the_cases_that_a_backend_takes(backends, name):
    search = CountedSearch(backends(f"samples:{name}"), 3000)
    assert first_failure(search) is None
    assert search.summary().checked > 200


def test_a_forward_only_kernel_may_raise_on_inputs_that_need_gradients(backends):
    search = CountedSearch(backends("samples:through_numpy"), 300)
    assert first_failure(search) is None
    assert set(search.tallies["gradients"].declined) == {"the output has no grad_fn"}


@pytest.mark.parametrize(
    ("backend", "note"),
    [("zoo:eager", "score_overflow"), ("zoo:plain", "masked_nan"), ("sdpa", "sentinel_rows")],
)
def test_open_behaviour_is_a_note_and_no_failure(backends, backend, note):
    search = CountedSearch(backends(backend), 200, engine.select([note]))
    assert first_failure(search) is None
    assert search.tallies[note].remark
