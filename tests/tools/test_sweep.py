import os
import signal

import pytest

from hf_attn.models import capabilities
from hf_attn.models.families import FAMILIES, Family
from tests.models.support import KINDS
from tools.sweep import ways
from tools.sweep.__main__ import main
from tools.sweep.model_types import all_names
from tools.sweep.report import sweep_type


def test_a_crash_or_a_leak_is_reported_and_the_sweep_goes_on(monkeypatch, capsys):
    def killed(name, load, expected):
        os.kill(os.getpid(), signal.SIGKILL)

    def leaky(name, load, expected):
        return ways.compare(lambda: load("sdpa"), ways.FLAG_CASES, expected)

    monkeypatch.setitem(ways.WAYS, "flag", leaky)
    monkeypatch.setitem(ways.WAYS, "patch", killed)
    assert main(["llama", "qwen3", "--ways", "flag", "patch"]) == 1
    printed = capsys.readouterr().out
    assert "flag: 2 WRONG\npatch: 2 FAILED" in printed
    assert "patch, its process died: FAILED: Killed" in printed


@pytest.mark.parametrize(
    ("name", "verdicts"),
    [
        ("qwen3", {"flag": "exact", "patch": "exact", "sharing": "exact", "compile": "exact"}),
        ("cohere2+varied", {"patch": "exact", "sharing": "exact"}),
        ("falcon+varied", {"flag": "exact", "patch": "exact"}),
        ("mistral3", {"flag": "exact", "patch": "exact"}),
        ("qwen3_5+vision", {"flag": "refused", "patch": "exact"}),
        ("qwen3_omni_moe_thinker", {"flag": "exact"}),
        ("doge", {"flag": "refused"}),
        ("bart", {"flag": "refused", "trainer": "refused", "compile": "refused"}),
        ("roberta", {"flag": "refused"}),
        ("jamba", {"flag": "refused"}),
        ("deepseek_v4", {"flag": "refused"}),
    ],
)
def test_the_verdicts_on_a_few_types(name, verdicts, tmp_path):
    """A way counts as refused if any of its cases is. The trainer is exact unless stated."""
    if name not in all_names() or ("falcon" in name and "falcon" not in KINDS):
        pytest.skip(f"this transformers has no {name}")
    expected = {"trainer": "exact", **verdicts}
    *_, report = sweep_type(name, list(expected), str(tmp_path))
    assert {way: report.verdict(way) for way in expected} == expected, report
    assert report.is_listed


@pytest.mark.parametrize("name", ["granite", "nanochat", "jetmoe"])
def test_varied_settings_show_a_line_that_is_missing(name, monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES, name, Family())
    *_, report = sweep_type(f"{name}+varied", ["patch"], str(tmp_path))
    assert report.verdict() in ("WRONG", "FAILED")


def test_a_stopped_sweep_goes_on_from_its_results(tmp_path, capsys):
    command = ["--ways", "sharing", "--results", str(tmp_path / "results.jsonl"), "--"]
    assert main([*command, "llama"]) == 0
    assert main(["--minutes", "0", *command, "llama", "qwen3"]) == 2
    assert "Stopped before qwen3" in capsys.readouterr().out
    assert main([*command, "llama", "qwen3"]) == 0
    assert "sharing: 2 exact" in capsys.readouterr().out
    assert len((tmp_path / "results.jsonl").read_text().splitlines()) == 2


def test_the_sweep_notices_a_missing_refusal(monkeypatch, tmp_path):
    monkeypatch.setattr(capabilities, "_why_not_pack", lambda *_, **__: None)
    *_, report = sweep_type("qwen3_next", ["flag"], str(tmp_path))
    assert report.verdict() == "WRONG"
