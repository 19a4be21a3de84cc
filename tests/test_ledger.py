import pytest

from attncheck import UsageError
from attncheck.harness.faults.ledger import read_ledgers
from harnessing import CountedSearch

ENTRY = """
[[known]]
id = "softcap"
summary = "It ignores softcap."
backends = ["mine"]
versions = { torch = ">=2.3" }
when = { softcap = true }
symptoms = ["wrong"]
witness = { kv_len = 4, softcap = 1.0 }
"""


@pytest.fixture
def entries(tmp_path):
    def read(text=ENTRY):
        (tmp_path / "ledger.toml").write_bytes(text.encode())
        return read_ledgers([tmp_path / "ledger.toml"]).known

    return read


def search_with(subject, entries):
    search = CountedSearch(subject, 400, entries=entries)
    search.run()
    return search.summary().known, search.triage.faults


def test_a_known_finding_is_shown_and_the_search_goes_on_to_the_next(backends, entries):
    (known,), (fault,) = search_with(backends("samples:two_faults"), entries())
    assert known.hits and not known.stale
    assert fault.case.kv_len == 129


def test_an_entry_with_another_symptom_hides_nothing(backends, entries):
    _, faults = search_with(backends("zoo:softcap_ignored"), entries(ENTRY.replace('"wrong"', '"nan"')))
    assert [fault.explanation.cause for fault in faults] == ["option_ignored"]


def test_an_entry_hides_nothing_that_fails_without_its_trigger(backends, entries):
    _, faults = search_with(backends("zoo:default_scale_without_root"), entries())
    assert [fault.explanation.cause for fault in faults] == ["wrong_scale"]


def test_an_entry_whose_control_is_declined_hides_nothing(backends, entries):
    _, faults = search_with(backends("samples:insists_on_softcap"), entries())
    assert faults


def test_an_entry_that_stops_failing_is_reported(backends, entries):
    (known,), faults = search_with(backends("zoo:plain"), entries())
    assert known.stale and not faults


def test_an_entry_from_source_is_confirmed_by_its_witness(backends, entries):
    (known,), faults = search_with(backends("zoo:softcap_ignored"), entries(f"{ENTRY}from_source = true"))
    assert known.from_source and known.hits and not faults


def test_an_entry_from_source_hides_nothing_once_its_witness_has_passed(backends, entries):
    """One key gets all the weight, capped or not."""
    text = ENTRY.replace("kv_len = 4", "kv_len = 1")
    assert not search_with(backends("zoo:softcap_ignored"), entries(text))[1]
    (known,), (fault,) = search_with(backends("zoo:softcap_ignored"), entries(f"{text}from_source = true"))
    assert known.stale and not known.hits and fault.trigger == {"softcap": True}


def test_an_entry_from_source_needs_a_witness(entries):
    with pytest.raises(UsageError, match="needs a witness"):
        entries(ENTRY.replace("witness = { kv_len = 4, softcap = 1.0 }", "from_source = true"))


def test_an_entry_applies_to_its_backends_and_versions_only(backends, entries):
    subject = backends("zoo:plain")
    ours = ENTRY.replace('"mine"', '"zoo:plain"')
    assert entries(ours)[0].applies(subject)
    assert not entries()[0].applies(subject)
    assert not entries(ours.replace(">=2.3", "<2.3"))[0].applies(subject)


def test_a_users_entry_for_one_property_still_needs_no_condition(entries):
    (entry,) = entries(ENTRY.replace("when = { softcap = true }", 'when = {}\nproperty = "nan_propagates"'))
    assert entry.when == {}


def test_a_ledger_as_windows_saves_it_reads_the_same(entries):
    assert entries("\ufeff" + ENTRY.replace("\n", "\r\n\r\n").replace("summary", "Summary")) == entries()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("{ softcap = true", "{ sofcap = true", "Did you mean 'softcap'"),
        ("symptoms", "symptom", "Did you mean 'symptoms'"),
        ("{ softcap = true }", "{}", "would hide every other fault"),
        (">=2.3", "2.3", "versions"),
        ("kv_len = 4", "kv_len = 4_000_000_000", "size limit"),
        ("[[known]]", "[[known]", "cannot be parsed"),
    ],
)
def test_a_bad_ledger_names_the_file_and_the_cause(entries, old, new, words):
    with pytest.raises(UsageError, match=f"ledger.toml.*{words}"):
        entries(ENTRY.replace(old, new))


def test_sdpa_is_green_with_its_known_findings_shown_and_red_when_strict(shell):
    ran = shell("pytest", "--backend", "sdpa", "--attn-time", "2")
    assert ran.returncode == 0, ran.stdout
    assert "known finding sdpa-causal-scale" in ran.stdout and "may be fixed" not in ran.stdout
    assert shell("pytest", "--backend", "sdpa", "--attn-strict", "-x").returncode == 1
