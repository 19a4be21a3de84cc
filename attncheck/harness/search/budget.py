"""The clock's part in a search: when each stage must end, and which production sizes are in reach."""

from __future__ import annotations

import math

from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.settings import Settings
from attncheck.harness.subject import Subject
from attncheck.harness.worker.memory import free_host_bytes

MOST_FOR_CORE = 600.0  # seconds, unless the user sets a limit
FOR_SCALE = {"default": 60.0, "deep": 900.0}
LONGEST_CALL = 1 / 8  # at scale, as a share of the stage's time and of the timeout


class Budget:
    """Times are seconds of search since its start. Under a limit of the user's, every stage ends within it."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.seconds = settings, settings.search_seconds
        self.limit = settings.search_seconds if settings.time_limit else math.inf

    @property
    def end_of_witnesses(self) -> float:
        return self.limit / 2

    @property
    def pause_in_core(self) -> float:
        """So that a short run has time to give each property a case."""
        return min(0.7 * self.limit, self.end_of_core)

    @property
    def end_of_core(self) -> float:
        return self.limit if self.settings.time_limit else MOST_FOR_CORE

    def end_of_scale(self, now: float) -> float:
        return (now + self.limit) / 2 if self.settings.time_limit else now + FOR_SCALE[self.settings.profile]

    def end_of_search(self, now: float, in_large_calls: float) -> float:
        """The open search has the time that is left, and after a long plan some in any case.

        What the backend itself took at production sizes comes on top, or an unfused kernel would have none left.
        """
        counted = now - in_large_calls
        return min(self.limit, now + max(self.seconds - counted, min(self.seconds, counted / 3)))

    @property
    def end_of_catching_up(self) -> float:
        """A moment past the limit, for what has to come last."""
        return self.limit + 0.5 if self.settings.time_limit else MOST_FOR_CORE + self.seconds

    def is_in_reach(self, subject: Subject, case: BaseCase, seconds_left: float) -> bool:
        """A call that cannot finish would be taken for a hang, and one that fills the memory may end the run."""
        longest = min(seconds_left / 2, LONGEST_CALL * max(self.settings.timeout, seconds_left))
        fits = subject.pace.bytes_for(case) <= free_host_bytes(subject.process.pid) / 2
        return fits and subject.pace.forecast(case) <= min(longest, self.settings.timeout / 4)
