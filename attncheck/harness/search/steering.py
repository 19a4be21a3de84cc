"""Keeps a search away from what has crashed or hung, and from known findings that fail nearly every time."""

from collections import defaultdict
from dataclasses import dataclass

from attncheck.harness.data.trigger import Trigger, fires, first_condition
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.ledger import Entry, without_trigger
from attncheck.harness.faults.triage import Triage
from attncheck.harness.trial import Step


class NoWayRound(Exception):
    """The step cannot be made safe, for the reason given."""


@dataclass
class Record:
    """Of the steps on which a ledger entry's trigger held."""

    tries: int = 0
    hits: int = 0


class Steering:
    def __init__(self, triage: Triage) -> None:
        self.triage = triage
        self.records: dict[str, Record] = defaultdict(Record)

    def steer(self, step: Step, explores_known_findings: bool) -> Step:
        for fault in self.triage.faults:
            if _is_fatal(fault, step):
                step = self._away_from_fault(fault, step)
        for entry in self.triage.entries * 2:  # moving off one trigger may lead onto an earlier one
            if entry.when and fires(entry.when, step.case):
                step = self._away_from_entry(entry, step, explores_known_findings)
        return step

    def learn(self, step: Step, failed: bool) -> None:
        for name in {entry.id for entry in self.triage.entries if fires(entry.when, step.case)}:
            self.records[name].tries += 1
            self.records[name].hits += failed

    def _away_from_fault(self, fault: Fault, step: Step) -> Step:
        for trigger in fault.triggers:
            if fires(trigger, step.case):
                moved = self._without(first_condition(trigger), step)
                if moved is None:
                    raise NoWayRound("it would repeat a crash or hang")
                step = moved
        return step

    def _away_from_entry(self, entry: Entry, step: Step, explores_known_findings: bool) -> Step:
        record = self.records[entry.id]
        mostly_fails = record.tries > 1 and record.hits > record.tries / 2
        is_futile = mostly_fails and not explores_known_findings
        if not entry.avoid and not is_futile:
            return step
        moved = self._without(entry.removal, step)
        if moved is None and entry.avoid:
            raise NoWayRound(f"it would meet {entry.id}, which corrupts the process")
        return moved or step

    def _without(self, conditions: Trigger, step: Step) -> Step | None:
        """A step of the same property, on which none of the conditions holds."""
        moved = without_trigger(conditions, step, step.case, self.triage.subject.spec) if conditions else None
        return moved if moved and moved.property is step.property else None


def _is_fatal(fault: Fault, step: Step) -> bool:
    symptom = fault.failure.symptom
    return symptom == "hang" or (symptom == "crash" and step.property.name in fault.breaks)
