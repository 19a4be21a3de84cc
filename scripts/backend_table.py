"""Rewrites the table in docs/backends.md from real runs: python scripts/backend_table.py REPORT_FOLDER..."""

import importlib
import re
import sys
from pathlib import Path

from attncheck import adapters
from attncheck.harness.data import spec as specs
from attncheck.kernels.contract import CONVENTIONS, Spec
from attncheck.kernels.features import FIELD_OF_KEYWORD
from attncheck.reports.folder import read_report
from attncheck.reports.merge import merge

FEATURES = (*FIELD_OF_KEYWORD, "backward", "GQA")
PAGE = Path(__file__).parents[1] / "docs" / "backends.md"


def passed_and_not(run):
    """A feature has passed if its obligation was met, which takes a case on which a mistake in it would show."""
    outcomes = {name: run.strength.core[name] for name in FEATURES if name in run.strength.core}
    passed = [name for name, outcome in outcomes.items() if outcome == "met"]
    return passed, [name for name in outcomes if name not in passed]


def row(run):
    module, _, attribute = adapters.locate(run.backend).partition(":")
    spec = specs.declared(getattr(importlib.import_module(module), attribute))[0]
    declared = [name for name in (*CONVENTIONS, "empty_lse") if getattr(spec, name) != getattr(Spec, name)]
    tallies = run.properties.values()
    declined = sum(sum(tally.declined.values()) for tally in tallies)
    others = sum(tally.checked + tally.failed + tally.known + sum(tally.unchecked.values()) for tally in tallies)
    return [
        f"`{run.backend}`" + " †" * bool(run.problem or run.strength.limited_by),
        *map(", ".join, passed_and_not(run)),
        ", ".join(f"`{name}={getattr(spec, name)}`" for name in declared),
        f"{run.checked:,} in {run.seconds:.0f} s",
        f"{declined / (declined + others):.1%}",
        f"{run.peak:.2f}",
        str(sum(bool(entry.hits) for entry in run.known)),
    ]


if __name__ == "__main__":
    runs = merge([read_report(Path(folder)) for folder in sys.argv[1:]]).runs
    head = ["backend", "passed with", "not passed", "conventions", "cases", "declined", "peak", "known"]
    rows = [head, ["---"] * len(head), *map(row, sorted(runs, key=lambda r: list(adapters.BUILT_IN).index(r.backend)))]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    between = re.compile(r"(?s)(?<=<!-- table -->\n).*(?=<!-- /table -->)")
    PAGE.write_text(between.sub(table, PAGE.read_text()))
