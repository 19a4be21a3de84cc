"""Scores attncheck beside the peer recipes on the zoo: faults caught against seconds, and false alarms.

`measure` appends one JSON line for each result, so that it can be run in parts. `summary` reads them.
"""

import json
import random
import time
from collections import defaultdict
from pathlib import Path

import click
import torch

from common import part_of

import zoo
from attncheck.harness.search import Search
from attncheck.harness.settings import Settings
from attncheck.properties import PROPERTIES
from harnessing import Backends, first_failure
from peers import RECIPES

SECONDS = Settings().search_seconds
MARKS = (0.2, 0.5, 1, 2, 5, 10, 20)


def attncheck_catches(backends, name, seed):
    search = Search(backends(f"zoo:{name}"), PROPERTIES, Settings(seed=seed))
    return {"seconds": search.elapsed if first_failure(search) else None, "cases": search.steps}


def recipe_catches(recipe, name, seed):
    kernel, rng, started = getattr(zoo, name), random.Random(seed), time.monotonic()
    cases = rejected = 0
    while time.monotonic() - started < SECONDS and not (rejected and name in zoo.FAULTS):
        cases += 1
        rejected += RECIPES[recipe](kernel, rng)
    return {"seconds": time.monotonic() - started if rejected else None, "cases": cases, "rejected": rejected}


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("results", type=Path)
@click.option("--tool", "tools", multiple=True, default=["attncheck", *RECIPES])
@click.option("--seed", "seeds", multiple=True, default=[101])
@click.option("--part", default="1/1")
@click.option("--faults-only", is_flag=True)
def measure(results, tools, seeds, part, faults_only):
    torch.set_num_threads(1)
    names = [*zoo.FAULTS, *([] if faults_only else zoo.CORRECT)]
    jobs = [(tool, name, seed) for seed in seeds for name in names for tool in tools]
    # The recipes have no packed or cache calls, so serving kernels are for attncheck alone.
    serving = {"serving", *(name for name, fault in zoo.FAULTS.items() if fault.serving)}
    jobs = [job for job in jobs if job[0] == "attncheck" or job[1] not in serving]
    random.Random(0).shuffle(jobs)
    with Backends() as backends, results.open("a", buffering=1) as stream:
        for tool, name, seed in part_of(jobs, part):
            result = (
                attncheck_catches(backends, name, seed) if tool == "attncheck" else recipe_catches(tool, name, seed)
            )
            print(json.dumps({"tool": tool, "kernel": name, "seed": seed, **result}), file=stream)


@main.command()
@click.argument("results", type=Path)
@click.option("--plot", type=Path, help="A PNG to write; needs matplotlib.")
def summary(results, plot):
    caught, alarms = defaultdict(list), defaultdict(list)
    for row in map(json.loads, results.read_text().splitlines()):
        if fault := zoo.FAULTS.get(row["kernel"]):
            caught[row["tool"], "serving" if fault.serving else "dense", row["seed"]].append(row)
        else:
            alarms[row["tool"]].append(row)
    times = {key: sorted(row["seconds"] for row in rows if row["seconds"] is not None) for key, rows in caught.items()}
    for key, rows in sorted(caught.items()):
        missed = [row["kernel"] for row in rows if row["seconds"] is None]
        counts = {mark: sum(seconds <= mark for seconds in times[key]) for mark in MARKS}
        print(*key, f"of {len(rows)}:", counts, "in all:", len(times[key]), missed if len(missed) < 6 else "")
    for tool, rows in alarms.items():
        blamed = [row for row in rows if row["seconds"] is not None]
        rejected, cases = sum(row.get("rejected", 1) for row in blamed), sum(row["cases"] for row in rows)
        print(f"{tool}: blamed {len(blamed)} of {len(rows)} correct kernels, on {rejected} of {cases} cases")
    if plot:
        seed = min(seed for tool, _, seed in caught if tool != "attncheck")
        _plot({tool: each for (tool, kind, s), each in sorted(times.items()) if (kind, s) == ("dense", seed)}, plot)


def _plot(times, path):
    from matplotlib import pyplot

    total = sum(not fault.serving for fault in zoo.FAULTS.values())
    _, axes = pyplot.subplots(figsize=(7, 4), layout="tight")
    for tool, seconds in times.items():
        counts = [0, *range(1, len(seconds) + 1), len(seconds)]
        axes.step([0, *seconds, SECONDS], counts, where="post", label=tool, linewidth=1 + 1.5 * (tool == "attncheck"))
    axes.axhline(total, color="grey", linestyle=":", linewidth=1)
    axes.set(xscale="log", xlim=(0.01, SECONDS), xlabel="seconds of search", ylabel=f"faults caught, of {total}")
    axes.legend(loc="lower right")
    pyplot.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
