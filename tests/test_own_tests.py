"""`attncheck.cases` and `attncheck.check_case` in a user's Hypothesis test."""

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis.errors import Unsatisfiable

import attncheck
import samples
import zoo
from attncheck import Case


def run_as_a_user(backend, engine="hypothesis", examples=60):
    passed = []

    @seed(0)
    @settings(backend=engine, max_examples=examples, report_multiple_bugs=False)
    @given(attncheck.cases(backend, largest=20_000))
    def test(case):
        passed.append(attncheck.check_case(backend, case))

    test()
    return passed


@pytest.mark.parametrize("engine", ["hypothesis", "attncheck"])
def test_a_correct_kernel_passes_and_a_faulty_one_fails_on_a_small_case(engine):
    assert len(run_as_a_user(zoo.plain, engine)) >= 60
    with pytest.raises(AssertionError, match=r"(?s)should be.*case: batch=1 q_heads=1 .* kv_len=2 .*causal=True"):
        run_as_a_user(zoo.causal_sees_next_key, engine, 300)


def test_a_backend_that_is_given_by_name_has_its_known_findings():
    assert run_as_a_user("sdpa", "attncheck")
    with pytest.raises(AssertionError, match="known finding"):
        attncheck.check_case("sdpa", Case(q_len=2, kv_len=2, causal=True, scale=0.0))


def test_cases_that_are_all_declined_are_no_pass():
    with pytest.raises(Unsatisfiable):
        run_as_a_user(samples.declines_everything, examples=3)
    with pytest.raises(AssertionError, match="not checked: declined: window is not supported"):
        attncheck.check_case(samples.top_left, Case(window=(1, 1)))


def test_one_case_can_be_run_under_a_property_and_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    trial = attncheck.check_case(zoo.plain, Case(batch=2, kv_len=3), "batch_independence")
    assert [len(call["q"]) for call in trial.calls] == [2, 1]
    assert torch.equal(torch.get_rng_state(), before)


def test_a_wanted_feature_that_does_not_exist_is_an_error():
    with pytest.raises(attncheck.UsageError, match="Did you mean 'window'"):
        attncheck.cases(wanted=["windw"]).validate()
