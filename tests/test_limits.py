from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import attncheck
import limited
from attncheck.harness.search.schedule import Schedule
from attncheck.harness.trial import Step, reference
from attncheck.kernels.case import Case
from attncheck.kernels.discovery import Discovery, decorator_text
from attncheck.kernels.generation.build import build
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.properties.masking import bool_equals_additive
from harnessing import EVERY_FEATURE, CountedSearch, first_failure, spec_of


@pytest.mark.parametrize("name", limited.DECLARATIONS)
def test_under_its_declarations_no_case_is_declined_or_fails(backends, name):
    search = CountedSearch(backends(f"limited:declared_{name}"), 400)
    assert first_failure(search) is None and search.problem() is None
    assert {name: tally.declined for name, tally in search.tallies.items() if tally.declined and not tally.note} == {}


@pytest.mark.parametrize("name", limited.DECLARATIONS)
def test_discover_finds_them(backends, name):
    discovery = Discovery(backends(f"limited:{name}"))
    assert discovery.run()
    assert decorator_text(discovery.spec) == decorator_text(spec_of(getattr(limited, f"declared_{name}")))


def test_the_limits_of_a_feature_a_variant_and_a_device_hold_there_alone(backends):
    search = CountedSearch(backends("limited:two_kernels"), 400)
    search._work(search.plan.core(), 600)
    assert first_failure(search) is None
    outcomes = search.summary().strength.core
    assert [outcomes[name] for name in ("the variant decode", "softcap", "window with backward")] == ["met"] * 3
    assert outcomes["head dim 128"] == "met" and "softcap with backward" not in outcomes


@pytest.mark.parametrize(("dtype", "status"), [("float16", "passed"), ("float32", "unchecked")])
def test_a_property_adds_no_feature_whose_limits_the_case_is_outside(backends, dtype, status):
    step = Step(bool_equals_additive, Case(q_len=4, kv_len=4, head_dim=8, mask="random", dtype=dtype))
    assert backends("limited:half_bias").attempt(step).status == status


def test_a_feature_that_its_limits_leave_no_case_is_named():
    never_masked = attncheck.backend(limited.insists_on_causal, causal_only=True, exclusive=[["causal", "mask"]])
    assert "no case inside its limits has it: mask" in attncheck.check(never_masked, time=0.3).runs[0].remarks[0]


@pytest.mark.parametrize("finite_pages", [False, True])
def test_a_page_holds_nan_unless_it_must_be_finite(finite_pages):
    spec = replace(EVERY_FEATURE, finite_pages=finite_pages)
    call = build(fit(Case(kv_len=16, kv_lens=(3,), page_size=16, nan_slots=True), spec), spec)
    assert np.isfinite(call["v"]).all() == finite_pages


def test_features_that_exclude_each_other_share_the_cases():
    schedule = Schedule([reference], spec_of(limited.declared_one_mask), "a")
    cases = [schedule.next().step.case for _ in range(1000)]
    counts = Counter(name for case in cases for name in ("causal", "mask", "bias") if case.has(name))
    assert min(counts.values()) > 150


@pytest.mark.parametrize(
    ("declarations", "message"),
    [
        ({"exclusive": ["causal", "mask"]}, "lists of two keywords or more"),
        ({"exclusive": [["causal", "msk"]]}, "Did you mean 'mask'"),
        ({"only_with": ["causal"]}, "a dict such as"),
        ({"only_with": {"alibi": "causal"}}, "does not take 'alibi'"),
        ({"limits_with": {"mask": ["float16"]}}, "a dict such as"),
        ({"limits_with": {"msk": {"gqa": False}}}, "Did you mean 'mask'"),
        ({"limits_with": {"mask": {"layout": "bshd"}}}, "cannot narrow 'layout'"),
        ({"limits_with": {"mask": {"without": ["bais"]}}}, "Did you mean 'bias'"),
        ({"limits_with": {"mask": {"dtypes": ["float64"]}}}, "leaves no dtypes with mask"),
        ({"variants": ["a", "b"], "limits_with": {"a": {"gqa": False}}}, "Put a general one first"),
        ({"causal_only": True, "only_with": {"causal": "window"}}, "requires causal in every call"),
    ],
)
def test_a_declaration_that_makes_no_sense_is_an_error(declarations, message):
    with pytest.raises(attncheck.UsageError, match=message):
        spec_of(attncheck.backend(limited.one_mask, **declarations))
