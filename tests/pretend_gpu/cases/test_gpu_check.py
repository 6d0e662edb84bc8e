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
NARROW_LAYERS = {"hidden_size": 64, "num_hidden_layers": 3, "layer_types": 3 * ["full_attention"]}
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
        (trainer_checks.an_episode_on_a_hybrid_follows_eager, {"turns": 2}),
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
    monkeypatch.setattr(small_model, "SMALL_QWEN2", small_model.SMALL_QWEN2 | NARROW_LAYERS)
    compile_fx = mock.Mock(side_effect=lambda graph, *_, **__: graph)
    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", compile_fx)
    return compile_fx


def test_the_check_of_compiled_layers_passes_on_one_graph(inductor):
    """Although under LoRA the first layer's input needs no gradient."""
    assert trainer_checks.compiled_layers_match(CUDA)["graphs"] == inductor.call_count == 1


def test_the_check_of_compiled_layers_fails_if_inductor_does(inductor):
    inductor.side_effect = RuntimeError("no compiler")
    with pytest.raises(AssertionError, match=r"Inductor failed.*no compiler"):
        trainer_checks.compiled_layers_match(CUDA)


@pytest.mark.parametrize("message", ["Dynamo failed.*cannot trace", "nothing was compiled"])
def test_the_checks_of_compiled_code_fail_if_dynamo_does_or_never_runs(message, monkeypatch):
    monkeypatch.setattr(
        InstructionTranslator, "run", mock.Mock(side_effect=OSError("cannot trace"))
    )
    with (
        torch._dynamo.config.patch(suppress_errors=True),
        pytest.raises(AssertionError, match=message),
        trainer_checks.compiling_must_succeed(),
    ):
        torch.compile(lambda x: x + 1, backend="eager", disable="nothing" in message)(torch.ones(1))


def test_the_speed_check_races_the_trainers(model_folder):
    sizes = {"samples": 2, "max_length": 45, "max_tokens": 512, "rounds": 1}
    figures = speed_checks.training_speed(CUDA, model=model_folder, **sizes)
    assert len(figures["tokens a second"]) == 4 and figures["share of an H100's peak"] > 0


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


def test_a_check_fails_if_its_subject_does_nothing(monkeypatch):
    monkeypatch.setattr(expert_checks, "patch", lambda model: model)
    with pytest.raises(AssertionError, match="left the experts to peft"):
        expert_checks.experts_follow_peft(CUDA)
    monkeypatch.setattr(model_checks, "offload_above", lambda *_: None)
    with pytest.raises(AssertionError, match="has left the device"):
        model_checks.a_long_sample_fits(CUDA, SMALL, 32)
