"""Scores attncheck on mutants of a real kernel: vLLM's unified attention, on Triton's CPU interpreter.

The first run installs vLLM and Triton (1.2 GB) into ~/.cache/attncheck-benchmarks, or ATTNCHECK_BENCHMARK_CACHE.
`measure` appends one JSON line for each result, so that it can be run in parts. `summary` reads them.
"""

import contextlib
import functools
import json
import os
import time
import tomllib
from pathlib import Path

import click

from common import part_of

from attncheck.harness.data.settings import Settings
from attncheck.harness.search.loop import Search
from attncheck.kernels.properties import PROPERTIES
from harnessing import Backends
from vllm_triton.sampling import sample

ORIGINAL = "vllm_triton:attention"
SURVIVORS = Path(__file__).parent / "vllm_triton" / "survivors.toml"
TIMEOUT = 20  # seconds for one call


class Killed(Exception):
    pass


class Hunt(Search):
    """A default search, up to the first failure on a step that the unmutated kernel does not fail."""

    def __init__(self, mutant, original, seed):
        self.original, self.symptom = original, None
        self.shared_failures, self.checking_seconds = 0, 0.0
        super().__init__(mutant, PROPERTIES, Settings(seed=seed))

    @property
    def elapsed(self):
        return super().elapsed - self.checking_seconds

    def failed(self, tally, step, failure):
        started = time.monotonic()
        control = self.original.attempt(step)
        self.checking_seconds += time.monotonic() - started
        # A step that is too slow for both is unchecked on the original, not failed.
        if control.status == "passed" or (control.status != "failed" and failure.symptom != "hang"):
            self.symptom = failure.symptom
            raise Killed
        self.shared_failures += 1

    def result(self):
        with contextlib.suppress(Killed):
            self.run()
        counts = {"seconds": round(self.elapsed, 2), "cases": self.steps, "shared_failures": self.shared_failures}
        return {"killed": self.symptom is not None, "symptom": self.symptom, **counts}


@click.group(help=__doc__)
def main():
    os.environ["OMP_NUM_THREADS"] = "1"  # for the workers


@main.command("list")
def list_mutants():
    """Prints each mutant's number and description."""
    equivalent = _equivalent()
    for mutant in sample():
        print(f"{mutant.number:4} {mutant.description}" + "  (equivalent)" * (mutant.description in equivalent))


@main.command()
@click.argument("results", type=Path)
@click.option("--seed", "seeds", multiple=True, default=[101])
@click.option("--part", default="1/1")
@click.option("--only", multiple=True, type=int, help="A mutant's number, as `list` prints it.")
@click.option("--equivalent-too", is_flag=True, help="Each of those costs a whole run.")
def measure(results, seeds, part, only, equivalent_too):
    """Searches each mutant that RESULTS does not have yet."""
    mutants = [mutant for mutant in sample() if not only or mutant.number in only]
    if unknown := set(only) - {mutant.number for mutant in mutants}:
        raise click.BadParameter(f"not in the sample: {sorted(unknown)}", param_hint="--only")
    skipped = () if only or equivalent_too else _equivalent()
    mutants = [each for each in mutants if each.description not in skipped]
    results.touch()
    done = {(row["description"], row["seed"]) for row in _rows(results)}
    jobs = part_of([(mutant, seed) for seed in seeds for mutant in mutants], part)
    with Backends() as backends, Backends() as controls, results.open("a", buffering=1) as stream:
        original = controls(ORIGINAL, TIMEOUT)
        for mutant, seed in jobs:
            if (mutant.description, seed) not in done:
                row = {"mutant": mutant.number, "description": mutant.description, "seed": seed}
                row |= Hunt(backends(f"vllm_triton:mutant_{mutant.number}", TIMEOUT), original, seed).result()
                print(json.dumps(row), file=stream)


@main.command()
@click.argument("results", type=Path)
def summary(results):
    """Counts the kills of each seed, and lists the survivors."""
    equivalent, all_rows = _equivalent(), sorted(_rows(results), key=lambda row: row["mutant"])
    for seed in sorted({row["seed"] for row in all_rows}):
        rows = [row for row in all_rows if row["seed"] == seed]
        killed, survivors = [row for row in rows if row["killed"]], [row for row in rows if not row["killed"]]
        settled = sum(row["description"] in equivalent for row in survivors)
        loud = sum(row["symptom"] in ("error", "crash") for row in killed)
        hung = sum(row["symptom"] == "hang" for row in killed)
        print(
            f"seed {seed}: killed {len(killed)} of {len(rows) - settled} that are not equivalent ({len(rows)} run); "
            f"{loud} only by an error or crash, {hung} by a hang"
        )
        for row in survivors:
            print("  equivalent" if row["description"] in equivalent else "  MISSED", row["mutant"], row["description"])
        for row in killed:
            if row["description"] in equivalent:
                print("  KILLED, though listed as equivalent", row["mutant"], row["description"])


@main.command()
@click.option("--seed", "seeds", multiple=True, default=[101])
def bugs(seeds):
    """Runs a whole default search, with shrinking, on the unmutated kernel."""
    with Backends() as backends:
        for seed in seeds:
            search = Search(backends(ORIGINAL), PROPERTIES, Settings(seed=seed))
            search.on_fault = functools.partial(_print_fault, search)
            search.run()
            print(f"seed {seed}: {len(search.triage.faults)} faults in {search.steps} cases and {search.elapsed:.0f} s")


def _print_fault(search, fault):
    print(f"seed {search.settings.seed}, case {search.steps}, {search.elapsed:.0f} s: {fault.diagnosis}", flush=True)


def _rows(results):
    return [json.loads(line) for line in results.read_text().splitlines()]


def _equivalent():
    return tomllib.loads(SURVIVORS.read_text())["equivalent"]


if __name__ == "__main__":
    main()
