"""Hands the core all that it needs to know of attention kernels."""

from dataclasses import replace

from attncheck.harness.data.workload import Workload
from attncheck.harness.kind import Kind
from attncheck.kernels import discovery, model, signature, stored
from attncheck.kernels.call import GRADIENTS, Call
from attncheck.kernels.case import LAYOUT_FIELDS, Case
from attncheck.kernels.contract import CHOICES, CONVENTIONS, Spec
from attncheck.kernels.conventions import present
from attncheck.kernels.diagnosis import experiments, explanation, location
from attncheck.kernels.diagnosis import traits as triggers
from attncheck.kernels.diagnosis.grids import grids_of
from attncheck.kernels.features import FEATURES
from attncheck.kernels.generation import cost as costs
from attncheck.kernels.generation import coverage, limits, space
from attncheck.kernels.generation.build import build
from attncheck.kernels.measures import MEASURES
from attncheck.kernels.oracle.geometry import has_empty_rows
from attncheck.kernels.planning.planner import KernelPlanner
from attncheck.kernels.properties import PROPERTIES
from attncheck.kernels.trial import Trial


class Kernels(Kind[Case, Spec, Call]):
    case_type = Case
    spec_type = Spec
    call_type = Call
    trial_type = Trial
    properties = PROPERTIES

    features = FEATURES
    sizes = triggers.SIZES
    first_try = triggers.ONE_HEAD
    traits = triggers.TRAITS
    inputs = ("q", "k", "v")
    outputs = ("out", "lse", *GRADIENTS, "k", "v")
    gradients = GRADIENTS
    measures = MEASURES
    conventions = CONVENTIONS
    observed_fields = ("empty_rows",)

    read_spec = staticmethod(signature.read_spec)
    missing = staticmethod(signature.missing)
    decorator_hint = staticmethod(discovery.decorator_hint)

    usual_choices = staticmethod(space.usual_choices)
    draw_case = staticmethod(space.draw_case)
    fit = staticmethod(limits.fit)
    cost = staticmethod(costs.cost)
    effort = staticmethod(costs.effort)
    work = staticmethod(costs.work)
    generous_bytes = staticmethod(costs.generous_bytes)
    parts_of = staticmethod(coverage.parts_of)
    possible_parts = staticmethod(coverage.possible_parts)

    build = staticmethod(build)
    present = staticmethod(present)

    with_size = staticmethod(experiments.with_size)
    spelt_out = staticmethod(experiments.spelt_out)
    smaller = staticmethod(experiments.smaller)
    extent = staticmethod(experiments.extent)
    clearer = staticmethod(experiments.clearer)
    with_other_values = staticmethod(experiments.with_other_values)
    seed_sets_only_values = staticmethod(experiments.seed_sets_only_values)
    conditions = staticmethod(triggers.conditions)
    controls = staticmethod(experiments.controls)
    roomier = staticmethod(experiments.roomier)
    guarded = staticmethod(experiments.guarded)

    locate = staticmethod(location.locate_error)
    explain = staticmethod(explanation.explain)
    fitting_rivals = staticmethod(explanation.fitting_rivals)
    are_triggered_alike = staticmethod(triggers.are_triggered_alike)
    ledger_conditions = staticmethod(triggers.ledger_conditions)
    grids = staticmethod(grids_of)

    focus = staticmethod(model.focus)
    as_the_model = staticmethod(model.as_the_model)
    model_meets = staticmethod(model.model_meets)

    migrated = staticmethod(stored.migrated)
    check_stored_case = staticmethod(stored.check_stored_case)
    check_stored_call = staticmethod(stored.check_stored_call)
    basis_of = staticmethod(stored.basis_of)

    def full_spec(self) -> Spec:
        return replace(
            super().full_spec(),
            alibi_shapes=CHOICES["alibi_shapes"],
            scale_shapes=CHOICES["scale_shapes"],
            freed_behind_window=True,
        )

    def planner(self, spec: Spec, workload: Workload | None, goes_far: bool) -> KernelPlanner:
        return KernelPlanner(spec, workload, goes_far)

    def path(self, case: Case) -> object:
        return case.variant, bool(case.kv_lens), bool(case.grads)

    def compiled_for(self, case: Case) -> Case:
        """Guards change no stride."""
        return super().compiled_for(case.without(*(name for name in LAYOUT_FIELDS if getattr(case, name) == "guarded")))

    def is_large(self, case: Case) -> bool:
        return max(case.scores, case.elements) >= 2**15

    def ordinary_case(self) -> Case:
        return Case(q_len=4, kv_len=16, head_dim=16, dtype="float16")

    def shape_of(self, name: str, call: Call) -> tuple[int, ...]:
        rows: tuple[int, ...] = call["q"].shape[:3]
        if name == "out":
            return (*rows, call["v"].shape[3])
        return rows if name == "lse" else tuple(call[name.removeprefix("d")].shape)

    def as_observed(self, call: Call, spec: Spec) -> Case:
        return call.case.edit(empty_rows=has_empty_rows(call, spec))


KIND = Kernels()
