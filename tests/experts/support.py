"""Tiny mixtures as users load them, and the loss of one stock forward over a whole step."""

import tempfile
from functools import cache

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from hf_attn.checks.tiny import random_model
from tests.helpers import tiny_config

STACKS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 1.0}


@cache
def saved(family):
    folder = tempfile.TemporaryDirectory()
    config = tiny_config(family, max_position_embeddings=256)
    random_model(config, "eager").save_pretrained(folder.name)
    return folder


def mixture(family="qwen3_moe", **settings):
    settings = {"attn_implementation": "eager", "dtype": torch.float32} | settings
    return AutoModelForCausalLM.from_pretrained(saved(family).name, **settings).train()


def lora_on_experts(model, **settings):
    """Neither factor is 0, and the rank is one that no grouped kernel takes."""
    torch.manual_seed(0)
    names = [name for name, _ in model.named_parameters()]
    stacks = [stack for stack in STACKS if any(name.endswith(stack) for name in names)]
    lora = {"target_modules": ["o_proj"], "target_parameters": stacks, "r": 3} | settings
    return get_peft_model(model, LoraConfig(**lora, init_lora_weights=False)).train()


def loss_of_one_forward(eager, rows):
    def padded(name, filler):
        return pad_sequence([torch.tensor(row[name]) for row in rows], True, filler)

    ids = padded("input_ids", 0)
    output = eager(ids, (ids > 0).long(), labels=padded("labels", -100), use_cache=False)
    assert output.aux_loss > 0
    return output.loss
