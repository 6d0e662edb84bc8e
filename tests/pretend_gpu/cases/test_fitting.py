"""`max_tokens` and gradient checkpointing follow from the GPU's memory, and they fit."""

import gc
import re
import warnings
from dataclasses import replace

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import hf_attn
from hf_attn.patches.memory_estimate import MOST_TOKENS, Estimate
from hf_attn.training import finite
from tests.pretend_gpu.device import GPU, H100, T4
from tests.short_runs import arguments, assert_same_weights, dataset, load, weights

LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
GIB = 2**30


def llama_8b(lora=True, layers=32):
    with torch.device("meta"):
        model = LlamaForCausalLM(
            LlamaConfig(**LLAMA_8B, num_hidden_layers=layers, max_position_embeddings=2**20)
        )
        if lora:
            model = get_peft_model(model.bfloat16(), LoraConfig(r=16, target_modules="all-linear"))
    return model


@pytest.mark.filterwarnings("error:.*ran out of memory")
@pytest.mark.parametrize(
    ("gib", "longest", "checkpointing"),
    [
        (12, 256, "off"),
        (12, 14000, "on in . of 4 layers, as forwards of 14,000"),
        (4.4, 256, "on.*, as forwards of 1,024"),
    ],
)
def test_what_is_chosen_fits_and_uses_the_memory(
    gib, longest, checkpointing, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(finite, "check_weights", lambda *_: None)  # Nothing has a value.
    GPU.card, model = replace(H100, memory=int(gib * GIB)), llama_8b(layers=4)
    args = arguments(
        tmp_path, use_cpu=False, bf16=True, max_tokens=None, tokens_per_step=10**6, max_steps=1
    )
    rows = [[5] * longest] + [[5] * 256] * (120 if checkpointing == "off" else 12)
    with GPU.without_computing():
        model.to_empty(device="cuda")
        before = torch.cuda.memory_allocated()
        trainer = hf_attn.PackedTrainer(model, args, None, rows)
        torch.cuda.reset_peak_memory_stats()
        monkeypatch.setattr(finite.FiniteGuard, "check", lambda _: None)
        trainer.train()
    assert re.search(rf"max_tokens=\d+ .*checkpointing {checkpointing}", capsys.readouterr().out)
    used = (torch.cuda.max_memory_allocated() - before) / (gib * GIB - before)
    assert 0.5 * (checkpointing == "off") < used < 0.9


def test_an_8b_lora_run_gets_large_forwards_on_an_h100():
    GPU.card = H100
    tokens = Estimate.of(
        hf_attn.patch(llama_8b()), Accelerator(mixed_precision="bf16")
    ).default_max_tokens()
    assert 12000 < tokens <= MOST_TOKENS


def test_full_tuning_of_8b_weights_leaves_an_h100_no_room():
    GPU.card, model = H100, hf_attn.patch(llama_8b(lora=False))
    assert Estimate.of(model, Accelerator(mixed_precision="bf16")).tokens_that_fit(32) == 0


def test_a_device_map_spreads_weights_and_activations():
    GPU.card, model = replace(H100, count=2), hf_attn.patch(llama_8b())
    accelerator = Accelerator(mixed_precision="bf16")
    on_one = Estimate.of(model, accelerator).tokens_that_fit(0)
    root = model.get_base_model()
    halves = [root.model.embed_tokens, *root.model.layers, root.model.norm, root.lm_head]
    root.hf_device_map = {"first half": 0, "second half": 1}
    with GPU.without_computing():
        for number, module in enumerate(halves):
            module.to_empty(device=f"cuda:{int(number > 16)}")
        assert 2 < Estimate.of(model, accelerator).tokens_that_fit(0) / on_one < 2.5


def test_a_sample_beyond_the_estimate_is_named_before_training(tmp_path):
    GPU.card = replace(T4, memory=17 * GIB)
    with GPU.without_computing():
        model = llama_8b().to_empty(device="cuda")
        args = arguments(tmp_path, use_cpu=False)
        trainer = hf_attn.PackedTrainer(model, args, None, [[5, 6], [5] * 100_000])
        with (
            pytest.raises(UserWarning, match="row 1 has 100,000 tokens"),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("error", "hf_attn: row")
            trainer.train()


def test_running_out_of_memory_changes_no_weight(model_folder, tmp_path):
    def run(model):
        sizes = {"max_tokens": 9999, "tokens_per_step": 9999}
        args = arguments(tmp_path, use_cpu=False, **sizes)
        with GPU.recording() as recording:
            hf_attn.PackedTrainer(model, args, None, dataset(200)).train()
        return weights(model.cpu()), recording.peak_bytes

    GPU.card = H100
    expected, peak = run(load(model_folder))
    gc.collect()
    GPU.card = replace(H100, memory=torch.cuda.memory_allocated() + peak // 2)
    with pytest.warns(UserWarning, match="ran out of memory"):
        assert_same_weights(run(load(model_folder))[0], expected)
