"""The open search's cases for deep paths: each region's in turn, and in between those that follow a lead."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable

from attncheck.harness.data.call import Branch
from attncheck.harness.data.case import BaseCase
from attncheck.harness.planner import Planner, Recipe
from attncheck.harness.search.covering import Covering, drawn_from
from attncheck.harness.search.leads import Leads

FOLLOWING = 0.5  # the share of cases, while there is a lead


class DeepPaths:
    def __init__(self, planner: Planner, seed: str) -> None:
        one_round: list[Covering] = []
        for index, (region, count) in enumerate(planner.paths):
            one_round += [Covering(planner, region, f"{seed} paths {index}")] * count
        self._coverings = itertools.cycle(one_round)
        self._rng = random.Random(f"{seed} leads")
        self.leads: Leads | None = Leads([each.region for each in one_round], self._rng)
        self._latest: Recipe

    def next(self) -> BaseCase | None:
        lead = self.leads.next() if self.leads and self._rng.random() < FOLLOWING else None
        case, self._latest = drawn_from(lead, self._rng) if lead else next(self._coverings).next_case()
        if case is None:
            self.learn(())
        return case

    def learn(self, branches: Iterable[Branch]) -> None:
        """Those that the latest case took."""
        if self.leads:
            self.leads.learn(self._latest, branches)

    def skip_for_time(self) -> None:
        """A faster machine learns from the latest case, so from here on the clock would choose what is followed."""
        self.leads = None
