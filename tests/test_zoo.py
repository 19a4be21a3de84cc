import pytest

import zoo
from attncheck import engine
from attncheck.harness.trial import Step, reference
from attncheck.kernels.case import Case
from harnessing import CountedSearch, first_failure


@pytest.mark.parametrize("name", zoo.FAULTS)
def test_the_search_catches(backends, name):
    """Free draws are the quickest to find most faults, so the plan is only tried on those that they leave."""
    subject = backends(f"zoo:{name}")
    assert first_failure(CountedSearch(subject, 1000)) or first_failure(CountedSearch(subject, 8000, plan=True))


@pytest.mark.parametrize("name", zoo.CORRECT)
def test_the_search_passes(backends, name):
    search = CountedSearch(backends(f"zoo:{name}"), steps=1200, seed=len(name))
    failure = first_failure(search)
    assert failure is None, (failure.message, str(failure.case))
    assert all(tally.checked for tally in search.tallies.values() if not tally.unsupported)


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
