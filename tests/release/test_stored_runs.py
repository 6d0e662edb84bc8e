"""Runs that release 0.1.0 wrote resume to the weights that it reached."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hf_attn import PackedTrainingArguments
from hf_attn.cli.main import main
from tests.short_runs import assert_same_weights

RELEASE = Path(__file__).parent / "0.1.0"
WRITTEN_IN = "/tmp/hf_attn_release"
RECIPES = ["lora", "full", "dpo"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_stored_run_resumes_to_the_weights_that_the_release_reached(recipe, tmp_path):
    copy = shutil.copytree(RELEASE, tmp_path / "release")
    run = copy / recipe
    for file in (run / "settings.yaml", *run.glob("*/adapter_config.json")):
        file.write_text(file.read_text().replace(WRITTEN_IN, str(copy)))
    state = run / "checkpoint-2/hf_attn_state.json"
    written = state.stat().st_mtime_ns

    assert main(["train", str(run / "settings.yaml"), "--resume_from_checkpoint", "last"]) == 0

    assert state.stat().st_mtime_ns == written  # A run that began anew would have saved it again.
    expected = load_file(RELEASE / f"{recipe}_final.safetensors")
    stored = load_file(next(run.glob("checkpoint-2/*model.safetensors")))
    assert max((stored[name] - weight).abs().max() for name, weight in expected.items()) > 1e-2
    assert_same_weights(load_file(next(run.glob("*model.safetensors"))), expected)


@pytest.mark.parametrize("recipe", RECIPES)
def test_stored_training_arguments_unpickle(recipe):
    args = torch.load(RELEASE / recipe / "checkpoint-2/training_args.bin", weights_only=False)
    assert type(args) is PackedTrainingArguments
    assert args.to_dict()["tokens_per_step"] == 100
