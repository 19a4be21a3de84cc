"""What the core asks of a kind of subject. Only the abstract part is needed; the rest makes findings better."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from attncheck.harness.choices import Draw, Usual
from attncheck.harness.data import measures
from attncheck.harness.data.call import BaseCall, Request
from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.evidence import Explanation, Failure, Location
from attncheck.harness.data.feature import Feature, Size, Trait
from attncheck.harness.data.findings import Grid
from attncheck.harness.data.identity import Identity
from attncheck.harness.data.spec import BaseSpec, Parameter
from attncheck.harness.data.trigger import Trigger
from attncheck.harness.data.workload import Workload
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.lab import Lab, Reproducer
from attncheck.harness.planner import Planner
from attncheck.harness.subject import Subject
from attncheck.harness.trial import BaseTrial, Property


class Kind[Case: BaseCase, Spec: BaseSpec, Call: BaseCall](ABC):
    case_type: type[Case]
    spec_type: type[Spec]
    call_type: type[Call]
    trial_type: type[BaseTrial]  # its `judge` says whether a result is right
    properties: Sequence[Property]

    features: Sequence[Feature]
    sizes: Sequence[Size]  # in the order that they are shrunk
    first_try: Mapping[str, int] = {}  # a leap that each round of shrinking starts with
    traits: Sequence[Trait] = ()
    inputs: tuple[str, ...]  # the tensors that every call has
    outputs: tuple[str, ...] = ("out",)  # all that a result may hold
    gradients: tuple[str, ...] = ()  # of those, the gradients
    measures: Mapping[str, Callable[..., Any]] = {"output": measures.output, "change": measures.change}
    conventions: tuple[str, ...] = ()  # declarations whose change alters what a caller gets
    observed_fields: tuple[str, ...] = ()  # a failure's case has these as they were seen, not as they were asked for

    @cached_property
    def feature_of(self) -> dict[str, Feature]:
        return {feature.field: feature for feature in self.features}

    @cached_property
    def trait_named(self) -> dict[str, Trait]:
        return {trait.name: trait for trait in self.traits}

    @cached_property
    def on_request(self) -> tuple[str, ...]:
        return tuple(feature.field for feature in self.features if feature.on_request)

    @property
    def condition_names(self) -> set[str]:
        """What a trigger may speak of."""
        return {*self.case_type.plain(), *(size.name for size in self.sizes), *self.trait_named}

    # Declarations

    @abstractmethod
    def read_spec(self, declared: Spec, parameters: list[Parameter] | None, name: str, device_type: str) -> Spec:
        """Adds the keywords that the signature names. Raises UsageError if the backend cannot be called."""

    def full_spec(self) -> Spec:
        """Of a backend that has every feature."""
        keywords = (keyword for each in self.features for keyword in (*each.keywords, *each.extra_keywords))
        return self.spec_type(keywords=frozenset(keywords))

    def missing(self, spec: Spec) -> tuple[str, ...]:
        return tuple(feature.field for feature in self.features if not spec.keywords.issuperset(feature.keywords))

    def decorator_hint(self, subject: Subject, faults: Sequence[Fault]) -> str | None:
        """Declarations under which none of these faults would be one."""
        return None

    # Cases

    @abstractmethod
    def draw_case(
        self, draw: Draw, spec: Spec, wanted: Collection[str], fixed: Mapping[str, Any], largest: float
    ) -> Case:
        """A fitted case, with `wanted` fields on and `fixed` ones set where it can, costing about `largest` at most."""

    def usual_choices(self, spec: Spec) -> Usual:
        """Where to look while a backend has taken no case."""
        return {}

    @abstractmethod
    def fit(self, case: Case, spec: Spec) -> Case:
        """The nearest case that is valid and inside the backend's limits. Fitting it again changes nothing."""

    @abstractmethod
    def cost(self, case: Case) -> float:
        """Roughly the work of judging it: 1,500 is a small case, and 12 million the most for an experiment."""

    @abstractmethod
    def work(self, case: Case) -> tuple[int, ...]:
        """Each factor that a backend's time may grow with."""

    def effort(self, case: Case) -> float:
        """Roughly the backend's own work, to put cases in order by."""
        return self.cost(case)

    def compiled_for(self, case: Case) -> Case:
        """Its shapes, strides and options. Cases that have the same ones cost a backend one compile."""
        of_values = [each for each in self.features if each.changes_only_values and case.has(each.field)]
        plain = case.plain()
        return case.edit(seed=0, **{each.field: bool(each.keywords) or plain[each.field] for each in of_values})

    def planner(self, spec: Spec, workload: Workload | None, goes_far: bool) -> Planner:
        """`goes_far` is for a GPU or the deep profile, which can afford the largest sizes."""
        return Planner(spec)

    def path(self, case: Case) -> object:
        """What may select other code in the backend, with another pace."""
        return case.variant, bool(case.grads)

    def is_large(self, case: Case) -> bool:
        """Whether a correct backend might need longer than a timeout for it."""
        return False

    def generous_bytes(self, case: Case) -> int:
        """The memory that a wasteful but correct backend needs."""
        return 0

    def ordinary_case(self) -> Case:
        """One that nearly every backend takes, once fitted."""
        return self.case_type()

    def parts_of(self, case: Case) -> Iterable[tuple[str, str]]:
        """The parts of the space that a case reaches, as a dimension and a label."""
        return ()

    def possible_parts(self, spec: Spec) -> Iterable[tuple[str, str]]:
        return ()

    # Calls

    @abstractmethod
    def build(self, case: Case, spec: Spec) -> Call: ...

    @abstractmethod
    def present(self, call: Call, spec: Spec) -> Request: ...

    @abstractmethod
    def shape_of(self, name: str, call: Call) -> tuple[int, ...]:
        """Of one of `outputs`."""

    def as_observed(self, call: Call, spec: Spec) -> Case:
        """The call's case, with its `observed_fields` set."""
        return call.case  # type: ignore[return-value]

    # Experiments on a failure

    def with_size(self, case: Case, name: str, size: int) -> Case:
        """For a control: the case with one size changed."""
        return case.edit(**{name: size})

    def spelt_out(self, case: Case, name: str) -> Case:
        """For a control: the case with a feature's default value passed explicitly."""
        return case

    def smaller(self, case: Case, name: str, size: int) -> list[Case]:
        """For shrinking: cases with one size lowered, and whatever else must follow for a fault to still show."""
        return [case.edit(**{name: size})]

    def extent(self, case: Case) -> tuple[int, ...]:
        """No step of shrinking may raise this, whatever fitting the case to the limits does."""
        return tuple(getattr(case, size.name) for size in self.sizes)

    def clearer(self, case: Case) -> Case | None:
        """A case that is no smaller than this shrunk one, but would be easier to understand."""
        return None

    def with_other_values(self, case: Case, count: int) -> Iterable[Case]:
        """Cases that differ only in their numbers, for a fault that one draw may miss."""
        return [case.edit(seed=case.seed + 1 + index) for index in range(count)]

    def seed_sets_only_values(self, case: Case) -> bool:
        return True

    def conditions(self, case: Case, spec: Spec) -> Trigger:
        """What a trigger may need beside features and sizes."""
        return {trait.name: True for trait in self.traits if trait.read(case)}

    def controls(self, case: Case, without: Case, name: str, spec: Spec) -> list[Case]:
        """The cases that must all pass to prove that a condition is needed. `without` is `case` less that one."""
        return [without]

    def roomier(self, case: Case) -> Case:
        """A case large enough to tell a feature's values apart."""
        return case

    def guarded(self, case: Case) -> Case | None:
        """The case with NaN in the memory round its tensors."""
        return None

    # Explaining a failure

    def locate(self, failure: Failure, spec: Spec) -> Location:
        return Location("; ".join(failure.place.claims) or failure.message)

    def explain(self, lab: Lab, reproducer: Reproducer) -> Explanation | None:
        return None

    def fitting_rivals(self, failure: Failure, spec: Spec, among: Collection[str]) -> list[str]:
        """Which of these rivals reproduce the failure."""
        return []

    def are_triggered_alike(self, a: Identity, b: Identity) -> bool:
        return a.trigger.keys() <= b.trigger.keys() or b.trigger.keys() <= a.trigger.keys()

    def ledger_conditions(self, trigger: Trigger, output: str) -> Trigger:
        """The conditions of a ledger entry for a fault with this trigger."""
        return trigger

    def grids(self, subject: Subject, failure: Failure) -> list[Grid]:
        return []

    # The user's model

    def focus(self, draw: Draw, workload: Workload, case: Case) -> Case:
        return case

    def as_the_model(self, workload: Workload, case: Case) -> Case:
        """A small case like this one, as the model would make it."""
        return case

    def model_meets(self, workload: Workload, fault: Fault, subject: Subject) -> bool | None:
        return None

    # Saved files

    def migrated(self, fields: dict[str, Any], property_name: str) -> dict[str, Any]:
        """A stored case's fields, with those that it must have meant but that its release did not have."""
        return fields

    def check_stored_case(self, case: Case) -> None:  # noqa: B027
        """Raises ValueError for a case that makes no sense, or is too large."""

    def check_stored_call(self, call: Call) -> None:  # noqa: B027
        """Raises ValueError for tensors that do not fit their case, or each other."""

    def basis_of(self, measure: str, call: Call, spec: Spec) -> str:
        """The declarations that a stored claim's expected values depend on."""
        return ""
