"""The obligations that the user's own model adds."""

from __future__ import annotations

import math
from collections.abc import Iterator

from attncheck.harness.choices import Draw, below
from attncheck.harness.data.workload import Workload
from attncheck.harness.planner import Level, Obligation, Region, Row
from attncheck.kernels.case import Case
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.model import longest_context, pin
from attncheck.kernels.planning.numbers import telling
from attncheck.kernels.planning.options import Options
from attncheck.kernels.planning.production import MOST_SCORES

PREFILL, DECODE = "your model in prefill", "your model in decoding"
LONG_PREFILL, FULL_LENGTH = "your model in a long prefill", "your model at its full length"


class OwnModel:
    def __init__(self, options: Options, workload: Workload) -> None:
        self.options, self.spec, self.workload = options, options.spec, workload

    def added_to(self, core: Region, scale: Region) -> tuple[Region, Region]:
        core_ones = [
            Obligation(name, frozenset([("model", name)]), if_no_case="declined") for name in (PREFILL, DECODE)
        ]
        scale_ones = [
            Obligation(name, frozenset([("model", name)]), if_no_case="out of reach")
            for name in (LONG_PREFILL, FULL_LENGTH)
        ]
        return self._extended(core, core_ones), self._extended(scale, scale_ones)

    def _extended(self, region: Region, obligations: list[Obligation]) -> Region:
        return region._replace(
            rows=lambda rng, given: [given] if "model" in given else region.rows(rng, given),
            draw=lambda draw, row: (self.draw if "model" in row else region.draw)(draw, row),
            obligations=[*obligations, *region.obligations],
            shapes=region.shapes + len(obligations),
        )

    def draw(self, draw: Draw, row: Row) -> Case | None:
        case = self._plain(row["model"]).edit(seed=draw(below("seed", 2**16)))
        if self.spec.equal_lengths and case.q_len != case.kv_len:
            return None
        return telling(draw, self.options.switched_on(case, "causal"), self.spec)

    def _plain(self, name: str) -> Case:
        workload = self.workload
        case = pin(workload, Case(window=(1, None), dtype=self.spec.dtypes[0]))  # type: ignore[arg-type]
        longest = longest_context(workload)
        if name == PREFILL:
            return case.edit(q_len=min(longest, 160), kv_len=min(longest, 160))
        if name == DECODE:
            return case.edit(kv_len=min(longest, 300))
        if name == FULL_LENGTH:  # one KV head and its group keep it in bounded memory
            return case.edit(kv_heads=1, q_len=min(4, longest), kv_len=longest)
        while case.kv_heads > 1 and case.q_heads * 1024**2 > MOST_SCORES:
            case = case.edit(kv_heads=case.kv_heads // 2)
        length = min(longest, max(1024, math.isqrt(2**25 // case.q_heads)))
        return case.edit(q_len=length, kv_len=length)

    def levels(self, case: Case) -> Iterator[Level]:
        pinned = pin(self.workload, case.edit(window=case.window or (1, None)))
        if fit(pinned, self.spec).group != pinned.group or pinned.edit(kv_heads=case.kv_heads) != case:
            return
        has_all_heads, longest = case.q_heads == pinned.q_heads, self.workload.max_len
        reached = {
            PREFILL: has_all_heads and case.q_len >= min(longest, 128),
            DECODE: has_all_heads and case.q_len == 1 and case.kv_len >= min(longest, 256),
            LONG_PREFILL: case.q_len >= min(longest, 1024),
            FULL_LENGTH: max(keys for _, keys in case.lengths) >= longest,
        }
        yield from (("model", name) for name, is_reached in reached.items() if is_reached)
