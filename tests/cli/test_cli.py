import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hf_attn import PackedTrainer, load_samples
from hf_attn.checks.tiny import random_model
from hf_attn.cli.main import main
from hf_attn.runs import recipes
from tests.cli.support import LOSSES, STEADY, parsed, with_data, write
from tests.helpers import tiny_config
from tests.images.support import checkpoint
from tests.short_runs import assert_same_weights, load, mean_loss, weights

ROOT = Path(__file__).parents[2]


def test_train_leaves_an_adapter_with_the_loss_it_printed(
    given, tmp_path, model_folder, tokenizer, capsys
):
    assert main(["train", *given, "--num_train_epochs", "3", "--merge"]) == 0
    printed = capsys.readouterr().out
    assert "attention backend: sdpa" in printed
    assert re.search(r"[1-9][\d,]* tokens per second", printed)
    count, kind, before, after = re.search(LOSSES, printed).groups()
    assert (count, kind) == ("12", "training") and float(after) < float(before)
    rows = load_samples(tmp_path / "data.jsonl", tokenizer)
    adapted = PeftModel.from_pretrained(load(model_folder), tmp_path / "out")
    for model in (adapted, AutoModelForCausalLM.from_pretrained(tmp_path / "out/merged")):
        assert mean_loss(model, rows).item() == pytest.approx(float(after), abs=1e-4)


@pytest.mark.parametrize("recipe", sorted(recipes.built_in().keys() - {"quickstart", "qlora"}))
def test_every_recipe_lowers_the_held_out_loss(recipe, given, tmp_path, capsys):
    assert parsed([recipe, *given])[1].tokens_per_step
    flags = ["--holdout", "2", "--eval_strategy", "epoch", *STEADY]
    if recipe == "dpo":
        rows = [{"prompt": f"say {n}", "chosen": "yes", "rejected": "no"} for n in range(12)]
        given = with_data(given, write(tmp_path / "pairs.jsonl", rows))
    if recipe == "pretrain":
        rows = [{"text": "yes and no " * n} for n in range(24, 30)]
        given = with_data(given, write(tmp_path / "texts.jsonl", rows))
    assert main(["train", recipe, *given, *flags]) == 0
    _, kind, before, after = re.search(LOSSES, capsys.readouterr().out).groups()
    assert kind == "held-out" and float(after) < float(before)


