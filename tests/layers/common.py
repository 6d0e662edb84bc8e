"""Models as users load them, and the bytes that their layers keep for backward."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from hf_attn.checks.tiny import random_model
from tests.helpers import assert_same, assert_same_gradients, labelled, random_samples, tiny_config

BATCH = labelled(random_samples([7, 7, 7]))  # no padding, so that dropout draws alike
WIDTH, TOKENS = 128, 50
# Llama-8B's proportions
PROPORTIONS = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH * 7 // 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": WIDTH // 4,
}


def saved(folder, family="llama", **settings):
    random_model(tiny_config(family, **settings), "eager").save_pretrained(folder)
    return folder


def loaded(folder, **settings):
    settings = {"attn_implementation": "eager", "dtype": torch.float32} | settings
    return AutoModelForCausalLM.from_pretrained(folder, **settings).train()


def with_lora(model, **settings):
    torch.manual_seed(0)
    lora = {"target_modules": "all-linear", "init_lora_weights": False, "r": 2} | settings
    return get_peft_model(model, LoraConfig(**lora)).train()


def assert_agree(model, stock, backwards=2):
    """The same loss and gradients from the same seed, also when backward runs twice."""
    ours, theirs = (torch.manual_seed(0) and each(**BATCH).loss for each in (model, stock))
    assert_same(ours, theirs)
    for _ in range(backwards):
        ours.backward(retain_graph=True)
    (backwards * theirs).backward()
    assert_same_gradients(model, stock)


def kept_by_a_layer(model):
    """The bytes that the last layer keeps under bf16 autocast, for each token and unit of width."""
    layer = [x for x in model.modules() if type(x).__name__.endswith("DecoderLayer")][-1]
    storages, counts = {}, []

    def note(x):
        if TOKENS in x.shape:
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    def count(*_):
        counts.append(sum(storages.values()))

    ids = torch.full((1, TOKENS), 5)
    with (
        layer.register_forward_pre_hook(count),
        layer.register_forward_hook(count),
        torch.autograd.graph.saved_tensors_hooks(note, lambda x: x),
        torch.autocast("cpu", torch.bfloat16),
    ):
        model(input_ids=ids, use_cache=False)
    return (counts[1] - counts[0]) / TOKENS / WIDTH
