"""The fused projections, against peft's and transformers' own."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_attn import patch
from hf_attn.checks.tiny import random_model
from hf_attn.layers import linear
from hf_attn.patches import lean_layers
from tests.helpers import tiny_config
from tests.layers.common import BATCH, assert_agree

ADAPTERS = {
    "plain": {},
    "scaled": {"lora_alpha": 3, "use_rslora": True},
    "some": {"target_modules": ["q_proj", "up_proj"]},
    "last": {"target_modules": ["down_proj"], "layers_to_transform": [1]},
    "trained biases": {"bias": "all"},
    "own bias": {"lora_bias": True},
    "dora": {"use_dora": True},
    "dropout": {"lora_dropout": 0.5},
}


def pair(adapter="plain", **settings):
    def build():
        config = tiny_config("llama", attention_bias=True, mlp_bias=True, **settings)
        model = random_model(config, "eager").train()
        if adapter is None:
            return model
        torch.manual_seed(0)
        lora = {"target_modules": "all-linear", "init_lora_weights": False} | ADAPTERS[adapter]
        return get_peft_model(model, LoraConfig(**lora)).train()

    return patch(build()), build()


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("adapter", [None, *ADAPTERS])
def test_gradients_equal_the_stock_layers(adapter, onednn, monkeypatch):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(linear, "SMALLEST", 1)
    monkeypatch.setattr(linear, "_is_amd_with_avx512", lambda: onednn)
    assert_agree(*pair(adapter))


@pytest.mark.parametrize("change", ["disabled", "merged", "two", "rescaled", "hook", "gelu"])
def test_whatever_changes_a_projection_is_honoured(change):
    models = pair(hidden_act="gelu" if change == "gelu" else "silu")
    for model in models:
        layer = model.base_model.model.model.layers[0].mlp.down_proj
        if change == "two":
            torch.manual_seed(1)
            model.add_adapter(
                "b", LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
            )
            model.base_model.set_adapter(["default", "b"])
        if change == "hook":
            layer.lora_A["default"].register_forward_hook(lambda _, args, output: 3 * output)
        if change == "disabled":
            layer.enable_adapters(False)
        if change == "merged":
            layer.merge()
        if change == "rescaled":
            layer.scale_layer(5)
    assert_agree(*models)


@pytest.mark.parametrize(("autocast", "fused"), [(True, 14), (False, 0)])
def test_bf16_weights_under_an_fp32_adapter(autocast, fused, monkeypatch):
    """Without autocast peft computes the update in fp32, which only its own layer does."""
    (model, stock), exact, calls = pair(), pair()[1], []
    project = lean_layers.project
    monkeypatch.setattr(lean_layers, "project", lambda *x: calls.extend(x[1]) or project(*x))
    gradients = []
    for each in (model, stock, exact):
        for weight in each.parameters():
            if not weight.requires_grad:
                weight.data = weight.data.bfloat16().to(
                    torch.float32 if each is exact else torch.bfloat16
                )
        with torch.autocast("cpu", enabled=autocast and each is not exact):
            loss = each(**BATCH).loss
        loss.backward()
        gradients.append(
            torch.cat([x.grad.flatten() for x in each.parameters() if x.requires_grad])
        )
    ours, theirs = ((gradient - gradients[2]).norm() for gradient in gradients[:2])
    assert len(calls) == fused and ours < 1.5 * theirs
