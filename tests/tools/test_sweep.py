import os
import signal

from tools.sweep import ways
from tools.sweep.__main__ import main


def test_a_crash_or_a_leak_is_reported_and_the_sweep_goes_on(monkeypatch, capsys):
    def killed(load, expected):
        os.kill(os.getpid(), signal.SIGKILL)

    def leaky(load, expected):
        return ways.compare(lambda: load("sdpa"), ways.FLAG_CASES, expected)

    monkeypatch.setitem(ways.WAYS, "flag", leaky)
    monkeypatch.setitem(ways.WAYS, "patch", killed)
    assert main(["llama", "qwen3", "--ways", "flag", "patch"]) == 1
    printed = capsys.readouterr().out
    assert "flag: 2 WRONG\npatch: 2 FAILED" in printed
    assert "patch, its process died: FAILED: Killed" in printed
