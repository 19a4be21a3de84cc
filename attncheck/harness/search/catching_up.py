"""Small cases for each property and named feature that has had none, however slow the backend is."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from attncheck.harness.data.findings import Tally
from attncheck.harness.search.named_features import NamedFeatures
from attncheck.harness.search.schedule import Schedule, Turn
from attncheck.harness.trial import Property

TRIES = 40  # for a property
MOST_FRUITLESS = 3  # of those in a row that draw no case for it
MOST_UNCHECKED = 12  # of those that cost a call, and show nothing
FEATURE_DRAWS, FEATURE_CALLS = 200, 20  # for a feature; a decline costs little
COUNTS = {"checked", "failed", "known", "declined", "unchecked"}


def turns_for_property(chosen: Property, tally: Tally, schedule: Schedule) -> Iterator[Turn | None]:
    fruitless, unchecked_before = 0, sum(tally.unchecked.values())
    for _ in range(TRIES):
        shows_nothing = sum(tally.unchecked.values()) - unchecked_before >= MOST_UNCHECKED
        if tally.checked or tally.failed or tally.known > 4 or tally.unsupported or shows_nothing:
            return
        turn = schedule.small_turn(chosen)
        fruitless = 0 if turn else fruitless + 1
        if fruitless == MOST_FRUITLESS:
            break
        yield turn
    if not tally.model_dump(include=COUNTS, exclude_defaults=True):
        tally.unsupported = "no case inside the backend's limits fits it"


def turns_for_features(
    features: NamedFeatures, schedule: Schedule, is_moot: Callable[[], bool]
) -> Iterator[Turn | None]:
    for feature in list(features.unproven):
        most_calls = feature.calls_taken + FEATURE_CALLS
        for draw in range(FEATURE_DRAWS):
            if feature.passed or feature.calls_taken >= most_calls or is_moot():
                break
            chosen = feature.checked_by[draw % len(feature.checked_by)]
            turn = schedule.small_turn(chosen, feature.used_when)
            if turn is None and not feature.tries:
                feature.has_no_case = True
                break
            yield turn
