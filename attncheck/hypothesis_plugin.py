"""Hypothesis calls this when it is imported, so that `@settings(backend="attncheck")` works anywhere."""


def register() -> None:
    from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS

    AVAILABLE_PROVIDERS["attncheck"] = "attncheck.harness.sweep.Sweep"
