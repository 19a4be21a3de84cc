"""Scores attncheck beside the peer recipes on the zoo: faults caught against seconds, and false alarms.

`measure` appends one JSON line for each result, so that it can be run in parts. `summary` reads them.
"""

import copy
import json
import random
import time
from collections import defaultdict
from pathlib import Path

import click
import torch

from common import part_of

import zoo
from attncheck.harness.data.settings import Settings
from attncheck.harness.search.loop import Search
from attncheck.kernels.properties import PROPERTIES
from harnessing import Backends, CountedSearch, first_failure
from peers import RECIPES
from zoo.serving_kernel import ServingKernel

SECONDS = Settings().search_seconds
SERVING = {name for name, kernel in zoo.CORRECT.items() if isinstance(kernel, ServingKernel)}
SERVING |= {name for name, fault in zoo.FAULTS.items() if fault.serving}
MARKS = (0.2, 0.5, 1, 2, 5, 10, 20)


def attncheck_catches(backends, name, seed, cases):
    subject = backends(f"zoo:{name}")
    search = CountedSearch(subject, cases, seed=seed) if cases else Search(subject, PROPERTIES, Settings(seed=seed))
    return {"seconds": search.elapsed if first_failure(search) else None, "cases": search.steps}


def recipe_catches(recipe, name, seed):
    """Rejecting a faulty kernel counts only if its fixed twin passes the same case. That check is not timed.

    A recipe is charged CPU time, so other load on the machine cannot lower its score.
    """
    kernel, rng, faulty = getattr(zoo, name), random.Random(seed), name in zoo.FAULTS
    cases = rejected = seconds = 0
    while seconds < (SECONDS if faulty else SECONDS / 4) and not (rejected and faulty):
        same_case, started = copy.copy(rng), time.process_time()
        rejects = RECIPES[recipe](kernel, rng)
        cases, seconds = cases + 1, seconds + time.process_time() - started
        rejected += rejects and not (faulty and RECIPES[recipe](zoo.plain, same_case))
    return {"seconds": seconds if rejected else None, "cases": cases, "rejected": rejected}


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("results", type=Path)
@click.option("--tool", "tools", multiple=True, default=["attncheck", *RECIPES])
@click.option("--seed", "seeds", multiple=True, default=[101])
@click.option("--part", default="1/1")
@click.option("--every", default=1, help="Take only every n-th fault: a recipe needs 20 s for each one that it misses.")
@click.option("--faults-only", is_flag=True)
@click.option("--cases", type=int, help="Give attncheck this many cases in place of 20 s, on any machine.")
def measure(results, tools, seeds, part, every, faults_only, cases):
    torch.set_num_threads(1)
    names = [*list(zoo.FAULTS)[::every], *([] if faults_only else zoo.CORRECT)]
    results.touch()
    done = {(row["tool"], row["kernel"], row["seed"]) for row in _rows(results)}
    # The recipes have no packed or cache calls, so serving kernels are for attncheck alone.
    jobs = [(tool, name, seed) for seed in seeds for name in names for tool in tools]
    jobs = [job for job in jobs if job[0] == "attncheck" or job[1] not in SERVING]
    with Backends() as backends, results.open("a", buffering=1) as stream:
        for tool, name, seed in (job for job in part_of(jobs, part) if job not in done):
            if tool == "attncheck":
                row = attncheck_catches(backends, name, seed, cases)
            else:
                row = recipe_catches(tool, name, seed)
            print(json.dumps({"tool": tool, "kernel": name, "seed": seed, **row}), file=stream)


def _rows(results):
    return [json.loads(line) for line in results.read_text().splitlines()]


@main.command()
@click.argument("results", type=Path)
@click.option("--plot", type=Path, help="A PNG to write; needs matplotlib.")
@click.option("--every", default=3, help="The sample that every tool has met.")
def summary(results, plot, every):
    caught, alarms, rows = defaultdict(list), defaultdict(list), _rows(results)
    groups = {"sample": set(list(zoo.FAULTS)[::every]) - SERVING, "dense": set(zoo.FAULTS) - SERVING}
    groups["whole zoo"] = set(zoo.FAULTS)
    for row in rows:
        if row["kernel"] not in zoo.FAULTS:
            alarms[row["tool"]].append(row)
        for group in (group for group, names in groups.items() if row["kernel"] in names):
            caught[row["tool"], group, row["seed"]].append(row)
    caught = {key: rows for key, rows in caught.items() if len(rows) == len(groups[key[1]])}  # only complete ones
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
        curves = {tool: each for (tool, kind, s), each in sorted(times.items()) if (kind, s) == ("sample", seed)}
        _plot(curves, len(groups["sample"]), plot)


def _plot(times, total, path):
    from matplotlib import pyplot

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
