"""Runs that earlier releases wrote resume to the weights that those releases reached."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from hf_attn import PackedTrainingArguments
from hf_attn.cli.main import main
from tests.short_runs import assert_same_weights, load

HERE = Path(__file__).parent
WRITTEN_IN = "/tmp/hf_attn_release"
RUNS = sorted(
    f"{file.parent.name}/{file.name.removesuffix('_final.safetensors')}"
    for file in HERE.glob("*/*_final.safetensors")
)


def copy_of(name, tmp_path):
    """The run, among the models and the data of its release, as if it had been written there."""
    release, run = name.split("/")
    copy = shutil.copytree(HERE / release, tmp_path / release)
    for file in (*copy.rglob("settings.yaml"), *copy.rglob("adapter_config.json")):
        file.write_text(file.read_text().replace(WRITTEN_IN, str(copy)))
    return copy / run


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_to_the_weights_that_the_release_reached(name, tmp_path):
    run = copy_of(name, tmp_path)
    state = run / "checkpoint-2/hf_attn_state.json"
    written = state.stat().st_mtime_ns

    assert main(["train", str(run / "settings.yaml"), "--resume_from_checkpoint", "last"]) == 0

    assert state.stat().st_mtime_ns == written  # A run that began anew would have saved it again.
    expected = load_file(HERE / f"{name}_final.safetensors")
    stored = load_file(next(run.glob("checkpoint-2/*model.safetensors")))
    assert max((stored[key] - weight).abs().max() for key, weight in expected.items()) > 1e-2
    if "tower_full" in name:  # The release left the tower out of its result.
        expected = load_file(run.parent / "qwen3_5/model.safetensors") | expected
    assert_same_weights(load_file(next(run.glob("*model.safetensors"))), expected)


def test_a_finished_run_is_used_extended_and_overwritten_as_one_of_today(tmp_path):
    run = copy_of("491dc98/sft", tmp_path)
    (run / "merged/notes.txt").write_text("mine")
    merged = load_file(run / "merged/model.safetensors")
    assert main(["merge", "--model", str(run), "--output_dir", str(tmp_path / "again")]) == 0
    assert_same_weights(load_file(tmp_path / "again/model.safetensors"), merged)

    train = ["train", str(run / "settings.yaml")]
    assert main([*train, "--resume_from_checkpoint", "last", "--max_steps", "3"]) == 0
    extended = load_file(run / "merged/model.safetensors")
    assert not all(torch.equal(extended[key], weight) for key, weight in merged.items())
    assert main([*train, "--overwrite", "--merge", "false", "--lora_rank", "0"]) == 0
    assert [file.name for file in (*run.glob("merged/*"), *run.rglob("adapter*"))] == ["notes.txt"]


def test_a_stored_adapter_of_the_text_only_class_merges_into_the_whole_model(tmp_path):
    checkpoint = copy_of("491dc98/tower_lora", tmp_path) / "checkpoint-2"
    assert main(["merge", "--model", str(checkpoint), "--output_dir", str(tmp_path / "m")]) == 0
    base = checkpoint.parents[1] / "qwen3_5"
    keys = [load_file(folder / "model.safetensors").keys() for folder in (base, tmp_path / "m")]
    assert keys[0] == keys[1]
    ids = torch.arange(3, 20)[None]
    expected = PeftModel.from_pretrained(load(base), checkpoint)(ids).logits
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "m")
    torch.testing.assert_close(merged(ids).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["dad9a72/lora", "491dc98/holdout"])
def test_stored_training_arguments_unpickle(name):
    args = torch.load(HERE / name / "checkpoint-2/training_args.bin", weights_only=False)
    assert type(args) is PackedTrainingArguments
    assert args.to_dict()["tokens_per_step"] == 100
