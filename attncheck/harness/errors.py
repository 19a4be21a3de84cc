from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """Something the user can put right. Shown without a traceback, and never a verdict."""


class CannotImport(UsageError):
    """A worker could not import the backend."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that helps with a misspelt name."""
    choices = sorted(choices)
    close = get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."
