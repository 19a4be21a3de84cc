"""What the benchmarks share: the zoo, and a search that only times the first failure."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from attncheck import engine  # noqa: E402
from attncheck.harness.runner import Target  # noqa: E402
from attncheck.harness.search import Search  # noqa: E402
from attncheck.harness.settings import Settings  # noqa: E402
from attncheck.harness.subject import Subject  # noqa: E402
from attncheck.properties import PROPERTIES  # noqa: E402


class Zoo:
    """Serves each kernel from a fresh process, forked from one server, so that torch is imported once."""

    def __init__(self, runner) -> None:
        self.runner = runner

    def subject(self, name: str) -> Subject:
        self.runner.restart()
        self.runner.target = Target(f"zoo:{name}", f"zoo:{name}")
        return Subject(self.runner.target, self.runner, timeout=60)


@contextlib.contextmanager
def opened_zoo() -> Iterator[Zoo]:
    with engine.opened(Target("zoo:plain", "zoo:plain"), Settings(device="cpu")) as subject:
        yield Zoo(subject.runner)


class _Caught(Exception):
    pass


class _UntilFirstFailure(Search):
    def failed(self, tally, step, failure) -> None:
        raise _Caught


def seconds_to_catch(subject: Subject, seed: int, seconds: float) -> float | None:
    search = _UntilFirstFailure(subject, PROPERTIES, Settings(seed=seed, time=seconds))
    try:
        search.run()
    except _Caught:
        return search.elapsed
    return None
