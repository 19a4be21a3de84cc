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


class Patient(Settings):
    @property
    def shrink_seconds(self):
        return 30.0


class CountedSearch(Search):
    """So many turns of the open search. The plan and the deep paths, which cost far more, only if asked for."""

    def __init__(self, subject, steps, properties=PROPERTIES, seed=0, plan=False, settings=(), **options):
        super().__init__(subject, properties, Patient(seed=seed, **dict(settings)), **options)
        self.most, self.follows_plan = steps, plan
        if not plan:
            self.schedule.paths = None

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


class PlanAlone(CountedSearch):
    def __init__(self, subject, **options):
        super().__init__(subject, 0, plan=True, **options)

    def _catch_up(self, turns, until):
        pass


class Meter:
    """Counts a subject's calls, and their distinct shapes with options."""

    def __init__(self, subject):
        self.calls, self.shapes, self.process = 0, set(), subject.process
        subject.process = self

    def __getattr__(self, name):
        return getattr(self.process, name)

    def execute(self, request, *others):
        tensors = tuple((name, each.values.shape, each.dtype) for name, each in sorted(request.arguments.items()))
        self.calls += 1 + request.refilled + (request.between is not None)
        for options in filter(lambda options: options is not None, (request.options, request.between)):
            self.shapes.add((tensors, request.grads, repr(sorted(options.items()))))
        return self.process.execute(request, *others)
