"""The open search follows the rare branches of a backend's own code."""

import random
import sys

import pytest

import zoo
from attncheck.harness.data.call import Branch
from attncheck.harness.planner import Recipe, Region
from attncheck.harness.search.leads import Leads
from attncheck.harness.trial import Step, reference
from attncheck.harness.worker.branches import recorded_in
from attncheck.kernels.case import Case
from harnessing import CountedSearch, first_failure

DIALS = "abcdef"
REGION = Region(lambda rng, given: [{name: rng.randrange(5) for name in DIALS}], lambda draw, row: None)


def branch(number):
    return Branch("backend.py", 1, number, number + 2)


def cases_until_all_dials_are_0(seed):
    """Each dial is a condition, which is reached only if those before it hold. By luck that takes 15,625 cases."""
    rng = random.Random(seed)
    leads = Leads([REGION], rng)
    for count in range(1, 5000):
        recipe = leads.next() or Recipe(REGION, REGION.rows(rng, {})[0], {})
        met = next((index for index, name in enumerate(DIALS) if recipe.row[name]), len(DIALS))
        if met == len(DIALS):
            return count
        leads.learn(recipe, map(branch, range(met + 1)))
    return count


@pytest.mark.parametrize("seed", range(5))
def test_six_conditions_are_met_one_after_the_other(seed):
    assert cases_until_all_dials_are_0(seed) < 500


def test_branches_that_no_case_brings_about_are_soon_given_up():
    leads, followed = Leads([REGION], random.Random(0)), 0
    leads.learn(Recipe(REGION, {"a": 1}, {}), map(branch, range(1000)))
    for _ in range(100):
        recipe = leads.next()
        followed += recipe is not None
        leads.learn(recipe or Recipe(REGION, {}, {}), [branch(0)])
    assert 0 < followed <= 4


def test_each_way_is_recorded_once_and_only_during_the_call():
    def sign(number):
        for _ in range(100):
            word = "negative" if number < 0 else "positive"
        return word

    negative, positive, again = [], [], []
    for branches, number in ((negative, -1), (positive, 1), (again, -1)):
        with recorded_in(branches):
            sign(number)
        sign(-number)
    assert set(negative) - set(positive) and set(positive) - set(negative)
    assert negative == again and len(negative) < 6 and sys.monitoring.get_tool(4) is None


def test_a_worker_reports_the_backends_branches_and_none_of_the_harness(backends):
    trial = backends("zoo:plain").attempt(Step(reference, Case(kv_len=4)), records_branches=True)
    files = {each.file for each in trial.results[0].branches}
    assert zoo.kernel.__file__ in files and not any("attncheck/harness" in file for file in files)


def test_a_fault_behind_six_conditions_is_found(backends):
    search = CountedSearch(backends("samples:behind_six_conditions"), 1500, [reference], plan=True)
    search.follows_plan = False
    search.subject.pace.affordable = lambda case, seconds: True
    assert first_failure(search)


def test_leads_end_with_the_first_deep_path_that_is_skipped_for_time(backends):
    search = CountedSearch(backends("zoo:plain"), 80, plan=True)
    search.follows_plan = False
    search.subject.pace.affordable = lambda case, seconds: False
    search.run()
    assert search.schedule.paths.leads is None


def test_an_undeclared_torch_compile_runs_as_before_while_its_branches_are_recorded(backends):
    subject = backends("slow_kernels:compiled_by_dynamo")
    cases = [Case(q_len=3, kv_len=keys, causal=causal) for keys in (4, 9, 4) for causal in (True, False)]
    assert {subject.attempt(Step(reference, case), records_branches=True).status for case in cases} == {"passed"}
