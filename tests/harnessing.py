"""Searches that end after a number of steps, so that no test or count depends on the machine's speed."""

import contextlib
import os

from attncheck import engine
from attncheck.harness.data.settings import Settings
from attncheck.harness.data.spec import declared, parameters_of
from attncheck.harness.search.loop import Search
from attncheck.harness.subject import Subject
from attncheck.harness.worker.processes import Target
from attncheck.kernels.contract import Spec
from attncheck.kernels.kind import KIND
from attncheck.kernels.properties import PROPERTIES
from attncheck.kernels.signature import read_spec

EVERY_FEATURE = KIND.full_spec()


class Backends(contextlib.ExitStack):
    """Serves each backend from a fresh process, forked from one server, so that torch is imported once."""

    def __enter__(self):
        settings = Settings(device=os.environ.get("ZOO_DEVICE", "cpu"))
        self.process = self.enter_context(engine.opened(Target("plain", "zoo:plain"), settings)).process
        return self

    def __call__(self, name, timeout=60):
        return Subject(engine.target_of(name), self.process, timeout)


def spec_of(function, name="backend"):
    """What a run would make of a function's declarations and signature, with no worker."""
    return read_spec(declared(function)[0] or Spec(), parameters_of(function, name), name, "")


class CountedSearch(Search):
    def __init__(self, subject, steps, properties=PROPERTIES, seed=0, **options):
        super().__init__(subject, properties, Settings(seed=seed, time=20, profile="deep"), **options)
        self.most = steps

    @property
    def out_of_time(self):
        return self.schedule.taken >= self.most


def faults_in(subject, steps, properties=PROPERTIES, **options):
    search = CountedSearch(subject, steps, properties, **options)
    search.run()
    return search.triage.faults


class _Caught(Exception):
    pass


def first_failure(search):
    """Runs a search to its first failure, which it returns without shrinking; None if there is none."""

    def stop(tally, step, failure):
        raise _Caught(failure)

    search.failed = stop
    try:
        search.run()
    except _Caught as caught:
        return caught.args[0]
    return None
