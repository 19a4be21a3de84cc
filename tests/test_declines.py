"""Whatever goes wrong in a call is a finding, a declared limit, or a reason for status 5."""

import pytest
import torch

import attncheck
import unlucky
from attncheck import engine
from attncheck.harness.data.settings import Settings
from attncheck.harness.faults.ledger import Entry
from attncheck.harness.search.schedule import Turn
from attncheck.harness.trial import Step, reference
from attncheck.kernels.case import Case
from harnessing import CountedSearch, faults_in, first_failure, spec_of


def searched(subject, steps=150, **options):
    search = CountedSearch(subject, steps, **options)
    search.run()
    return search


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("ands_floats_when_causal", 1, "raises NotImplementedError"),
        ("declines_causal", 5, "passed no case: causal (no causal yet)"),
        ("lacks_causal", 0, "No new findings"),
        ("runs_out_of_memory_past_16_keys", 1, "OutOfMemoryError"),
        ("raises_for_gradients", 1, "backward=False"),
        ("detaches_when_causal", 1, "gradients are lost"),
        ("takes_anything", 4, "def attention(q, k, v, *, causal=False"),
        ("behind_a_bare_decorator", 4, "functools.wraps"),
        ("approximate_and_nan", 1, "NaN"),
        ("reentrant_checkpoint", 0, "No new findings"),
    ],
)
def test_the_status(shell, name, status, words):
    ran = shell("attncheck", "run", f"unlucky:{name}", "-x", "--time", "60" if status == 1 else "1")
    assert ran.returncode == status and words in ran.stdout, ran.stdout


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("rules_causal_out", "causal (ruled out by its `accepts` predicate)"),
        ("lacks_causal_on_a_gpu", "causal (no causal yet)"),
        ("declines_a_variant", "the variant fused (not built)"),
        ("declines_dropout", "dropout_p (no dropout yet)"),
        ("names_pages_without_lengths", "block_table (it is passed only with"),
    ],
)
def test_a_named_feature_that_passes_no_case_is_no_pass(backends, name, words):
    assert words in searched(backends(f"unlucky:{name}")).problem()


@pytest.mark.parametrize("name", ["lacks_causal_on_a_cpu", "forward_only", "never_has_a_grad_fn"])
def test_a_declared_or_whole_lack_is_no_fault(backends, name):
    search = searched(backends(f"unlucky:{name}"))
    assert (search.triage.faults, search.problem()) == ([], None)


def test_every_feature_gets_a_passing_case_however_short_the_search(backends):
    search = searched(backends("zoo:serving"), steps=1, properties=[reference])
    assert search.features.unproven == [] and search.steps > 1


def test_the_ledger_explains_a_feature_only_if_its_entry_is_met(backends):
    def entry(feature):
        fields = {"id": "it", "summary": "", "backends": [], "symptoms": ["error"]}
        return [Entry(**fields, when={feature: True})]

    explained = searched(backends("unlucky:ands_floats_when_causal"), entries=entry("causal"))
    assert (explained.triage.faults, explained.problem()) == ([], None)
    assert searched(backends("unlucky:declines_causal"), entries=entry("causal")).problem()


def test_a_request_for_petabytes_is_a_fault_at_any_size(backends):
    subject = backends("unlucky:asks_for_petabytes")
    for heads in (1, 64):
        outcome = subject.attempt(Step(reference, Case(q_heads=heads, q_len=256, kv_len=256)))
        assert outcome.status == "failed" and "allocate" in outcome.reason


@pytest.mark.parametrize(("free", "status"), [(2**30, "declined"), (2**40, "failed")])
def test_a_lack_of_memory_is_declined_only_if_the_case_could_not_have_fitted(backends, monkeypatch, free, status):
    monkeypatch.setattr("attncheck.harness.worker.memory.free_host_bytes", lambda worker: free)
    large = Case(q_heads=32, q_len=1024, kv_len=1024)
    for name in ("unlucky:runs_out_of_memory_past_16_keys", "samples:killed_on_large_batches"):
        case = large if "keys" in name else Case(batch=65_537)
        assert backends(name).attempt(Step(reference, case)).status == status
    small = Step(reference, Case(kv_len=17))
    assert backends("unlucky:runs_out_of_memory_past_16_keys").attempt(small).status == "failed"


