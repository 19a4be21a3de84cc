"""Hypothesis draws every case, and the clock chooses none."""

import random

import pytest
from hypothesis import given, seed, settings
from hypothesis.control import current_build_context
from hypothesis.internal.conjecture.data import ConjectureData

import attncheck
import zoo
from attncheck.harness.search.loop import Search
from attncheck.harness.search.schedule import Schedule
from attncheck.harness.sweep import Sweep, draw_from
from attncheck.harness.trial import reference
from attncheck.kernels.properties import PROPERTIES
from harnessing import EVERY_FEATURE, CountedSearch, spec_of


def turns_of(search):
    """Runs it, and returns each step that its schedule gave."""
    steps, next_turn = [], search.schedule.next

    def recorded():
        turn = next_turn()
        steps.append(turn and turn.step)
        return turn

    search.schedule.next = recorded
    search.run()
    return steps


def test_a_seed_fixes_the_sequence_of_cases():
    def sequence(seed):
        schedule = Schedule([each for each in PROPERTIES if each.weight], EVERY_FEATURE, seed)
        return [schedule.next() for _ in range(300)]

    assert sequence("a") == sequence("a") != sequence("b")


@pytest.mark.parametrize("name", ["zoo:plain", "samples:takes_one_case_in_a_thousand"])
def test_cases_that_are_skipped_for_time_change_none_that_follow(backends, name):
    def run(affordable):
        search = CountedSearch(backends(name), 400)
        search.subject.pace.affordable = lambda case, seconds: affordable
        return turns_of(search), search.steps

    (on_a_fast_machine, taken), (on_a_slow_one, fewer) = run(True), run(False)
    assert on_a_slow_one == on_a_fast_machine
    assert fewer < taken - 20


@pytest.mark.parametrize("name", ["zoo:engine", "samples:slow"])
def test_every_case_of_a_default_run_is_what_a_strategy_returned(monkeypatch, name):
    drawn, tried, draw = set(), [], ConjectureData.draw

    def watched(data, strategy, **options):
        value = draw(data, strategy, **options)
        if data.depth == 0:
            drawn.update(value if isinstance(value, tuple) else [value])
        return value

    monkeypatch.setattr(ConjectureData, "draw", watched)
    monkeypatch.setattr(Search, "attempt", lambda search, step: tried.append(step.case) or search.subject.attempt(step))
    attncheck.check(name, time=6)
    assert len(tried) > 20 and set(tried) <= drawn


def test_a_users_strategy_gives_the_cases_of_a_search():
    schedule = Schedule([reference], spec_of(zoo.serving), "a")
    searched = [schedule.next().step.case for _ in range(200)]
    strategy = attncheck.cases(zoo.serving)
    for number in range(100, 200):  # the first few are kept small
        rng = random.Random(f"a {number}")
        rng.random()  # the schedule's own choice, of whether to follow an accepted case
        assert draw_from(strategy, rng)[0] == searched[number - 1]


def test_as_a_backend_of_hypothesis_the_sweep_spreads_over_shapes():
    shapes, providers = [], set()

    @seed(0)
    @settings(backend="attncheck", max_examples=200, derandomize=False)
    @given(attncheck.cases())
    def collect(case):
        providers.add(type(current_build_context().data.provider))
        shapes.append((case.batch, case.q_heads, case.q_len, case.kv_len, case.head_dim))

    collect()
    assert Sweep in providers and len(set(shapes)) > 0.85 * len(shapes)
