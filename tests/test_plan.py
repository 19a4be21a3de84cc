"""The plan: what it costs, what it meets, and what a verdict then says."""

import json

import pytest

import zoo
from attncheck import engine
from attncheck.harness.data.findings import Report, Status
from attncheck.harness.data.settings import Settings
from attncheck.harness.data.workload import Workload
from attncheck.harness.faults.triage import Triage
from attncheck.harness.search.covering import Covering
from attncheck.harness.trial import Step, reference
from attncheck.harness.worker.pace import Pace
from attncheck.kernels.case import Case
from attncheck.kernels.kind import KIND
from attncheck.kernels.planning.large_paths import LargePaths
from attncheck.kernels.planning.options import Options
from attncheck.kernels.planning.production import measures
from attncheck.reports.merge import merge
from attncheck.reports.rendering import full_verdict
from harnessing import EVERY_FEATURE, CountedSearch, Meter, PlanAlone, spec_of

DENSE = spec_of(zoo.plain)
LLAMA = Workload(q_heads=32, kv_heads=8, head_dim=128, dtype="bfloat16", window=4096, max_len=131_072)


class CoreAlone(PlanAlone):
    def __init__(self, subject, **options):
        super().__init__(subject, **options)
        self.plan.planner.scale = None


def report_of(search):
    search.run()
    run = search.summary().model_copy(update={"problem": search.problem()})
    return Report(attncheck="", seed=0, profile="default", runs=[run])


def shapes_of(spec, region="core", seed="0", workload=None, goes_far=False):
    planner = KIND.planner(spec, workload, goes_far)
    return list(Covering(planner, getattr(planner, region), seed).shapes())


def test_with_every_dense_keyword_it_meets_all_in_300_calls_on_100_shapes(backends):
    subject = backends("zoo:plain")
    meter, search = Meter(subject), PlanAlone(subject)
    search.budget.is_in_reach = lambda *_: True
    report = report_of(search)
    strength = report.runs[0].strength
    assert report.status == Status.PASSED and {*strength.core.values(), *strength.scale.values()} == {"met"}
    assert meter.calls <= 300 and len(meter.shapes) <= 100
    assert strength.largest["tokens each way"] >= 4096 and strength.largest["scores a call"] >= 2**25


@pytest.mark.parametrize("spec", [DENSE, spec_of(zoo.serving), spec_of(zoo.engine)], ids=["dense", "serving", "engine"])
def test_the_core_obligations_fit_in_60_shapes(spec):
    shapes = shapes_of(spec)
    assert len([shape for shape in shapes if shape.case]) <= 60
    assert all(KIND.fit(shape.case, spec) == shape.case for shape in shapes if shape.case)
    assert len([shape for shape in shapes if not shape.case]) <= 3


@pytest.mark.parametrize(
    ("feature", "fields", "is_sensitive"),
    [
        ("window", {"q_len": 8, "kv_len": 8, "window": (3, None)}, True),
        ("window", {"q_len": 8, "kv_len": 8, "window": (64, None)}, False),
        ("causal", {"q_len": 2, "kv_len": 8, "causal": True}, True),
        ("causal", {"q_len": 1, "kv_len": 8, "causal": True}, False),
        ("softcap", {"kv_len": 8, "softcap": 1.0}, True),
        ("softcap", {"kv_len": 8, "softcap": 50.0, "dtype": "bfloat16"}, False),
        ("scale", {"kv_len": 8, "scale": 2.0, "logits": "zero"}, False),
    ],
)
def test_a_case_is_sensitive_only_if_a_usual_mistake_would_show(feature, fields, is_sensitive):
    assert KIND.planner(DENSE, None, False).is_sensitive(Case(head_dim=8, **fields), feature) == is_sensitive


@pytest.mark.parametrize(("feature", "fault"), [("softcap", "softcap_ignored"), ("alibi", "alibi_ignored")])
def test_each_case_that_meets_an_obligation_fails_a_kernel_without_that_feature(backends, feature, fault):
    subject = backends(f"zoo:{fault}")
    shapes = [*shapes_of(DENSE, seed="0"), *shapes_of(DENSE, seed="1")]
    cases = [shape.case for shape in shapes if any(feature in each.sensitive_to for each in shape.meets)]
    steps = [Step(reference, case) for case in cases if case and not case.dropout_p]
    assert len(steps) >= 3 and all(subject.attempt(step).failure for step in steps)