def test_a_large_case_past_the_timeout_is_no_hang_and_no_pass(backends):
    search = CountedSearch(backends("samples:slow_on_large_batches", timeout=2), 1, [reference])
    search.catching_up = True
    statuses = [search.take(Step(reference, Case(batch=n))).status for n in (2, 65_537)]
    assert statuses == ["passed", "unchecked"] and "batch=65537" in search.problem()


def test_a_detached_path_is_found_even_if_it_comes_before_any_backward_pass(backends):
    search = CountedSearch(backends("unlucky:detaches_when_causal"), 0, engine.select(["gradients"]))
    detached = Step(search.properties[0], Case(q_len=2, kv_len=2, causal=True, grads=("v",)))
    assert search.take(detached).status == "declined"
    attached = detached._replace(case=detached.case.without("causal"))
    search.schedule.small_turn = lambda *_: Turn(attached, True, True, {}, False, False)
    assert first_failure(search).case.causal


def test_a_passing_gradients_case_has_judged_a_gradient(backends):
    search, judged = CountedSearch(backends("zoo:plain"), 400, engine.select(["gradients"])), []
    attempt = search.attempt

    def watched(step):
        outcome = attempt(step)
        if outcome.status == "passed":
            judged.append({f"d{name}" for name in step.case.grads} & set(outcome.expected().ranges))
        return outcome

    search.attempt = watched
    search.run()
    assert len(judged) > 300 and all(judged)


def test_a_replay_of_a_gradient_finding_fails_while_the_output_is_detached(shell):
    assert shell("attncheck", "run", "unlucky:detaches_when_causal", "-x").returncode == 1
    assert [shell("attncheck", "replay", "attncheck-report", ZOO_FIXED=x).returncode for x in ("", "1")] == [1, 0]


def test_a_catch_all_beside_named_features_is_allowed_and_shown():
    spec = spec_of(lambda q, k, v, causal=False, **rest: q, "mine")
    assert (spec.keywords, spec.left_alone) == ({"causal"}, ("**rest",))


@pytest.mark.parametrize("case", [Case(), Case(q_len=33, kv_len=131_072, head_dim=16)], ids=["tiny", "sampled rows"])
def test_no_relative_limit_excuses_nan(backends, case):
    assert backends("unlucky:approximate_and_nan").attempt(Step(reference, case)).failure.symptom == "nan"


def test_a_crash_in_a_notes_call_is_a_finding(backends):
    (fault,) = faults_in(backends("unlucky:segfaults_on_a_sentinel"), 20, engine.select(["sentinel_rows"]))
    assert fault.failure.symptom == "crash"


def test_an_exception_on_a_notes_odd_input_is_a_note(backends):
    search = searched(backends("unlucky:refuses_nan"), 20, properties=engine.select(["masked_nan"]))
    assert (search.triage.faults, search.tallies["masked_nan"].remark) == ([], "its input raises ValueError")


def test_the_shipped_ledger_does_not_hide_nan_in_v_that_sdpa_zeroes(backends):
    entries = engine.known_findings(backends("sdpa"), Settings())
    search = searched(backends("unlucky:sdpa_that_zeroes_nan_in_v"), 600, entries=entries)
    assert any("v is swallowed" in fault.diagnosis for fault in search.triage.faults)


def test_a_check_leaves_the_gradients_of_a_modules_parameters_alone():
    weight = torch.ones((), requires_grad=True)
    attncheck.check(lambda q, k, v: unlucky.plain(q, k, v) * weight, ["gradients"], time=0.3)
    assert weight.grad is None
