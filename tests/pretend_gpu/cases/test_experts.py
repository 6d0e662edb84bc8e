"""Qwen3-30B-A3B: the memory estimate holds, 4-bit experts fit 24 GiB, and nothing waits."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import Qwen3MoeForCausalLM

import hf_attn
from hf_attn.layers.mixture import BLOCK, SCALES_BLOCK, FourBitStack
from hf_attn.patches import experts
from hf_attn.patches.memory_estimate import Estimate
from hf_attn.runs.adapters import set_default_targets, set_dropout
from hf_attn.training import finite
from tests.pretend_gpu.device import GPU, H100
from tests.short_runs import arguments
from tools.workloads import QWEN3_30B, config_of

GIB = 2**30


@pytest.fixture(autouse=True)
def real_sizes(monkeypatch):
    """bitsandbytes has no kernels for this device, and only the size of their result matters."""
    functional = SimpleNamespace(
        QuantState=lambda _, shape, dtype, **__: (shape, dtype),
        dequantize_4bit=lambda x, state: x.new_empty(state[0], dtype=state[1]),
    )
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", functional)
    monkeypatch.setattr(finite, "check_weights", lambda *_: None)  # Nothing has a value.
    monkeypatch.setattr(finite.FiniteGuard, "check", lambda _: None)
    with GPU.without_computing():
        yield


def qwen3_30b(layers, *, lora=True, four_bits=False):
    """With the default adapter. Only the experts are ever in 4 bits, where a run has all layers."""
    config = config_of(QWEN3_30B, layers)
    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(config).to(torch.bfloat16 if lora else torch.float32)
        if lora:
            set_default_targets(model, settings := LoraConfig(r=16, target_modules="all-linear"))
            model = get_peft_model(model, settings)
    for module in experts.routable(model) if four_bits else ():
        names = experts.stack_names(module)
        vars(module)[experts.FOUR_BITS] = {name: quantised(module, name) for name in names}
    return model._apply(lambda x: x if x.is_cuda else torch.empty_like(x, device="cuda"))


def quantised(module, name):
    shape = getattr(module, name).shape
    blocks = shape[1:].numel() // BLOCK
    with torch.device("cuda"):
        stack = FourBitStack(
            packed=torch.empty(shape[0], blocks * BLOCK // 2, dtype=torch.uint8),
            scale_codes=torch.empty(shape[0], blocks, dtype=torch.uint8),
            scale_table=torch.empty(256),
            scale_factors=torch.empty(shape[0], blocks // SCALES_BLOCK),
            scale_offsets=torch.empty(shape[0], 1),
            stored_shape=shape,
            dtype=torch.bfloat16,
        )
    setattr(module, name, nn.Parameter(stack.packed, requires_grad=False))
    return stack


def peak_of_training(model, folder, tokens):
    """In bytes, over two steps, as the first one's update makes the optimizer's state."""
    settings = {"max_tokens": None, "tokens_per_step": tokens, "max_steps": 2}
    args = arguments(folder, use_cpu=False, bf16=True, **settings)
    torch.cuda.reset_peak_memory_stats()
    hf_attn.PackedTrainer(model, args, None, [[5] * 512] * (tokens // 256)).train()
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize(("lora", "dropout"), [(True, 0.0), (True, 0.1), (False, 0.0)])
def test_the_estimate_of_a_token_is_near_its_peak_and_nothing_waits(lora, dropout):
    model, peaks = hf_attn.patch(qwen3_30b(3, lora=lora)).train(), []
    if dropout:
        set_dropout(model, dropout)
    for samples in (16, 32):
        batch = hf_attn.PackingCollator()([[5] * 2048] * samples)
        inputs = {name: x.to("cuda") for name, x in batch.items() if name != "labels"}
        with GPU.recording() as recording:
            with torch.autocast("cuda", torch.bfloat16):
                hidden = model.get_decoder()(**inputs, use_cache=False).last_hidden_state
            hidden.backward(hidden.detach())
        peaks.append(recording.peak_bytes)
        model.zero_grad()
    estimate = Estimate(model, torch.bfloat16, torch.device("cuda")).bytes_per_token(0)
    assert 0.95 < estimate / ((peaks[1] - peaks[0]) / 16 / 2048) < 1.25
    assert not recording.our_waits


@pytest.mark.filterwarnings("error:.*ran out of memory")
def test_what_is_chosen_for_4_bit_experts_fits(tmp_path):
    GPU.card = replace(H100, memory=5 * GIB)
    assert peak_of_training(qwen3_30b(3, four_bits=True), tmp_path, 4096) < 0.95 * 5 * GIB
