"""Liger's real patching code and autograd functions, with plain torch for its Triton kernels."""

import importlib
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama import modeling_llama
from transformers.models.qwen3 import modeling_qwen3

from hf_attn import patch
from tests.layers.common import (
    PROPORTIONS,
    assert_agree,
    kept_by_a_layer,
    loaded,
    saved,
    with_lora,
)
from tests.short_runs import assert_same_weights, load, weights
from tests.stand_ins import SIDE

CALLS = Counter()
TRITON = "triton triton.language triton.language.extra.libdevice triton.language.math".split()


def gradients(function, inputs, grad):
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*inputs), inputs, grad.view(inputs[0].shape))


def rms_norm_forward(x, weight, eps, *_):
    CALLS["norm"] += 1
    out = F.rms_norm(x, weight.shape, weight, eps).to(x.dtype)
    return out, x, torch.tensor(eps), 0, 0, 0


def rms_norm_backward(grad, x, weight, eps, *_, **__):
    of_x, of_weight = gradients(
        lambda x, w: F.rms_norm(x, w.shape, w, eps.item()), (x, weight), grad
    )
    grad.data.copy_(of_x)  # The kernels write over their inputs, unseen by autograd.
    return grad, of_weight


def swiglu_forward(gate, up, *_):
    CALLS["swiglu"] += 1
    return gate, up, F.silu(gate) * up


def swiglu_backward(gate, up, grad, *_):
    of_gate, of_up = gradients(lambda gate, up: F.silu(gate) * up, (gate, up), grad)
    return gate.data.copy_(of_gate), up.data.copy_(of_up)


def rope(_, q, k, cos, sin, *__):
    CALLS["rope"] += 1
    return [x * cos[:, None] + modeling_llama.rotate_half(x) * sin[:, None] for x in (q, k)]


def fused_linear_cross_entropy(hidden, weight, target, reduction="mean", ignore_index=-100, **_):
    CALLS["loss"] += 1
    return F.cross_entropy(
        hidden @ weight.T, target, ignore_index=ignore_index, reduction=reduction
    )


@pytest.fixture(scope="module")
def liger_package():
    triton = mock.MagicMock(__version__="3.7.1")
    assert (SIDE / "liger").is_dir(), "run the tests with `make test`, which installs Liger"
    with pytest.MonkeyPatch.context() as patches:
        patches.syspath_prepend(SIDE / "liger")
        for name in TRITON:
            patches.setitem(sys.modules, name, triton)
        importlib.import_module("liger_kernel.transformers.monkey_patch")
    yield sys.modules["liger_kernel"]
    for name in [name for name in sys.modules if name.startswith("liger_kernel")]:
        del sys.modules[name]


@pytest.fixture
def liger(liger_package, monkeypatch):
    """Liger's `monkey_patch` module. What it changes in transformers is undone afterwards."""
    ops, layers = liger_package.ops, liger_package.transformers
    for function in (rms_norm_forward, rms_norm_backward):
        monkeypatch.setattr(sys.modules[f"{ops.__name__}.rms_norm"], function.__name__, function)
    for function in (swiglu_forward, swiglu_backward):
        monkeypatch.setattr(sys.modules[f"{ops.__name__}.swiglu"], function.__name__, function)
    monkeypatch.setattr(layers.rope, "dispatch", rope)
    loss = "liger_fused_linear_cross_entropy"
    monkeypatch.setattr(layers.functional, loss, fused_linear_cross_entropy)
    for module, family in ((modeling_llama, "Llama"), (modeling_qwen3, "Qwen3")):
        for name in ("apply_rotary_pos_emb", f"{family}RMSNorm", f"{family}MLP"):
            monkeypatch.setattr(module, name, getattr(module, name))
        root = getattr(module, f"{family}ForCausalLM")
        monkeypatch.setattr(root, "forward", root.forward)
    CALLS.clear()
    return layers.monkey_patch


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("order", ["classes first", "instance first", "instance last"])
def test_ligers_kernels_run_and_the_layer_is_as_lean_as_with_either(family, order, liger, tmp_path):
    saved(tmp_path, family, **PROPORTIONS)
    stock = with_lora(loaded(tmp_path), lora_dropout=0.2)
    ours = kept_by_a_layer(patch(with_lora(loaded(tmp_path), lora_dropout=0.2)).bfloat16())
    apply = getattr(liger, f"apply_liger_kernel_to_{family}")
    if order == "classes first":
        apply()
    model = with_lora(loaded(tmp_path, attn_implementation="sdpa"), lora_dropout=0.2)
    if order == "instance last":
        patch(model)
    if order != "classes first":
        apply(model=model.get_base_model())
    if order != "instance last":
        patch(model)
    assert_agree(model, stock, backwards=1)
    assert CALLS.keys() == {"norm", "swiglu", "rope", "loss"}
    together = kept_by_a_layer(model.bfloat16())
    theirs = with_lora(loaded(tmp_path, attn_implementation="sdpa"), lora_dropout=0.2).bfloat16()
    apply(model=theirs.get_base_model())
    assert together <= min(ours, kept_by_a_layer(theirs))


@pytest.mark.parametrize("lora", [False, True])
def test_use_liger_kernel_in_the_trainer(lora, liger, train, model_folder, monkeypatch):
    def trained(**settings):
        torch.manual_seed(0)
        return weights(train(model=load(model_folder, lora=lora), max_steps=2, **settings).model)

    monkeypatch.setattr("transformers.integrations.liger.is_liger_kernel_available", lambda: True)
    expected = trained()
    assert_same_weights(trained(use_liger_kernel=True, gradient_checkpointing=lora), expected)
    # Where the kernels package is installed, transformers itself removes Liger's norms in train().
    assert CALLS.keys() >= {"swiglu", "rope", "loss"}
