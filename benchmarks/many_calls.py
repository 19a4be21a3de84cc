"""Gives each peer recipe a number of calls, whatever they take, on a sample of the dense zoo.

All the faults meet the same cases. A recipe is asked for its verdict only where a fault's results differ from those
of its fixed twin, since nothing else can count as a catch.
"""

import copy
import random

import click
import torch

from common import part_of

import zoo
from peers import RECIPES, Recipe

DENSE = [name for name, fault in zoo.FAULTS.items() if not fault.serving]


def observed(recipe, kernel, rng):
    """All that the recipe would judge; or nothing, if it rejects the kernel before that."""
    seen = {}

    class Watching(Recipe):
        def accepts(self, got, x, options, upstream):
            seen.update(got | ({"kept": options["kept"]} if "kept" in options else {}))
            return True

    Watching(**vars(recipe))(kernel, rng)
    return seen


def are_same(a, b):
    return a.keys() == b.keys() and all(a[name].dtype == b[name].dtype and torch.equal(a[name], b[name]) for name in a)


def missed_by(recipe, names, seed, calls):
    rng, missed = random.Random(seed), list(names)
    for _ in range(calls):
        case = copy.copy(rng)
        right = observed(recipe, zoo.plain, rng)
        for name in list(missed):
            kernel = getattr(zoo, name)
            if are_same(observed(recipe, kernel, copy.copy(case)), right):
                continue
            if recipe(kernel, copy.copy(case)) and not recipe(zoo.plain, copy.copy(case)):
                missed.remove(name)
    return missed


def out_of_reach(recipe):
    """The dense faults that, by their labels, need something which the recipe never does."""
    never = {"layout": "strides" not in recipe.habits, "dropout": "no_dropout" in recipe.habits}
    return [name for name in DENSE if any(never.get(need) for need in zoo.FAULTS[name].needs)]


@click.command(help=__doc__)
@click.option("--calls", default=3000)
@click.option("--every", default=13, help="Take every n-th dense fault.")
@click.option("--seed", default=101)
@click.option("--part", default="1/1")
def main(calls, every, seed, part):
    torch.set_num_threads(1)
    names = DENSE[::every]
    for tool, recipe in part_of(RECIPES.items(), part):
        print(f"{tool}: at most {len(DENSE) - len(out_of_reach(recipe))} of {len(DENSE)} in any number of calls")
        missed = missed_by(recipe, names, seed, calls)
        print(f"{tool}: {len(names) - len(missed)} of {len(names)} in {calls} calls; missed {missed}", flush=True)


if __name__ == "__main__":
    main()
