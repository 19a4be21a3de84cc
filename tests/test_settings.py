import json

import pytest

import attncheck
from attncheck import UsageError
from attncheck.harness.data.settings import read_settings
from attncheck.harness.data.workload import Workload, from_config
from harnessing import CountedSearch, first_failure

GEMMA_2 = {
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "hidden_size": 3584,
    "torch_dtype": "bfloat16",
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 8192,
}


def settings_from(tmp_path, text, **options):
    (tmp_path / "pyproject.toml").write_bytes(text.encode())
    return read_settings(options, tmp_path)


def workload_from(tmp_path, config, encoding="utf-8"):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding)
    return from_config(tmp_path)


def test_options_override_the_file_and_paths_are_relative_to_it(tmp_path):
    settings = settings_from(tmp_path, '[tool.attncheck]\nseed = 3\ntime = 9\nreport = "out"', time="2")
    assert (settings.seed, settings.search_seconds, settings.report) == (3, 2, tmp_path / "out")


def test_a_file_as_people_type_it_reads_the_same(tmp_path):
    clean = settings_from(tmp_path, '[tool.attncheck]\nprofile = "deep"\nmax_drift = 1')
    assert settings_from(tmp_path, '\ufeff[Tool.AttnCheck]\r\n\r\nProfile = "Deep"\r\nmax-drift = 1\r\n') == clean


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tool.attncheck]\nsede = 1", "Did you mean 'seed'"),
        ("[tool.attncheck.workload]\nq_heads = 2\nhead_dims = 8", "Did you mean 'head_dim'"),
        ("[tool.attncheck]\nseed = 1\nSeed = 2", "given twice"),
        ('[tool.attncheck]\nshard = "3/2"', "shard"),
        ("[tool.attncheck]\ntime = inf", "time"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, words):
    with pytest.raises(UsageError, match=f"pyproject.toml.*{words}"):
        settings_from(tmp_path, text)


def test_model_configs_load_alike_however_they_are_saved(tmp_path):
    fields = {"dtype": "bfloat16", "window": 4096, "softcap": 50, "scale": 1 / 16, "max_len": 8192}
    expected = Workload(q_heads=16, kv_heads=8, head_dim=256, **fields)
    assert workload_from(tmp_path, GEMMA_2) == expected
    assert workload_from(tmp_path, {"text_config": GEMMA_2, "dtype": None}, "utf-8-sig") == expected
    assert workload_from(tmp_path, GEMMA_2 | {"use_sliding_window": False}).window is None
    assert workload_from(tmp_path, {"n_head": 12, "n_embd": 768}) == Workload(q_heads=12, head_dim=64)


def test_a_config_without_heads_or_in_another_encoding_is_refused(tmp_path):
    with pytest.raises(UsageError, match="num_attention_heads"):
        workload_from(tmp_path, {"hidden_size": 8})
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        workload_from(tmp_path, GEMMA_2, "utf-16")


@pytest.mark.parametrize(("kv_heads", "verdict"), [(2, "your model can meet this"), (4, "was not seen to meet this")])
def test_a_finding_says_whether_the_model_can_meet_it(kv_heads, verdict):
    workload = {"q_heads": 4, "kv_heads": kv_heads, "head_dim": 8, "max_len": 64}
    with pytest.raises(AssertionError, match=verdict):
        attncheck.check("zoo:kv_heads_tiled", ["gqa_mapping"], workload=workload, time=0.5)


def test_a_long_context_is_reached_and_judged_on_sampled_rows(backends):
    workload = Workload(q_heads=8, kv_heads=1, head_dim=16, max_len=131_072)
    search = CountedSearch(backends("samples:wrong_past_100_000_keys"), 2000)
    search.schedule.workload = workload
    assert first_failure(search).case.kv_len > 100_000
