"""Checks the correct kernels against float64 loops, and that every witness tells its fault from its twin."""

import argparse
import sys
from collections import Counter
from unittest.mock import patch

import torch

from blind import __main__ as checks

from . import CORRECT, FAULTS


def main():
    parser = argparse.ArgumentParser(prog="python -m held_out", description=__doc__)
    parser.add_argument("-v", "--verbose", action="store_true", help="name each fault, with its witness's margin")
    verbose = parser.parse_args().verbose
    torch.set_num_threads(1)
    problems = [problem for name in CORRECT for problem in checks.check_correct(name)]
    with patch.object(checks, "FAULTS", FAULTS):  # the check looks faults up by name; blind.FAULTS is untouched
        problems += [problem for name in FAULTS for problem in checks.check_witness(name, verbose)]
    if problems:
        sys.exit("\n".join(problems))
    counts = Counter(fault.category for fault in FAULTS.values())
    print(f"{len(CORRECT)} correct kernels agree with the float64 loops on {checks.SAMPLES} calls each")
    print(f"{len(FAULTS)} witnesses pass:", ", ".join(f"{n} {category}" for category, n in sorted(counts.items())))


if __name__ == "__main__":
    main()
