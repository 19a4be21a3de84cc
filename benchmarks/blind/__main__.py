"""Checks the correct kernels against float64 loops, and that every witness tells its fault from its twin."""

import argparse
import random
import sys
import time
from collections import Counter
from math import inf

import torch

from . import CORRECT, FAULTS, naive, samples
from .registry import CATEGORIES

# One rounding of each dtype. That of float32 allows for error that builds up in sums and exponentials.
ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-18}
AGREES, DIFFERS = 2, 16  # in roundings
SAMPLES = 30
WITNESS_SECONDS = 3


def gap(found, expected, floor):
    """The largest difference, relative to the largest expected value or to `floor`."""
    if found.shape != expected.shape:
        return inf
    found, expected = found.double(), expected.double()
    unequal = (found != expected) & ~(found.isnan() & expected.isnan())
    if not unequal.any():
        return 0.0
    size = expected.nan_to_num(nan=0, posinf=0, neginf=0).abs().max().clamp(min=floor)
    return float((found - expected)[unequal].abs().nan_to_num(nan=inf, posinf=inf).max() / size)


def roundings_apart(found, expected, floor=0.0):
    """The largest gap over all that two runs yielded, in roundings of the output's dtype."""
    return max(gap(found[name], expected[name], floor) for name in expected) / ROUNDING[found["out"].dtype]


def check_correct(name):
    build, reference = getattr(samples, name), getattr(naive, name)
    for seed in range(SAMPLES):
        found, expected = (build(random.Random(seed)).run(kernel) for kernel in (CORRECT[name], reference))
        apart = roundings_apart(found, expected, floor=1.0)
        if apart > AGREES:
            yield f"{name}: sample {seed} is {apart:.3g} roundings from the float64 loops"


def check_witness(name, fault, verbose):
    start = time.process_time()
    found, expected = (fault.witness().run(kernel) for kernel in (fault.kernel, CORRECT[fault.base]))
    seconds, apart = time.process_time() - start, roundings_apart(found, expected)
    if verbose:
        print(f"{name:32}{fault.category:12}{apart:10.0f} roundings{seconds:7.2f} s")
    if not expected["out"].isfinite().all():
        yield f"{name}: the correct kernel's output is not finite"
    if apart < DIFFERS:
        yield f"{name}: only {apart:.3g} roundings from {fault.base}"
    if seconds > WITNESS_SECONDS:
        yield f"{name}: the witness took {seconds:.1f} s"


def main(faults):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-v", "--verbose", action="store_true", help="name each fault, with its witness's margin")
    verbose = parser.parse_args().verbose
    torch.set_num_threads(1)
    problems = [problem for name in CORRECT for problem in check_correct(name)]
    problems += [problem for name, fault in faults.items() for problem in check_witness(name, fault, verbose)]
    if problems:
        sys.exit("\n".join(problems))
    counts = Counter(fault.category for fault in faults.values())
    print(f"{len(CORRECT)} correct kernels agree with the float64 loops on {SAMPLES} calls each")
    print(f"{len(faults)} witnesses pass:", ", ".join(f"{counts[category]} {category}" for category in CATEGORIES))


if __name__ == "__main__":
    main(FAULTS)