def test_the_plans_cases_are_the_same_at_any_pace(backends):
    def steps(seconds):
        search, taken = CoreAlone(backends("slow_kernels:declines_much")), []
        record, attempt = search.subject.pace.record, search.attempt
        search.subject.pace.record = lambda case, _, grown: record(case, seconds, grown)
        search.attempt = lambda step: taken.append(step) or attempt(step)
        search.run()
        return taken

    assert steps(0.001) == steps(30.0) != []


def test_what_a_backend_declines_is_named_and_the_rest_is_still_met(backends):
    report = report_of(CoreAlone(backends("slow_kernels:declines_much")))
    core = report.runs[0].strength.core
    assert report.status == Status.PASSED and "declined: backward, " in full_verdict(report)
    assert [core[name] for name in ("window with softcap", "head dim 128", "backward")] == ["declined"] * 3
    assert [core[name] for name in ("causal with window", "softcap in decoding", "bfloat16")] == ["met"] * 3


@pytest.mark.parametrize(("name", "status"), [("declines_past_16_keys", 5), ("declares_16_keys", 0)])
def test_declines_do_not_excuse_all_but_trivial_sizes(backends, name, status):
    assert report_of(CoreAlone(backends(f"slow_kernels:{name}"))).status == status


def test_a_core_that_does_not_end_in_time_is_no_pass(backends, monkeypatch):
    monkeypatch.setattr("attncheck.harness.search.budget.MOST_FOR_CORE", 0.3)
    report = report_of(CoreAlone(backends("samples:slow")))
    assert report.status == Status.TOO_LITTLE_CHECKED and "--attn-shard" in full_verdict(report)


def test_sizes_that_a_backend_is_too_slow_for_are_named_and_are_no_finding(backends):
    subject = backends("slow_kernels:slow_by_size", timeout=2)
    search = PlanAlone(subject, settings={"timeout": 2})
    report = report_of(search)
    assert report.status == Status.PASSED and "out of reach: " in full_verdict(report)
    assert report.runs[0].strength.scale["4,096 tokens each way"] == "out of reach"


@pytest.mark.parametrize(("seconds", "may_be_slow"), [(4.0, True), (0.01, False)])
def test_a_timeout_is_no_hang_where_a_smaller_case_was_slow_already(seconds, may_be_slow):
    pace, case = Pace(), Case(q_heads=4, kv_heads=4, q_len=256, kv_len=256)
    for heads in (1, 2, 4):
        pace.record(case.edit(kv_heads=heads, group=1), seconds * heads / 4)
    assert pace.may_only_be_slow(case.edit(kv_heads=32, group=1), timeout=60) == may_be_slow


def test_shards_divide_the_plan_and_their_merge_is_judged_whole(backends):
    searches = [CoreAlone(backends("zoo:plain"), settings={"shard": shard}) for shard in ("1/2", "2/2", "1/1")]
    first, second, whole = map(report_of, searches)
    assert first.status == Status.PASSED and "Partial, under shard 1/2" in full_verdict(first)
    assert max(search.steps for search in searches[:2]) < 0.65 * searches[2].steps
    assert merge([first, second]).runs[0].strength.core == whole.runs[0].strength.core
    second.runs[0].strength.core_is_done = False
    assert (second.status, merge([first, second]).status) == (Status.PASSED, Status.TOO_LITTLE_CHECKED)


def test_every_report_states_the_strength(shell, tmp_path):
    ran = shell("attncheck", "run", "zoo:plain", "--profile", "quick")
    line = ran.stdout.splitlines()[-1]
    assert ran.returncode == 0 and "Partial, under the quick profile: met " in line and "tokens each way" in line
    for name in ("report.html", "summary.md", "junit.xml"):
        assert "Partial, under the quick profile: met " in (tmp_path / "attncheck-report" / name).read_text()
    assert json.loads((tmp_path / "attncheck-report/report.json").read_text())["runs"][0]["strength"]["core"]


def test_a_failure_is_printed_before_it_is_shrunk(shell):
    said = shell("attncheck", "run", "samples:top_left", "-x").stdout
    assert said.index("failed, and is being shrunk: ") < said.index("found: ")


def test_a_models_own_shapes_are_obligations():
    shapes = [*shapes_of(DENSE, workload=LLAMA), *shapes_of(DENSE, "scale", workload=LLAMA)]
    case_for = {each.name: shape.case for shape in shapes for each in shape.meets if each.name.startswith("your")}
    assert {(case.group, case.head_dim, case.dtype, case.window) for case in case_for.values()} == {
        (4, 128, "bfloat16", (4095, None))
    }
    assert case_for["your model in prefill"].q_heads == case_for["your model in decoding"].q_heads == 32
    assert case_for["your model in a long prefill"].q_len >= 1024
    assert case_for["your model at its full length"].kv_len == 131_072