def test_the_qlora_recipe_on_real_4_bit_weights(given, model_folder, tmp_path):
    script = f"""
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from hf_attn.cli.main import main
from tests.cli.support import skip_what_is_slow
skip_what_is_slow()
settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
packed = AutoModelForCausalLM.from_pretrained({model_folder!r}, quantization_config=settings)
packed.save_pretrained("packed")
assert main(["train", "qlora", *{[*given, *STEADY]}, "--merge"]) == 0
assert main("eval --model out/merged --data data.jsonl --load_in_4bit".split()) == 0
assert main("merge --model packed --adapter out --output_dir dequantised".split()) == 0
short = ["train", "qlora", *{given}, "--max_steps", "1", "--output_dir", "other"]
assert main([*short, "--lora_modules_to_save", "down_proj"]) == 2
assert main([*short, "--model", {checkpoint("gemma3")!r}]) == 0  # which has a vision tower
transposed = AutoModelForCausalLM.from_pretrained("gpt2", quantization_config=settings)
transposed.save_pretrained("gpt2")
assert main([*short, "--model", "gpt2", "--output_dir", "third", "--merge"]) == 0
"""
    shutil.copytree(model_folder, tmp_path / "gpt2")
    random_model(tiny_config("gpt2"), "eager").save_pretrained(tmp_path / "gpt2")
    shutil.copytree(model_folder, tmp_path / "packed")
    path = os.pathsep.join([f"{sys.prefix}/side/qlora", str(ROOT)])
    environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", script]
    printed = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)
    *_, before, after = re.search(LOSSES, printed).groups()
    assert float(after) < float(before)
    assert float(re.search(r"^loss: (.*)", printed, re.M)[1]) < float(before)
    assert "quantization_config" not in (tmp_path / "dequantised/config.json").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_checkpoint_that_the_saved_settings_resume(
    number, given, tmp_path, monkeypatch, capsys
):
    flags, stock = ["train", "full", *given, *STEADY], PackedTrainer.training_step
    assert main([*flags, "--output_dir", str(tmp_path / "unbroken")]) == 0

    def interrupted(self, *others):
        if self.state.global_step == 2:
            signal.raise_signal(number)
        return stock(self, *others)

    with monkeypatch.context() as during:
        during.setattr(PackedTrainer, "training_step", interrupted)
        assert main(flags) == 130
    assert [folder.name for folder in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-3"]
    again = re.search(r"To go on: hf-attn (.*)", capsys.readouterr().out)[1].split()
    assert main([*again, "--learning_rate", "0.5"]) == 2
    assert "learning_rate was 0.005 and is now 0.5" in capsys.readouterr().err
    assert main(again) == 0
    assert_same_weights(weights(load(tmp_path / "out")), weights(load(tmp_path / "unbroken")))


def test_an_earlier_run_goes_only_when_asked_and_once_training_starts(given, tmp_path, capsys):
    assert main(["train", *given, "--max_steps", "3"]) == 0
    (tmp_path / "out/notes.txt").write_text("mine")
    files = sorted((tmp_path / "out").rglob("*"))
    assert main(["train", *given]) == 2 and "is not empty" in capsys.readouterr().err
    assert main(["train", *given, "--overwrite", "--max_length", "5"]) == 2
    assert sorted((tmp_path / "out").rglob("*")) == files
    assert main(["train", *given, "--overwrite", "--lora_rank", "0", "--max_steps", "1"]) == 0
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert "notes.txt" in names and not names & {"checkpoint-3", "adapter_config.json"}


def test_streaming_other_columns_and_another_template(given, tmp_path, capsys):
    data = write(tmp_path / "mine.jsonl", [{"q": f"say {n}", "a": "yes"} for n in range(9)])
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    (tmp_path / "chat.jinja").write_text(template)
    flags = "--columns prompt=q completion=a --streaming --max_steps 3 --holdout 2"
    given = with_data(given, data)
    assert main(["train", *given, *flags.split(), "--chat_template", f"{tmp_path}/chat.jinja"]) == 0
    assert "loss on 2 held-out samples" in capsys.readouterr().out
    assert (tmp_path / "out/chat_template.jinja").read_text() == template


@pytest.mark.parametrize("rank", ["0", "4"])
def test_text_trains_only_the_decoder_of_a_vision_model(rank, given, tokenizer, tmp_path):
    random_model(tiny_config("gemma3"), "sdpa").save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    flags = ["--model", str(tmp_path / "model"), "--lora_rank", rank, "--max_steps", "1"]
    assert main(["train", *given, *flags]) == 0
    names = json.loads((tmp_path / "out/checkpoint-1/hf_attn_state.json").read_text())["optimized"]
    assert names and all("language_model" in name or "lm_head" in name for name in names)


def test_dpo_starts_at_its_reference_despite_dropout(given, tokenizer, tmp_path):
    random_model(tiny_config("llama", attention_dropout=0.5), "sdpa").save_pretrained(
        tmp_path / "m"
    )
    tokenizer.save_pretrained(tmp_path / "m")
    data = write(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "yes", "rejected": "no"}])
    flags = ["--model", str(tmp_path / "m"), "--logging_steps", "1"]
    assert main(["train", "dpo", *with_data(given, data), *flags]) == 0
    state = json.loads((tmp_path / "out/checkpoint-1/trainer_state.json").read_text())
    assert state["log_history"][0]["loss"] == pytest.approx(math.log(2))


