import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from hf_attn.checks.tiny import random_model
from hf_attn.cli.main import main
from hf_attn.cli.settings import parse
from hf_attn.data.records import read_records
from hf_attn.data.samples import to_sample
from tests.helpers import tiny_config

ROOT = Path(__file__).parents[1]
LOSSES = r"loss on (\d+) (\S+) samples: (\S+) before, (\S+) after"


@pytest.fixture
def train(tmp_path, model_folder):
    """The arguments of a short run on a file of all three shapes."""
    rows = [{"prompt": f"say {n}", "completion": "yes " * (n % 3 + 1)} for n in range(10)]
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "yes"}]
    rows += [{"text": "yes yes"}, {"messages": messages}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    paths = ["--data", str(tmp_path / "data.jsonl"), "--output_dir", str(tmp_path / "out")]
    return ["train", "--model", model_folder, *paths, "--learning_rate", "5e-3", "--use_cpu"]


def test_train_leaves_an_adapter_with_the_loss_it_printed(
    train, tmp_path, model_folder, tokenizer, capsys
):
    assert main([*train, "--num_train_epochs", "3"]) == 0
    printed = capsys.readouterr().out
    assert "attention backend: sdpa" in printed and re.search(
        r"[1-9][\d,]* tokens per second", printed
    )
    count, kind, before, after = re.search(LOSSES, printed).groups()
    assert (count, kind) == ("12", "training") and float(after) < float(before)
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model_folder), tmp_path / "out"
    )
    total = targets = 0
    for record in read_records(tmp_path / "data.jsonl"):
        sample = {key: torch.tensor([ids]) for key, ids in to_sample(record, tokenizer).items()}
        total += model(**sample, num_items_in_batch=1).loss.item()
        targets += (sample["labels"][0, 1:] != -100).sum().item()
    assert total / targets == pytest.approx(float(after), abs=1e-4)


def test_full_training_with_evaluation_and_resuming(train, tmp_path, capsys):
    flags = "--lora_rank 0 --holdout 4 --eval_strategy epoch --save_steps 1"
    flags += " --per_device_train_batch_size 4"
    assert main([*train, *flags.split()]) == 0
    first = re.search(LOSSES, capsys.readouterr().out).groups()
    assert first[:2] == ("4", "held-out") and (tmp_path / "out/model.safetensors").exists()
    assert (
        main(
            [*train, *flags.split(), "--resume_from_checkpoint", str(tmp_path / "out/checkpoint-1")]
        )
        == 0
    )
    assert re.search(LOSSES, capsys.readouterr().out).groups() == first


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.jsonl", "missing.jsonl is not a file"),
        ("--data {tmp}/long.jsonl", "line 1: 301 tokens do not fit the model's context of 256"),
        ("--output_dir {tmp}", "is not empty"),
        ("--holdout 12", "nothing to train on"),
        ("--eval_strategy epoch", "add --holdout"),
        ("--lora_rank -1", "cannot be negative"),
        ("--model=", "--model is required"),
    ],
)
def test_a_mistake_gives_a_short_message(flags, message, train, tmp_path, capsys):
    (tmp_path / "long.jsonl").write_text(json.dumps({"text": "x" * 300}))
    assert main([*train, *flags.format(tmp=tmp_path).split()]) == 2
    assert message in capsys.readouterr().err


def test_flags_override_a_recipe_which_overrides_the_defaults(tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        "model: m\ndata: d\noutput_dir: o\nlearning_rate: 3e-4\nsave_strategy: no\nseed: 1"
    )
    run, arguments = parse([str(recipe), "--seed", "2"])
    assert (run.model, run.lora_rank) == ("m", 16)
    assert (arguments.learning_rate, arguments.save_strategy, arguments.seed) == (3e-4, "no", 2)
    recipe.write_text("lerning_rate: 1")
    with pytest.raises(ValueError, match="Did you mean learning_rate"):
        parse([str(recipe)])


def test_the_quickstart_runs_from_a_wheel_outside_the_checkout(tmp_path, model_folder):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    install = [
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        source,
    ]
    subprocess.run([sys.executable, "-m", *install], check=True)
    wanted = {path.relative_to(ROOT) for path in (ROOT / "hf_attn").rglob("*.py")}
    assert wanted | {Path("hf_attn/py.typed")} <= {
        path.relative_to(site) for path in site.rglob("*")
    }
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "hf_attn",
        "bin",
    }
    model = shutil.copytree(model_folder, tmp_path / "model")
    AutoConfig.from_pretrained(model, max_position_embeddings=1024).save_pretrained(model)
    command = [site / "bin/hf-attn", "train", "quickstart", "--model", model, "--max_steps", "4"]
    environment = {**os.environ, "PYTHONPATH": str(site)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    _, kind, before, after = re.search(LOSSES, result.stdout).groups()
    assert kind == "held-out" and float(after) < float(before)


@pytest.mark.parametrize("flags", [[], ["--tiny"]])
def test_check_passes_us_and_fails_stock_sdpa(flags, model_folder, capsys):
    assert main(["check", model_folder, *flags]) == 0
    assert capsys.readouterr().out.count("exact") == 5
    assert main(["check", model_folder, *flags, "--attn", "sdpa"]) == 1
    (wrong,) = [line for line in capsys.readouterr().out.splitlines() if "WRONG" in line]
    assert "cache on" in wrong


def test_check_shrinks_a_70b_model_of_which_only_the_configuration_is_there(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    config = AutoConfig.for_model("llama", num_attention_heads=64, num_key_value_heads=8, **sizes)
    config.save_pretrained(tmp_path)
    assert main(["check", str(tmp_path), "--tiny"]) == 0


@pytest.mark.parametrize(
    "example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem
)
def test_an_example_runs_on_four_samples_a_step(example, model_folder, tmp_path):
    command = [sys.executable, example, model_folder, tmp_path]
    assert "EXTEND: 4 prefills" in subprocess.check_output(command, text=True)


def test_check_does_not_pass_a_backend_that_cannot_run(model_folder, monkeypatch):
    monkeypatch.setenv("HF_ATTN_BACKEND", "xformers")
    assert main(["check", model_folder]) == 1


@pytest.mark.parametrize(("family", "status"), [("qwen3_next", 0), ("jamba", 2)])
def test_train_packs_recurrent_models_or_names_the_flag(
    family, status, train, tokenizer, tmp_path, capsys
):
    random_model(tiny_config(family), "eager").save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    assert main([*train, "--model", str(tmp_path / "model")]) == status
    assert ("--per_device_train_batch_size" in capsys.readouterr().err) == bool(status)
