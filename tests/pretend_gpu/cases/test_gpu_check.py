"""`make gpu-check` is rehearsed at small sizes, so that a real GPU's time is not lost to a typo."""

import json
from unittest import mock

import pytest
import torch
import torch._inductor.compile_fx
from torch._dynamo.symbolic_convert import InstructionTranslator

from hf_attn import PackedTrainer
from hf_attn.checks.conformance import CASES, TOLERANCES, run_case
from tests.pretend_gpu.device import GPU
from tools import workloads
from tools.gpu_check import (
    expert_checks,
    image_checks,
    model_checks,
    small_model,
    speed_checks,
    trainer_checks,
)
from tools.roofline import modelled_seconds

CUDA = torch.device("cuda")
ONE_NARROW_LAYER = {"hidden_size": 64, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
SMALL = workloads.ModelShape(
    name="small", vocabulary=128, width=64, mlp_width=224, heads=4, kv_heads=1
)


@pytest.mark.parametrize(
    ("check", "sizes"),
    [
        (trainer_checks.lora_learns_and_resumes, {"steps": 4}),
        (trainer_checks.checkpointing_follows_eager, {}),
        (trainer_checks.a_step_is_redone_when_memory_runs_out, {"samples": 8}),
        (trainer_checks.a_step_never_waits, {}),
        (expert_checks.experts_follow_peft, {}),
        (image_checks.images_follow_eager, {}),
        (model_checks.a_long_sample_fits, {"shape": SMALL, "tokens": 128}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_check_passes_and_its_figures_can_be_reported(check, sizes):
    figures = check(CUDA, **sizes)
    assert json.loads(json.dumps(figures)) == figures


@pytest.fixture
def inductor(monkeypatch):
    """A mock that runs each graph as it is. The real one is slow, and `real_kernels` has it."""
    torch.compiler.reset()
    monkeypatch.setattr(small_model, "SMALL_QWEN2", small_model.SMALL_QWEN2 | ONE_NARROW_LAYER)
    compile_fx = mock.Mock(side_effect=lambda graph, *_, **__: graph)
    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", compile_fx)
    return compile_fx


def test_the_check_of_compiled_layers_passes(inductor):
    assert trainer_checks.compiled_layers_match(CUDA)["graphs"] == inductor.call_count > 0


def test_the_check_of_compiled_layers_fails_if_inductor_does(inductor):
    inductor.side_effect = RuntimeError("no compiler")
    with pytest.raises(AssertionError, match=r"Inductor failed.*no compiler"):
        trainer_checks.compiled_layers_match(CUDA)


def test_the_check_of_compiled_layers_fails_if_dynamo_does(inductor, monkeypatch):
    stock = InstructionTranslator.run

    def fail_once(translator):
        monkeypatch.setattr(InstructionTranslator, "run", stock)
        raise RuntimeError("cannot trace")

    monkeypatch.setattr(InstructionTranslator, "run", fail_once)
    with pytest.raises(AssertionError, match=r"Dynamo failed.*cannot trace"):
        trainer_checks.compiled_layers_match(CUDA)


def test_the_speed_check_races_the_trainers(model_folder):
    sizes = {"samples": 2, "max_length": 45, "max_tokens": 512, "rounds": 1}
    figures = speed_checks.training_speed(CUDA, model=model_folder, **sizes)
    assert len(figures["tokens a second"]) == 3


def test_a_real_gpu_would_be_modelled_as_the_pretend_one_is():
    with GPU.without_computing():
        forward = workloads.lora_layers(workloads.LLAMA_1B, 1, 2048)
        with speed_checks.LaunchCounter() as counter, GPU.recording() as recording:
            workloads.backward_from(forward())
    expected = modelled_seconds(recording.launches)
    assert modelled_seconds(counter.launches) == pytest.approx(expected, rel=0.02)


def test_the_conformance_suite_needs_no_float64_on_the_device():
    """Apple GPUs have none."""
    with GPU.recording() as recording:
        error = run_case(CASES["sinks"], "sdpa", CUDA, torch.float32)
    assert error < TOLERANCES[torch.float32]
    assert {launch.dtype for launch in recording.launches} & {torch.float32, torch.float64} == {
        torch.float32
    }


def test_the_check_for_waits_can_fail(monkeypatch):
    step = PackedTrainer.training_step
    monkeypatch.setattr(PackedTrainer, "training_step", lambda *x: (loss := step(*x)) * loss.item())
    with pytest.raises(AssertionError, match=f"waits for the device at {__file__}"):
        trainer_checks.a_step_never_waits(CUDA)