def test_a_group_is_held_out_whole(given, capsys):
    assert main(["train", *given, "--group_column", "topic", "--holdout", "4"]) == 0
    assert "loss on 6 held-out samples" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.jsonl", "missing.jsonl"),
        ("--data {tmp}/long.jsonl", "long.jsonl, line 1 (301 tokens)"),
        ("--output_dir {tmp}", "is not empty"),
        ("--holdout 12", "nothing to train on"),
        ("--eval_strategy epoch", "add --holdout"),
        ("--lora_rank -1", "cannot be negative"),
        ("--lora_rank 0 --merge", "needs an adapter"),
        ("--model=", "--model is required"),
        ("--max_token 5", "Did you mean --max_tokens"),
        ("--columns q", "pairs such as"),
        ("--streaming", "add --max_steps"),
        ("--model ./nowhere", "is not a folder"),
        ("--num_train_epochs 0", "must be positive"),
        ("--lr_scheduler_type warmup_stable_decay", "num_decay_steps"),
        ("--metric_for_best_model accuracy", "can only be loss"),
        ("--streaming --max_steps 1 --holdout 2 --group_column topic", "whole groups"),
        ("--resume_from_checkpoint last", "cannot resume"),
        ("--do_train false", "--do_train"),
        ("--save_strategy best", "would never save"),
        ("--max_steps many", "invalid int value: 'many'"),
        ("--learning_rate -1", "learning rate"),
        ("--max_steps 0", "would train whole epochs"),
        ("--fsdp full_shard", "use --shard"),
        ("--torch_compile_backend fast", "not a valid DynamoBackend"),
        ("--lora_rank 1000000000", "at most 4096"),
        ("--simpo_beta 1", "needs --objective simpo"),
        ("--seed -1", "--seed must be"),
        ("--lora_dropout 1", "--lora_dropout must be"),
        ('--lora_config {{"use_dore":true}}', "Did you mean use_dora"),
        ('--lora_config {{"r":4}}', "use --lora_rank"),
        ("--lora_config use_dora", "expected JSON"),
        ("--adapter {tmp}", "cannot read the adapter"),
        ("--model {tmp}", "cannot load the"),
        ("--output_dir {tmp}/data.jsonl/out", "cannot write to"),
        ("--eval_data {tmp}/long.jsonl", "long.jsonl, line 1 (301 tokens)"),
    ],
)
def test_a_mistake_gives_a_short_message_before_the_model_loads(
    flags, message, given, tmp_path, capsys, monkeypatch
):
    monkeypatch.delattr("hf_attn.runs.finetuning.load_trainable")
    write(tmp_path / "long.jsonl", [{"text": "x" * 300}])
    assert main(["train", *given, *flags.format(tmp=tmp_path).split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_inspect_reports_what_will_be_learnt(model_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(AutoModelForCausalLM.__mro__[1], "from_pretrained")
    rows = [
        {"input_ids": [40, 41, 42, 43, 50 + n], "labels": [-100] * 4 + [50 + n]} for n in range(4)
    ]
    rows += [
        {"input_ids": [9] * 20, "labels": [9] * 20},
        {"input_ids": [7, 8], "labels": [-100] * 2},
    ]
    data = write(tmp_path / "data.jsonl", rows)
    command = f"inspect --model {model_folder} --data {data} --max_length 16 --tokens_per_step 20"
    assert main([*command.split(), "--ranks", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["rows"], report["tokens"], report["targets"]) == (6, 42, 4 + 19)
    assert (report["too_long"], report["without_target"]) == (
        [f"{data}, line 5"],
        [f"{data}, line 6"],
    )
    assert [row["samples"] for row in report["histogram"]] == [1, 0, 4, 0, 1]
    expected = {"steps_per_epoch": 1, "imbalance": 0, "shared_tokens": 8, "lost_tokens": 22}
    assert expected.items() <= report["plan"].items()
    assert main(command.split()) == 0
    assert "FGHI[[P]]" in capsys.readouterr().out


def test_the_quickstart_runs_from_a_wheel_outside_the_checkout(tmp_path, model_folder):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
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
    assert {
        path.name
        for path in site.iterdir()
        if not path.match("*[.-]info") and path.name != "__pycache__"
    } == {
        "hf_attn",
        "hf_attn_help.py",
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


def test_inspect_estimates_what_fits_a_gpu_from_the_config_alone(
    given, tokenizer, tmp_path, capsys
):
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    AutoConfig.for_model("llama", **sizes).save_pretrained(tmp_path / "8b")
    tokenizer.save_pretrained(tmp_path / "8b")
    command = ["inspect", *given, "--model", str(tmp_path / "8b"), "--tokens_per_step", "32768"]
    assert main([*command, "--gpu_memory", "24", "--ranks", "16", "--json"]) == 0
    rows = {row["recipe"]: row for row in json.loads(capsys.readouterr().out)["gpu_memory"]}
    ends, layers, adapter = 1.0507e9, 6.9793e9, 41.94e6  # parameters of Llama 3 8B, and of rank 16
    trained = 20 * adapter  # with its gradient, AdamW's two moments and DDP's bucket
    weights = {"lora": 2 * (ends + layers) + trained, "qlora": 2 * ends + layers / 2 + trained}
    for name, size in weights.items():
        assert rows[name]["weights_gib"] == pytest.approx(size / 2**30, rel=0.02)
        assert rows[name]["weights_gib"] < rows[name]["peak_gib"] < 24
    assert [row["fits"] for row in rows.values()] == [True, True, False, True]
    assert rows["full"]["weights_gib"] > 16 * (ends + layers) / 2**30


def test_the_estimate_counts_a_vision_towers_weights(given, tokenizer, tmp_path, capsys):
    tokenizer.save_pretrained(tmp_path)
    command = ["inspect", *given, "--model", str(tmp_path), "--gpu_memory"]

    def estimate(width):
        config = tiny_config("gemma3")
        config.vision_config.intermediate_size = width
        config.save_pretrained(tmp_path)
        assert main([*command, "1", "--json"]) == 0
        rows = json.loads(capsys.readouterr().out)["gpu_memory"]
        size = AutoModel.from_config(config.vision_config).num_parameters()
        return size, torch.tensor([row["weights_gib"] * 2**30 for row in rows])

    (few, small), (many, large) = estimate(64), estimate(4096)
    # The frozen tower is in bf16, in 4 bits, and in fp32 with autocast's copy.
    assert ((large - small) / (many - few)).tolist() == pytest.approx([2, 0.5, 6], abs=0.05)
    for memory, verdict in {"1": "fits", "0.001": "does not fit"}.items():
        assert main([*command, memory]) == 0
        assert re.search(
            rf"estimate for one GPU of {memory} GiB.*\n  lora: {verdict}", capsys.readouterr().out
        )


def test_the_estimate_takes_an_adapter_with_added_tokens(run):
    assert run("--max_steps 1 --add_tokens <go> --save_strategy no") == 0
    assert main("inspect --adapter out --data data.jsonl --gpu_memory 1".split()) == 0


def test_a_first_users_slips_are_told_in_plain_words(run, model_folder, monkeypatch, capsys):
    def said(line, status):
        capsys.readouterr()
        assert main(line.split()) == status
        return capsys.readouterr()[bool(status)]

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert run("--max_steps 2 --save_steps 1 --columns prompt=prompt") == 0
    shutil.rmtree("out/checkpoint-2")
    for name in ("adapter_config.json", "adapter_model.safetensors", "hf_attn_result.json"):
        Path("out", name).rename(name)
    unfinished = said("eval --model out --data data.jsonl", 2)
    assert "unfinished" in unfinished and unfinished.endswith("out/checkpoint-1.\n")
    assert "error: there is no folder out/typo" in said("generate --model out/typo", 2)
    assert "Did you mean --learning_rate?" in said("train --lr 1e-4", 2)
    Path("hf_attn_result.json").rename("out/hf_attn_result.json")
    resumed = said(re.search("hf-attn (train .*)", unfinished)[1], 0)
    assert "resuming after step 1 of 2" in resumed and "computed since resuming" in resumed
    assert "the result gives the trained model's logits" in resumed

    write(Path("p.jsonl"), [{"prompt": f"q{n}", "chosen": "a", "rejected": "b"} for n in range(4)])
    shown = said(f"inspect dpo --model {model_folder} --data p.jsonl --holdout 1", 0)
    assert shown.startswith("3 rows (6 samples)") and "not counted above: 1" in shown
    assert "in the first step," in shown
