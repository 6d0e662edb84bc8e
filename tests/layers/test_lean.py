"""What a layer keeps for backward, in bytes for each token and unit of width. Stock keeps 53."""

import os
import subprocess
import sys

import pytest
import torch
from accelerate import dispatch_model

from hf_attn import patch
from tests.layers.common import (
    PROPORTIONS,
    assert_agree,
    kept_by_a_layer,
    loaded,
    saved,
    with_lora,
)

# Two norms' inputs, q, k, v, attention's output, and the MLP's two inner projections.
LEAST = 2 * (2 + 1 + 0.25 + 0.25 + 1 + 2 * 3.5)
MASKS = 6 + 3.5
SMALL = 0.5  # low-rank products and attention's log-sum-exp
HEAD_NORMS = 2 * (1 + 0.25)
FAMILIES = {
    "llama": LEAST,
    "mistral": LEAST,
    "ministral3": LEAST,
    "qwen2": LEAST,
    "qwen3": LEAST + HEAD_NORMS,
    "smollm3": LEAST,
    "gemma3_text": LEAST + HEAD_NORMS + 4 + 1,  # two more norms, and its own RoPE tables
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), **PROPORTIONS)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_lean_and_exact_with_dropout(family, tmp_path):
    window = {"sliding_window": 99} if family != "llama" else {}  # A CPU keeps a short one's mask.
    saved(tmp_path, family, **PROPORTIONS, **window)
    model, stock = (with_lora(loaded(tmp_path), lora_dropout=0.3) for _ in range(2))
    assert_agree(patch(model), stock)
    assert kept_by_a_layer(model.bfloat16()) <= FAMILIES[family] + MASKS + SMALL


@pytest.mark.parametrize("order", ["patch first", "peft first", "all weights"])
def test_lora_in_either_order_and_full_fine_tuning(order, llama):
    model = loaded(llama, dtype=torch.bfloat16)
    model = patch(with_lora(model) if order == "peft first" else model)
    model = with_lora(model) if order == "patch first" else model
    assert LEAST <= kept_by_a_layer(model.eval().train()) <= LEAST + SMALL


@pytest.mark.parametrize("patch_first", [False, True])
def test_under_a_device_map(patch_first, llama):
    def dispatched(model):
        places = ["model.embed_tokens", "model.layers", "model.norm", "model.rotary_emb", "lm_head"]
        return dispatch_model(model, dict.fromkeys(places, "cpu"), force_hooks=True)

    model = loaded(llama)
    model = with_lora(dispatched(patch(model))) if patch_first else with_lora(dispatched(model))
    assert hasattr(model.base_model.model.model.layers[0].mlp, "_hf_hook")
    assert_agree(model if patch_first else patch(model), with_lora(loaded(llama)))
    assert kept_by_a_layer(model.bfloat16()) <= LEAST + SMALL


def test_weights_that_accelerate_offloads_are_still_fetched(llama, tmp_path):
    places = {"model.layers.1": "disk", "model.layers.0": "cpu", "lm_head": "cpu"}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    model = loaded(llama, device_map=places, offload_folder=tmp_path)
    only_first = {"layers_to_transform": [0], "target_modules": ["q_proj", "down_proj"]}
    assert_agree(patch(with_lora(model, **only_first)), with_lora(loaded(llama), **only_first))


def test_4_bit_weights(llama):
    """In a process of its own, since peft and transformers look for bitsandbytes only once."""
    path = os.pathsep.join([f"{sys.prefix}/side/qlora", os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "tests.layers.four_bits", llama]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)
    assert float(printed.split()[-1]) <= LEAST + MASKS + SMALL