def test_a_model_that_the_backends_limits_rule_out_is_named(backends):
    report = report_of(CoreAlone(backends("samples:slow"), settings={"workload": LLAMA, "shard": "1/60"}))
    assert "declined: your model in prefill" in full_verdict(report)


@pytest.mark.parametrize("goes_far", [False, True])
def test_production_sizes_are_all_planned_and_stay_within_memory(goes_far):
    shapes = shapes_of(EVERY_FEATURE, "scale", goes_far=goes_far)
    assert all(shape.case for shape in shapes)
    largest = {name: max(measures(shape.case)[name] for shape in shapes) for name in ("each way", "keys", "window")}
    assert largest["window"] >= 4000 and max(shape.case.elements for shape in shapes) < 10**7
    assert (largest["each way"] > 32768 and largest["keys"] >= 131_072) == goes_far


@pytest.mark.parametrize("seed", range(6))
def test_no_scale_obligation_is_ruled_out_by_luck(seed):
    assert all(shape.case for shape in shapes_of(DENSE, "scale", f"{seed} scale"))


def test_a_finding_at_32k_by_32k_is_saved_and_replayed(backends, shell, tmp_path):
    subject = backends("slow_kernels:nan_past_32768_tokens")
    shapes = shapes_of(subject.spec, "scale", goes_far=True)
    (case,) = [shape.case for shape in shapes if measures(shape.case)["each way"] > 32768]
    triage, step = Triage(subject, (), shrink_seconds=0.0), Step(reference, case)
    fault = triage.settle(step, subject.attempt(step).failure).culprit
    settings = Settings(report=tmp_path / "saved")
    engine.journal_for(settings).add(engine.write_up(fault, subject, [reference], settings, hurry=True))
    ran = shell("attncheck", "replay", next(tmp_path.glob("saved/findings/*")))
    assert ran.returncode == 1 and fault.case.scores > 2**30, ran.stdout


def test_the_open_search_of_a_compiling_backend_keeps_to_the_plans_shapes(backends):
    subject = backends("slow_kernels:compiles")
    meter, search = Meter(subject), CoreAlone(subject)
    search.run()
    planned, calls = len(meter.shapes), meter.calls
    for turn in filter(None, (search.schedule.next() for _ in range(300))):
        search.take(turn.step)
    assert meter.calls > calls + 200 and len(meter.shapes) == planned


def test_a_compiling_kernel_is_shrunk_in_few_compiles(backends):
    subject = backends("slow_kernels:compiles_and_drops_the_cap")
    options = {"causal": True, "mask": "random", "window": (33, 2), "softcap": 1.0, "sinks": "normal"}
    sizes = {"batch": 3, "q_heads": 6, "kv_heads": 2, "q_len": 129, "kv_len": 257, "head_dim": 40}
    step = Step(reference, Case(**options, **sizes, q_layout="transposed", grads=("q",), dtype="float16"))
    meter = Meter(subject)
    fault = Triage(subject, (), 30.0).settle(step, subject.attempt(step).failure).culprit
    assert (fault.case.kv_len, list(fault.trigger), fault.explanation.cause) == (2, ["softcap"], "option_ignored")
    assert len(meter.shapes) <= 40


@pytest.mark.parametrize("option", ["window", "alibi", "key_mask", "kv_lens", "grads"])
def test_each_production_size_meets_each_option_with_no_other_to_hide_it(option):
    covering = Covering(KIND.planner(DENSE, None, False), LargePaths(Options(DENSE)).region(), "0")
    others = {"window", "alibi", "key_mask"} - {option}
    cases = [covering.next_case()[0] for _ in range(42)]
    sizes = [measures(case) for case in cases if case.has(option) and not any(map(case.has, others))]
    for name, least in {"keys": 32769, "each way": 2049, "batch rows": 257, "heads": 65}.items():
        assert any(each[name] >= least for each in sizes)


def test_the_open_search_covers_each_three_of_what_kernels_dispatch_on(backends):
    schedule = CountedSearch(backends("zoo:plain"), 0, plan=True).schedule
    cases = [turn.step.case for turn in (schedule.next() for _ in range(6000)) if turn]
    seen = {(c.dtype, c.head_dim, c.group) for c in cases if c.q_len == 1 and c.kv_len >= 512}
    assert {
        (dtype, dim, group) for dtype in ("float16", "bfloat16") for dim in (64, 128) for group in (1, 4, 8)
    } <= seen
