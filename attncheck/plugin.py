"""The pytest plugin. Until `--backend` is given it only declares options, and imports nothing else."""

from collections.abc import Generator

import pytest

# name: (metavar, help). The command line offers the same without the "attn-" prefix.
OPTIONS = {
    "seed": ("N", "Fixes the sequence of cases (default 0)."),
    "time": ("SECONDS", "Search time for each backend. Start-up and shrinking come on top."),
    "timeout": ("SECONDS", "A call that takes longer has hung (default 60)."),
    "device": ("DEVICE", "cpu, cuda or cuda:N (default: a GPU if there is one)."),
    "profile": ("NAME", "quick (2 s of search), default (20 s) or deep (300 s)."),
    "report": ("DIR", "Where reports and repro scripts go (default attncheck-report)."),
    "strict": (None, "Known findings fail too."),
    "ledger": ("FILE", "Your own known findings."),
    "cases": ("DIR", "Saved findings to run first, as a regression suite."),
    "model": ("FILE", "A Hugging Face config.json: most of the search goes to that model's shapes."),
    "shard": ("I/N", "Search the I-th of N parts. `attncheck merge` joins the reports."),
}
BACKEND_HELP = "Check a backend: a name from `attncheck backends`, or module:function. Repeatable."


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("attncheck", "attention kernel checks")
    also = " --backend does the same, unless your conftest defines it."
    group.addoption("--attn-backend", action="append", metavar="NAME", help=BACKEND_HELP + also)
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
