"""`hf-attn train` on a mixture: what it adapts by default, in full precision and in 4 bits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from hf_attn.cli.main import main
from tests.cli.support import write
from tests.experts.support import mixture
from tests.short_runs import assert_same_weights, load

FLAGS = "--model base --data data.jsonl --use_cpu --max_steps 2 --warmup_steps 0"


@pytest.fixture
def run(tokenizer, tmp_path, monkeypatch):
    def train(family, flags="", lora_config=None, recipe="moe"):
        if not Path("base").exists():
            mixture(family, eos_token_id=2).save_pretrained("base")
            tokenizer.save_pretrained("base")
        more = ["--lora_config", json.dumps(lora_config)] if lora_config else []
        return main(["train", recipe, *f"{FLAGS} --output_dir out {flags}".split(), *more])

    monkeypatch.chdir(tmp_path)
    letters = "".join(map(chr, range(48, 123)))
    write(tmp_path / "data.jsonl", [{"prompt": "q", "completion": letters[n::3]} for n in range(3)])
    return train


def changes():
    """What the adapter adds to each weight, as plain peft loads it."""
    tuned = PeftModel.from_pretrained(load("base"), "out").merge_and_unload().state_dict()
    return {name: tuned[name] - weight for name, weight in load("base").state_dict().items()}


# peft renames the first one's targets, and the routers of the others are linear layers.
@pytest.mark.parametrize("family", ["qwen2_moe", "phimoe", "llama4_text"])
def test_the_default_adapts_every_matrix_of_the_layers_but_the_routers(family, run, capsys):
    assert run(family) == 0
    for name, change in changes().items():
        is_router = name.split(".")[-2] in ("gate", "router", "shared_expert_gate")
        assert change.any() == ("layers" in name and change.ndim > 1 and not is_router), name
    said = "".join(capsys.readouterr())
    rank = 32 // load("base").config.num_experts_per_tok
    assert f"the experts, each with rank {rank}" in said and "the routers stay as they are" in said


def test_an_expert_has_a_share_of_the_rank_unless_it_is_given_one(run):
    assert run("qwen3_moe", lora_config={"rank_pattern": {"experts.down_proj": 4}}) == 0
    outer = PeftModel.from_pretrained(load("base"), "out").get_decoder().layers[0].mlp.experts
    found = {
        x.parameter_name: (x.r["default"], x.scaling["default"]) for x in (outer, outer.base_layer)
    }
    assert found == {"gate_up_proj": (32 // 2, 1.0), "down_proj": (4, 32 / 4)}


def test_generating_copies_no_experts(run, monkeypatch):
    assert run("qwen3_moe") == 0
    monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization")  # peft's way
    assert main("generate --model out --prompt q --max_new_tokens 2 --use_cpu".split()) == 0
    assert main("eval --model out --data data.jsonl --generate --max_new_tokens 2".split()) == 0


def test_layers_that_are_excluded_keep_their_experts_too(run):
    assert run("qwen3_moe", lora_config={"exclude_modules": r".*layers\.0\..*"}) == 0
    moved = [name for name, change in changes().items() if change.any()]
    assert all(".layers.1." in name for name in moved) and any("experts" in x for x in moved)


def test_what_peft_cannot_do_to_experts_is_refused_with_a_way_out(run, capsys):
    assert run("qwen3_moe", lora_config={"use_dora": True}) == 2
    assert '"target_parameters": []' in capsys.readouterr().err
    assert run("qwen3_moe", lora_config={"use_dora": True, "target_parameters": []}) == 0
    assert "the experts and the routers stay as they are" in "".join(capsys.readouterr())


def test_dropout_reaches_the_experts_also_after_resuming(run):
    def adapter(flags):
        assert run("qwen3_moe", f"--save_steps 1 --learning_rate 0.1 --optim sgd {flags}") == 0
        return load_file("out/adapter_model.safetensors")

    adapter("")
    plain = load_file("out/checkpoint-1/adapter_model.safetensors")
    unbroken = adapter("--lora_dropout 0.3 --overwrite")
    # In the first step every B is 0, so a layer's gradient changes only by its own dropout.
    dropped = load_file("out/checkpoint-1/adapter_model.safetensors")
    assert not any(torch.equal(x, plain[key]) for key, x in dropped.items() if "lora_B" in key)
    assert any(change.any() for change in changes().values())
    resumed = adapter("--lora_dropout 0.3 --resume_from_checkpoint out/checkpoint-1")
    assert_same_weights(resumed, unbroken)


def test_dropout_holds_for_a_saved_adapter_too(run):
    assert run("qwen3_moe", "--output_dir first") == 0
    for rate in (0, 0.3):
        flags = f"--adapter first --lora_dropout {rate} --output_dir {rate} --max_steps 1"
        assert run("qwen3_moe", flags, recipe="lora") == 0
    plain, dropped = (load_file(f"{rate}/adapter_model.safetensors") for rate in (0, 0.3))
    assert not any(torch.equal(x, plain[key]) for key, x in dropped.items())


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("qwen3_moe", "--expert_parallel 2", "needs a multiple of that many processes"),
        ("qwen3_moe", "--expert_parallel 0", "must be an integer, 1 or more"),
        ("qwen3_moe", "--expert_parallel 2 --load_in_4bit", "4-bit weights cannot be sharded"),
        ("llama", "--expert_parallel 2", "has no experts"),
    ],
)
def test_experts_that_cannot_be_spread_are_refused(family, flags, message, run, capsys):
    assert run(family, flags) == 2
    assert message in capsys.readouterr().err


def test_4_bit_experts(run):
    """In a process of its own, since peft and transformers look for bitsandbytes only once."""
    assert run("qwen3_moe", "--max_steps 1") == 0
    root = Path(__file__).parents[2]
    path = os.pathsep.join([f"{sys.prefix}/side/qlora", str(root), os.getenv("PYTHONPATH", "")])
    command = [sys.executable, "-m", "tests.experts.four_bits", *FLAGS.split()]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
