"""The layer, experts, the loss and flex attention fit the card, and follow eager code."""

import json
import warnings
from contextlib import contextmanager
from functools import partialmethod
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState
from torch import nn
from torch._inductor.async_compile import AsyncCompile
from torch.amp import GradScaler

from hf_attn import AttentionConfig, neighborhood_attention
from hf_attn.attention.backends import flex
from hf_attn.checks.conformance import TOLERANCES, Case, relative_error, run_case
from hf_attn.cli import doctor
from hf_attn.loss.chunked import Logits, summed_loss
from tests.pretend_gpu import triton_driver
from tests.pretend_gpu.device import GPU
from tools.gpu_check import small_model
from tools.gpu_check.expert_checks import experts_gradient
from tools.gpu_check.kernel_checks import GRID_PACKS, worst_grid_error
from tools.gpu_check.trainer_checks import train_steps

CUDA = torch.device("cuda")
HALF = small_model.half_precision(CUDA)
AMP = "bf16" if torch.bfloat16 == HALF else "fp16"
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
SOFTCAP = AttentionConfig(softcap=1.5)
needs_flex = pytest.mark.skipif(GPU.card.capability < (8, 0), reason="flex needs Ampere or later")


@pytest.fixture(autouse=True)
def nothing_compiled_yet(monkeypatch):
    torch.compiler.reset()
    AcceleratorState._reset_state(reset_partial_state=True)
    monkeypatch.setattr(flex, "_failures", [])


@contextmanager
def on_triton_kernels():
    """Fails unless kernels for this card ran, none needed a C++ compiler, and nothing fell back."""
    triton_driver.RUNS.clear()
    stock = AsyncCompile.cpp_pybinding
    with (
        warnings.catch_warnings(record=True) as raised,
        mock.patch.object(AsyncCompile, "cpp_pybinding", autospec=True, side_effect=stock) as cpp,
    ):
        warnings.simplefilter("always")
        yield triton_driver.RUNS
    messages = [str(warning.message) for warning in raised]
    assert [text for text in messages if "uncompiled" in text or "to compile" in text] == []
    assert {divmod(run.sm, 10) for run in triton_driver.RUNS} == {GPU.card.capability}
    assert not cpp.called


@pytest.mark.parametrize(
    ("lora", "sizes", "settings"),
    [
        pytest.param(True, ONE_LAYER, {}, id="quick: LoRA in fp32"),
        pytest.param(True, {}, {AMP: True, "share_prefixes": True}, id="half, shared prefixes"),
        pytest.param(False, ONE_LAYER, {"gradient_checkpointing": True}, id="all, checkpointed"),
    ],
)
def test_a_step_of_compiled_layers_follows_each_sample_alone(lora, sizes, settings, monkeypatch):
    # At the usual first scale, fp16 may overflow, which would skip the step.
    monkeypatch.setattr(GradScaler, "__init__", partialmethod(GradScaler.__init__, init_scale=64.0))
    samples = small_model.random_samples(0, [9, 2, 5], common=3)
    eager, model = (
        small_model.load_model(attention, CUDA, lora=lora, hidden_size=64, **sizes)
        for attention in ("eager", "sdpa")
    )
    expected = small_model.gradient(eager, small_model.loss_alone(eager, samples))
    with on_triton_kernels() as runs:
        result, _ = train_steps(model, samples, torch_compile=True, **settings)
    assert len({run.name for run in runs}) > 5  # The loss alone would have one.
    tolerance = small_model.HALF_TOLERANCE if AMP in settings else 1e-4
    assert small_model.distance(result, expected) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["fp32", "quick: half precision"])
def test_compiled_experts_follow_peft(dtype):
    expected = experts_gradient(CUDA, torch.float32, routed=False)
    with on_triton_kernels():
        result = experts_gradient(CUDA, dtype, compiled=True)
    tolerance = small_model.HALF_TOLERANCE if dtype == HALF else 1e-4
    assert small_model.distance(result, expected) < tolerance


@pytest.mark.parametrize(
    ("dtype", "scale", "softcap", "bias"),
    [
        pytest.param(HALF, 1.0, 3.0, False, id="quick: half precision, softcap"),
        pytest.param(torch.float32, 0.5, None, True, id="fp32, scale and bias"),
    ],
)
def test_the_compiled_loss_equals_cross_entropy(dtype, scale, softcap, bias):
    head = nn.Linear(16, 77, bias=bias).to(CUDA, dtype)
    hidden = (3 * torch.randn(11, 16)).to(CUDA, dtype).requires_grad_()
    labels, leaves = torch.randint(77, (11,)).to(CUDA), [hidden, *head.parameters()]
    logits = F.linear(*(leaf.double() for leaf in leaves)) * scale
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    expected = F.cross_entropy(logits, labels, reduction="sum")
    head.compile()
    with on_triton_kernels():
        loss = summed_loss(
            head, hidden, labels, Logits(vocabulary=77, scale=scale, softcap=softcap)
        )
        results = loss, *torch.autograd.grad(loss, leaves)
    for pair in zip(results, (expected, *torch.autograd.grad(expected, leaves)), strict=True):
        assert relative_error(*pair) < TOLERANCES[dtype]


@needs_flex
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        pytest.param(
            Case(lengths=(20, 7), head_dims=(256, 256), config=SOFTCAP),
            torch.bfloat16,
            id="quick: Gemma 2's heads of 256",
        ),
        pytest.param(Case(head_dims=(160, 160), config=SOFTCAP), torch.float16, id="160 in fp16"),
        pytest.param(Case(head_dims=(128, 128), config=SOFTCAP), torch.float32, id="128 in fp32"),
        pytest.param(
            Case(lengths=(2, 30), kv_lengths=(5, 141), config=SOFTCAP, sinks=True),
            torch.bfloat16,
            id="sinks, which need the log-sum-exp, and more keys",
        ),
    ],
)
def test_flex_attention_equals_float64(case, dtype):
    with on_triton_kernels() as runs:
        assert run_case(case, "flex", CUDA, dtype) < TOLERANCES[dtype]
    assert len({run.name for run in runs if run.name.startswith("triton_tem")}) >= 2


@needs_flex
def test_quick_doctor_tries_flex_although_it_serves_only_a_softcap(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "run_case", lambda case, backend, *_: float(backend == "flex"))
    assert doctor.main(["--json"]) == 1
    kernels = json.loads(capsys.readouterr().out)["kernels"]
    assert [row["backend"] for row in kernels if row["status"] == "WRONG"] == ["flex"]


@needs_flex
def test_local_windows_on_flex_attention_equal_masked_sdpa():
    with on_triton_kernels():
        error = worst_grid_error(GRID_PACKS["sequences"], neighborhood_attention, CUDA, HALF, 128)
    assert error < TOLERANCES[HALF]
