"""Runs that earlier releases wrote resume to the weights that those releases reached."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hf_attn import PackedTrainingArguments
from hf_attn.cli.main import main
from tests.short_runs import assert_same_weights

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
    assert_same_weights(load_file(next(run.glob("*model.safetensors"))), expected)


@pytest.mark.parametrize("name", ["dad9a72/lora", "491dc98/holdout"])
def test_stored_training_arguments_unpickle(name):
    args = torch.load(HERE / name / "checkpoint-2/training_args.bin", weights_only=False)
    assert type(args) is PackedTrainingArguments
    assert args.to_dict()["tokens_per_step"] == 100
