"""The Jinja environment that every text report shares, and the wording that they have in common."""

import functools
import math
import re
import shlex
from collections import Counter
from typing import Any

from jinja2 import Environment, PackageLoader, select_autoescape

from attncheck.harness.data.findings import Finding, Grid, Report, Run, Status, Tally
from attncheck.reports.strength import left_over, strength_text


def printable(text: object) -> str:
    """One line with no control characters: a backend's text cannot end a comment or move a cursor."""
    return "".join(c if c.isprintable() else " " for c in str(text))


def markdown_text(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#!~@$])", r"\\\1", printable(text))


def fenced(text: str, language: str = "") -> str:
    """A code block that nothing in the text can close."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def advice(finding: Finding) -> str:
    """For the user who ran the check. A bug report leaves it out, since it means nothing to a maintainer."""
    if finding.symptom != "error":
        return ""
    if "grads" in finding.trigger:
        return "If the backend has no backward pass, declare that with @attncheck.backend(backward=False)."
    return (
        "If this input is outside the backend's limits, declare them with @attncheck.backend(dtypes=..., "
        "head_dims=..., accepts=...), or raise NotImplementedError."
    )


def code_lines(run: Run) -> list[str]:
    lines = []
    for folder, packages in run.code.items():
        more = f" and {len(packages) - 4} more" if len(packages) > 4 else ""
        lines.append(f"{', '.join(packages[:4])}{more} from {folder}")
    return lines


def versions(packages: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in packages.items())


def cell(value: float) -> str:
    if value == 0:
        return "."
    if abs(value) >= 1e5:
        return f"{value:.0e}".replace("e+0", "e").replace("e+", "e") if abs(value) < 1e99 else "inf"
    if abs(value) >= 10:
        return f"{value:.0f}"
    return f"{value:.2f}" if not abs(value) < 0.005 else f"{value:.0e}"


def grid_lines(grids: list[Grid]) -> list[str]:
    """The last few rows and columns of each grid, side by side."""
    blocks = []
    for grid in grids:
        columns = range(len(grid.cells[0]))[-7:]
        lines = [grid.shows, "     " + "".join(f"{grid.first_column + j:>6}" for j in columns)]
        rows = range(len(grid.cells))
        for i in rows if len(rows) <= 7 else rows[len(rows) // 2 - 3 :][:7]:
            lines.append(f"{grid.first_row + i:>5}" + "".join(f" {cell(grid.cells[i][j]):>5}" for j in columns))
        blocks.append([line.ljust(max(map(len, lines))) for line in lines])
    return ["    ".join(parts).rstrip() for parts in zip(*blocks, strict=True)]


def shade(value: float, grid: Grid) -> str:
    """A CSS colour. Weights are blue; error over bound is green up to 1 and red past it."""
    if not math.isfinite(value):
        return "hsl(300 60% 70%)"
    if grid.shows != "error over bound":
        return f"hsl(215 75% {98 - 45 * min(1.0, abs(value)) ** 0.5:.0f}%)"
    return "hsl(5 85% 72%)" if value > 1 else f"hsl(140 45% {97 - 25 * value:.0f}%)"


def reasons(tally: Tally) -> str:
    parts = [f"{count:,} declined: {why}" for why, count in Counter(tally.declined).most_common()]
    return "; ".join(parts + [f"{count:,} not checked: {why}" for why, count in Counter(tally.unchecked).most_common()])


def verdict(report: Report) -> str:
    count, status = len(report.findings), report.status
    if status == Status.INTERRUPTED:
        return f"Interrupted, with {count} finding{'s' * (count != 1)} so far"
    if status == Status.INCOMPLETE and report.unfinished:
        return "Incomplete: a run has not ended, or was stopped"
    if status == Status.INCOMPLETE:
        return f"Incomplete: nothing came back from {', '.join(report.missing_shards)}"
    if status == Status.TOO_LITTLE_CHECKED:
        problems = [run for run in report.runs if run.problem]
        how_much = "Too little" if any(run.checked for run in problems) else "Nothing"
        return " ".join([f"{how_much} was checked.", *(f"{run.backend}: {run.problem}" for run in problems)])
    if gate := report.gate:
        count = sum(change.fails for change in gate.changes)
        scope = " (this says nothing of GPU kernels)" if gate.new.device == "cpu" else ""
        return f"{count or 'No'} regression{'s' * (count > 1)} on {gate.new.device}{scope}"
    if count:
        so_far = " so far, from a run that has not ended or was stopped" if report.unfinished else ""
        return f"{count} finding{'s' * (count > 1)}{so_far}"
    known = sum(bool(entry.hits) for run in report.runs for entry in run.known)
    checked = sum(run.checked for run in report.runs)
    return f"No new findings in {checked:,} cases" + (f" ({known} known)" if known else "")


def strengths(report: Report) -> list[str]:
    """One for each backend."""
    runs = [run for run in report.runs if run.strength]
    return [(f"{run.backend}: " if len(report.runs) > 1 else "") + strength_text(run) + "." for run in runs]


def full_verdict(report: Report) -> str:
    return " ".join([verdict(report).rstrip(".") + ".", *strengths(report)])


@functools.cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("attncheck.reports"),
        autoescape=select_autoescape(["html.jinja"]),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    shared = (printable, advice, code_lines, markdown_text, fenced, versions, cell, grid_lines, shade, reasons, verdict)
    environment.filters |= {function.__name__: function for function in (*shared, strengths, left_over)}
    environment.filters |= {"lines": str.splitlines, "shell": lambda word: shlex.quote(str(word))}
    return environment


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(**context)
