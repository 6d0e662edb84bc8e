"""A launch on two ranks is one run."""

import json
import re
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from hf_attn.cli.main import main
from hf_attn.runs import result
from tests.cli.support import LOSSES, STEADY
from tests.short_runs import assert_same_weights, load, torchrun, weights


def test_commands_on_two_ranks_do_what_they_do_on_one(given, run, capsys):
    flags = " ".join([*given, *STEADY, "--max_tokens 40 --max_steps 2"])
    commands = {
        "sharded": f"train fsdp {flags} --output_dir sharded",
        "adapter": f"train {flags} --output_dir adapter --adapter out --shard",
        "eval": "eval --model out --data data.jsonl --json --max_tokens 70",
        "busy": f"train {flags} --output_dir busy",
        "nan": f"train {flags} --output_dir nan --learning_rate 1e25 --max_steps 8",
        "bf16": f"train fsdp {flags} --bf16 --save_on_each_node",
        "whole": f"train full {flags} --save_on_each_node",
    }
    assert run() == 0
    with FileLock(f"busy/{result.TEMPORARY}lock"):
        ended = torchrun(2, "tests.cli.ranks", Path.cwd(), *commands.values())
    assert ended.returncode == 0, ended.stderr
    first, second = (
        dict(zip(commands, json.loads(Path(f"rank{n}.json").read_text()), strict=True))
        for n in range(2)
    )
    for seen in (first, second):
        assert [status for status, _, _ in seen.values()] == [0, 0, 0, 2, 1, 0, 0], seen
        assert "busy is in use" in seen["busy"][2] and "NaN or infinite" in seen["nan"][2]
    assert not any(printed for _, printed, _ in second.values())
    [kept] = Path("nan").rglob("*.safetensors")
    assert all(weight.isfinite().all() for weight in load_file(kept).values())

    assert json.loads(next(Path().glob("sharded/*/hf_attn_state.json")).read_text())["sharded"]
    assert main(f"train full {flags} --output_dir one".split()) == 0
    assert_same_weights(weights(load("sharded")), weights(load("one")))
    assert_same_weights(weights(load("node1/6")), weights(load("one")))
    files = [file.relative_to("node0") for file in Path("node0").rglob("*.safetensors")]
    assert len(files) == 4  # two results, each with a checkpoint
    assert all(Path("node0", x).read_bytes() == Path("node1", x).read_bytes() for x in files)
    exact, rounded = (float(re.search(LOSSES, first[x][1])[4]) for x in ("sharded", "bf16"))
    assert rounded == pytest.approx(exact, abs=0.1) and load("node1/5").dtype == torch.float32
    assert main(f"{commands['adapter']} --output_dir alone".split()) == 0
    assert_same_weights(
        *(load_file(f"{x}/adapter_model.safetensors") for x in ("adapter", "alone"))
    )
    capsys.readouterr()
    assert main(commands["eval"].split()) == 0
    assert json.loads(first["eval"][1]) == pytest.approx(json.loads(capsys.readouterr().out))
