"""Device memory for each token at Llama-3.1-8B's shape, and offloading that changes no result."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from hf_attn import PackingCollator, patch
from hf_attn.layers import saved_tensors
from hf_attn.patches.lean_layers import offload_above
from hf_attn.patches.memory_estimate import Estimate, decoder_layers
from tests.helpers import assert_same, assert_same_gradients, random_samples
from tests.layers.common import loaded, saved, with_lora
from tests.pretend_gpu.device import GPU, H100

KIB = 2**10
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 256,  # The loss's memory does not grow with the sample.
    "pad_token_id": 0,
    "max_position_embeddings": 2**20,
}


def large_model(layers, family="llama", lora=True, dtype=torch.bfloat16, dropout=0.0, **more):
    config = AutoConfig.for_model(family, **LLAMA_8B, num_hidden_layers=layers, **more)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        if lora:
            settings = LoraConfig(r=16, target_modules="all-linear", lora_dropout=dropout)
            model = get_peft_model(model, settings, low_cpu_mem_usage=True)
    return patch(model.to_empty(device="cuda")).train()


def estimate(model):
    return Estimate(model, torch.bfloat16, torch.device("cuda"))


def on_gpu(samples):
    return {name: x.to("cuda") for name, x in PackingCollator()(samples).items()}


def step(model, tokens):
    batch = on_gpu([[5] * tokens])
    model.zero_grad()
    with GPU.recording() as recording:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
    return recording


def peak_per_token(model, tokens):
    return (step(model, 2 * tokens).peak_bytes - step(model, tokens).peak_bytes) / tokens


@pytest.mark.parametrize(
    ("checkpointed", "kind"),
    [
        *((checkpointed, {}) for checkpointed in (0, 2, 3)),
        (0, {"dropout": 0.1}),
        (2, {"family": "qwen3"}),
        (2, {"hidden_act": "gelu"}),
        *((checkpointed, {"lora": False, "dtype": torch.float32}) for checkpointed in (0, 3)),
    ],
    ids=str,
)
def test_the_estimate_is_at_most_40_percent_above_the_peak(checkpointed, kind):
    with GPU.without_computing():
        model = large_model(3, **kind)
        if checkpointed:
            model.gradient_checkpointing_enable()
        for layer in decoder_layers(model)[checkpointed:]:
            layer.gradient_checkpointing = False
        peak = peak_per_token(model, 32768)
    assert peak <= estimate(model).bytes_per_token(checkpointed) <= 1.4 * peak


def test_the_estimate_counts_a_recurrent_state_for_each_chunk_of_64_tokens():
    with GPU.without_computing():
        small, large = (
            estimate(large_model(4, "qwen3_5_text", False, linear_key_head_dim=size))
            for size in (128, 256)
        )
    more = 32 * 128 * 128 * torch.bfloat16.itemsize / 64  # in each of three recurrent layers
    assert large.bytes_per_token(0) - small.bytes_per_token(0) >= 3 * more


def test_a_sample_too_long_for_checkpointing_takes_under_120_kib_a_token_by_itself():
    """With offloading, more layers take no more device memory for each token."""
    GPU.card = replace(H100, memory=12 * 2**30)
    with GPU.without_computing():
        model = large_model(4)
        model.gradient_checkpointing_enable()
        short, long = step(model, 8192), step(model, 65536)
    assert short.launch_counts["mm"] * 4 < long.launch_counts["mm"]
    assert not short.uploads and long.uploads
    assert not any("offload" in place for place, _ in long.waits)
    estimated = estimate(model).bytes_per_token(4, offload=True)
    assert long.peak_bytes / 65536 <= min(120 * KIB, estimated)


@pytest.mark.parametrize("reentrant", [False, True])
def test_offloading_changes_no_result(reentrant, tmp_path, monkeypatch):
    monkeypatch.setattr(saved_tensors, "PIECE_BYTES", 1000)
    saved(tmp_path, num_hidden_layers=3)
    model, stock = patch(with_lora(loaded(tmp_path))).cuda(), with_lora(loaded(tmp_path))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    offload_above(model, 4)
    (ids,) = random_samples([19])
    ours, theirs = model(**on_gpu([ids])).loss, stock(ids[None], labels=ids[None]).loss
    with GPU.recording() as recording:
        ours.backward(retain_graph=True)
    ours.backward()
    (2 * theirs).backward()
    assert recording.uploads
    assert_same(ours.cpu(), theirs)
    assert_same_gradients(model.cpu(), stock)
