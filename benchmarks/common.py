"""Puts the checkout and its tests (the zoo, and the helpers that search it) on the path."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]


def part_of(items, part: str) -> list:
    """ "2/3" takes every third item from the second, so that a benchmark can be spread over cores."""
    index, count = map(int, part.split("/"))
    return list(items)[index - 1 :: count]
