"""The Jinja environment that every text report shares, and the wording that they have in common."""

import contextlib
import functools
import getpass
import math
import re
import shlex
import socket
from collections import Counter
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, select_autoescape

from attncheck.harness.findings import LIMIT_ADVICE, Finding, Grid, Report, Status, Tally


def printable(text: object) -> str:
    """One line with no control characters: a backend's text cannot end a comment or move a cursor."""
    return "".join(c if c.isprintable() else " " for c in str(text))


def anonymous(text: str) -> str:
    """Without this machine's home path, user name or host name."""
    home = str(Path.home())
    text = text.replace(home, "~") if len(home) > 1 else text
    text = re.sub(r"(/home|/Users)/[^/\s]+", "~", text)
    names = {socket.gethostname(): "HOST"}
    with contextlib.suppress(KeyError, OSError):
        names[getpass.getuser()] = "USER"
    for name, stand_in in names.items():
        if len(name) > 3:
            text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", stand_in, text)
    return text


def markdown_text(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#!~@$])", r"\\\1", printable(text))


def fenced(text: str, language: str = "") -> str:
    """A code block that nothing in the text can close."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def headline(finding: Finding) -> str:
    """The diagnosis for a library's maintainer, to whom advice on attncheck means nothing."""
    return finding.diagnosis.removesuffix(LIMIT_ADVICE).strip()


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
        lines = [grid.title.partition(",")[0], "     " + "".join(f"{grid.first_column + j:>6}" for j in columns)]
        rows = range(len(grid.cells))
        for i in rows if len(rows) <= 7 else rows[len(rows) // 2 - 3 :][:7]:
            lines.append(f"{grid.first_row + i:>5}" + "".join(f" {cell(grid.cells[i][j]):>5}" for j in columns))
        blocks.append([line.ljust(max(map(len, lines))) for line in lines])
    return ["    ".join(parts).rstrip() for parts in zip(*blocks, strict=True)]


def shade(value: float, grid: Grid) -> str:
    """A CSS colour. Weights are blue; error over bound is green up to 1 and red past it."""
    if not math.isfinite(value):
        return "hsl(300 60% 70%)"
    if "weights" in grid.title:
        return f"hsl(215 75% {98 - 45 * min(1.0, abs(value)) ** 0.5:.0f}%)"
    return "hsl(5 85% 72%)" if value > 1 else f"hsl(140 45% {97 - 25 * value:.0f}%)"


def reasons(tally: Tally) -> str:
    parts = [f"{count:,} declined: {why}" for why, count in Counter(tally.declined).most_common()]
    return "; ".join(parts + [f"{count:,} not checked: {why}" for why, count in Counter(tally.unchecked).most_common()])


def verdict(report: Report) -> str:
    count, status = len(report.findings), report.status
    if status == Status.INTERRUPTED:
        return f"Interrupted, with {count} finding{'s' * (count != 1)} so far"
    if status == Status.INCOMPLETE:
        return f"Incomplete: nothing came back from {', '.join(report.missing_shards)}"
    if status == Status.NOTHING_CHECKED:
        problems = [f"{run.backend}: {run.problem}" for run in report.runs if run.problem]
        return f"Nothing was checked. {' '.join(problems)}".strip()
    if gate := report.gate:
        count = sum(change.fails for change in gate.changes)
        scope = " (this says nothing of GPU kernels)" if gate.new.device == "cpu" else ""
        return f"{count or 'No'} regression{'s' * (count > 1)} on {gate.new.device}{scope}"
    if count:
        return f"{count} finding{'s' * (count > 1)}"
    known = sum(bool(entry.hits) for run in report.runs for entry in run.known)
    checked = sum(run.checked for run in report.runs)
    return f"No new findings in {checked:,} cases" + (f" ({known} known)" if known else "")


@functools.cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("attncheck.reports"),
        autoescape=select_autoescape(["html.jinja"]),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    shared = (printable, headline, markdown_text, fenced, versions, cell, grid_lines, shade, reasons, verdict)
    environment.filters |= {function.__name__: function for function in shared}
    environment.filters |= {"lines": str.splitlines, "shell": lambda word: shlex.quote(str(word))}
    return environment


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(**context)
