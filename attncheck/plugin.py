"""The pytest plugin. Until `--backend` is given it only declares options, and imports nothing else."""

from collections.abc import Generator

import pytest

from attncheck.options import BACKEND_HELP, OPTIONS


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("attncheck", "attention kernel checks")
    also = " --backend does the same, unless your conftest defines it."
    group.addoption("--attn-backend", dest="attn_backend", action="append", metavar="NAME", help=BACKEND_HELP + also)
    for name, (metavar, text) in OPTIONS.items():
        if metavar:
            group.addoption(f"--attn-{name}", metavar=metavar, help=text)
        else:
            group.addoption(f"--attn-{name}", action="store_true", default=None, help=text)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser, args: list[str]) -> Generator[None, None, None]:
    """`--backend` is ours only if no conftest or plugin has taken it by now."""
    result = yield
    asked = [index for index, arg in enumerate(args) if arg.partition("=")[0] == "--backend"]
    if asked and parser.parse_known_and_unknown_args(["--backend=x"])[1]:
        for index in asked:
            args[index] = "--attn-" + args[index].removeprefix("--")
    return result


def pytest_configure(config: pytest.Config) -> None:
    if config.option.attn_backend:
        from attncheck.pytest_session import register

        register(config, {name: getattr(config.option, f"attn_{name}") for name in OPTIONS})
    elif typed := [arg for arg in map(str, config.invocation_params.args) if arg.startswith("--attn-")]:
        # Otherwise a conftest that owns --backend would turn a check into a green run that checked nothing.
        raise pytest.UsageError(f"{typed[0]} needs a backend to check. Add --attn-backend NAME.")
