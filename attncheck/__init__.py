"""attncheck: property-based correctness checks for attention kernels.

Importing this package, and `backend`, needs only the standard library.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attncheck.harness.errors import UsageError
    from attncheck.kernels.case import Case
    from attncheck.kernels.contract import backend
    from attncheck.kernels.trial import Trial, invariant
    from attncheck.own_tests import cases, check_case
    from attncheck.python_api import check

__version__ = "0.1.0"
__all__ = ["Case", "Trial", "UsageError", "backend", "cases", "check", "check_case", "invariant"]

_HOMES = {
    "check": "python_api",
    "Case": "kernels.case",
    "backend": "kernels.contract",
    "UsageError": "harness.errors",
    "cases": "own_tests",
    "check_case": "own_tests",
    "Trial": "kernels.trial",
    "invariant": "kernels.trial",
}


def __getattr__(name: str) -> Any:
    # Every pytest run imports this package for its plugin, so nothing is loaded before it is used.
    if name not in _HOMES:
        raise AttributeError(f"module 'attncheck' has no attribute {name!r}")
    return getattr(importlib.import_module(f"attncheck.{_HOMES[name]}"), name)
