"""What a claim reads from the results of its calls, earliest first. A kind may add measures of its own.

Saved findings name these functions and repro scripts embed them, so they use only array methods.
"""

from typing import Any

Results = list[dict[str, Any]]


def output(results: Results, name: str) -> Any:
    return results[-1][name]


def change(results: Results, name: str) -> Any:
    return results[-1][name] - results[-2][name]
