"""Times every interface as a user meets it. Run it on an otherwise idle machine, with attncheck installed."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil

from common import ROOT

from harnessing import Backends, CountedSearch

LONG_CONTEXT = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 2**17}


def measure(*arguments: str, files: dict[str, str] | None = None) -> tuple[float, float, dict]:
    """Wall seconds, peak memory of the whole process tree in MB, and the report."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (files or {}).items():
            Path(folder, name).write_text(text)
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        started, peak = time.monotonic(), 0
        with psutil.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=subprocess.DEVNULL) as run:
            while True:
                try:
                    run.wait(0.2)
                    break
                except psutil.TimeoutExpired:
                    peak = max(peak, _resident(run))
        report = Path(folder, "attncheck-report", "report.json")
        return time.monotonic() - started, peak / 2**20, json.loads(report.read_text()) if report.exists() else {}


def _resident(process: psutil.Process) -> int:
    try:
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    except psutil.Error:
        return 0


def show(label: str, *arguments: str, **files: str) -> int:
    seconds, megabytes, report = measure(*arguments, files=files)
    checked = sum(tally["checked"] for run in report.get("runs", ()) for tally in run["properties"].values())
    print(f"{label}: {seconds:.1f} s, {megabytes:.0f} MB, {checked} cases, {len(report.get('findings', ()))} findings")
    return checked


def unused_plugin() -> None:
    def seconds(*options: str) -> float:
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "pytest", "-q", *options], cwd=folder, capture_output=True)
        return time.monotonic() - started

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_nothing.py").write_text("def test_nothing(): pass")
        added = statistics.median(seconds() - seconds("-p", "no:attncheck.plugin") for _ in range(11))
    print(f"plugin installed but unused: {1000 * added:.0f} ms added")


def small_cases() -> None:
    """Everything but the backend's own time: drawing, building, the round trip, the reference and the verdict."""
    with Backends() as backends:
        search = CountedSearch(backends("zoo:plain"), 0)
        regular = [each for each in search.properties if each.weight]
        inside, drawing, started = 0.0, 0.0, time.monotonic()
        for index in range(2000):
            before = time.monotonic()
            turn = search.schedule.small_turn(regular[index % len(regular)])
            drawing += time.monotonic() - before
            trial = turn and search.take(turn.step)
            inside += sum(result.seconds for result in trial.results) if trial else 0
        print(f"harness cost for a small case: {(time.monotonic() - started - inside) / 2:.2f} ms")
        print(f"of which drawing it: {drawing / 2:.2f} ms")


def profiles() -> None:
    show("quick profile, sdpa", "-m", "pytest", "--backend", "sdpa", "--attn-profile", "quick")
    for backend in ("sdpa", "mha", "zoo:lone_key_in_last_tile_dropped"):
        show(f"default profile, {backend}", "-m", "pytest", "--backend", backend)


def other_doors() -> None:
    show("attncheck run, quick", "-m", "attncheck", "run", "zoo:exp2", "--profile", "quick")
    show("attncheck.check, quick", "-c", "import attncheck; attncheck.check('zoo:exp2', profile='quick')")
    show("discover", "-m", "attncheck", "discover", "samples:combination_127")


def memory() -> None:
    show("ten times the default", "-m", "pytest", "--backend", "sdpa", "--attn-time", "200")


def long_context() -> None:
    model = {"config.json": json.dumps(LONG_CONTEXT)}
    show("128k-key model", "-m", "pytest", "--backend", "sdpa", "--attn-model", "config.json", **model)


def two_workers() -> None:
    command = ("-m", "pytest", "--backend", "sdpa", "--attn-profile", "deep", "--attn-time", "20")
    one, two = show("one worker", *command), show("two workers", *command, "-n", "2")
    print(f"cases on two workers: {two / one:.2f}x")


PARTS = {f.__name__: f for f in (unused_plugin, small_cases, profiles, other_doors, memory, long_context, two_workers)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts):
    for name in parts or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main()
