"""Tiny models, and the oracle: each sample alone through stock eager attention."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import CONFIG_MAPPING, AutoConfig

from hf_attn import PackingCollator, patch
from hf_attn.checks.conformance import relative_error
from hf_attn.checks.tiny import random_model, shrink

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORE = ["llama", "qwen2", "qwen3", "mistral"]
WINDOWED = {"use_sliding_window": True, "sliding_window": 4}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
# Switch on each family's windows and grouped heads, where its default configuration has none.
SETTINGS = {
    "llama": {"num_key_value_heads": 2},
    "qwen2": {"num_key_value_heads": 2, **WINDOWED, **ALTERNATING},
    "qwen3": {"num_key_value_heads": 1},
    "qwen2_moe": {**WINDOWED, **ALTERNATING},
    "qwen3_moe": WINDOWED,
    "mixtral": {"sliding_window": 4},
    "ministral": ALTERNATING,
    "phi3": {"sliding_window": 4},
    "gemma2": {"attn_logit_softcapping": 2.0},
}


def tiny_config(family, **overrides):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    return shrink(AutoConfig.for_model(family), **{**SETTINGS.get(family, {}), **overrides})


def model_pair(family, **overrides):
    """The same weights with our attention, and with eager attention."""
    config = tiny_config(family, **overrides)
    return random_model(config, "hf_attn"), random_model(config, "eager")


def patched_pair(family, **overrides):
    """The same weights patched, and stock with eager attention, both in training mode."""
    config = tiny_config(family, **overrides)
    return patch(random_model(config, "eager")).train(), random_model(config, "eager").train()


def random_samples(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 100, (length,), generator=generator) for length in lengths]


def pack(samples, *keys):
    batch = PackingCollator()(samples)
    return {key: batch[key] for key in ("input_ids", *keys)}


def pad(samples, side="right"):
    ids = pad_sequence(samples, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def labelled(samples, side="right"):
    """A padded batch in which every token but a sample's first is a target."""
    labels = [F.pad(ids[1:], (1, 0), value=-100) for ids in samples]
    return {**pad(samples, side), "labels": pad_sequence(labels, True, -100, side)}


def logits_alone(eager, samples):
    return torch.cat([eager(input_ids=ids[None], use_cache=False).logits[0] for ids in samples])


def assert_same(result, expected, tolerance=1e-4):
    assert result.shape == expected.shape
    assert relative_error(result, expected) < tolerance


def assert_equals_alone(model, logits, eager, samples):
    """`logits` [all real tokens, vocabulary] and their gradients are those of each sample alone."""
    expected = logits_alone(eager, samples)
    assert_same(logits, expected)
    for each, result in ((model, logits), (eager, expected)):
        each.zero_grad()
        F.cross_entropy(result, torch.cat(samples).roll(-1)).backward()
    assert_same_gradients(model, eager)


def assert_same_gradients(model, other):
    ours, theirs = (
        {name: p.grad for name, p in m.named_parameters() if p.grad is not None}
        for m in (model, other)
    )
    assert ours.keys() == theirs.keys()
    assert theirs
    floor = 1e-3 * max(grad.abs().max() for grad in theirs.values())  # some are 0 but for rounding
    for name, grad in theirs.items():
        assert (ours[name] - grad).abs().max() < 3e-4 * max(grad.abs().max(), floor), name


@contextmanager
def tensor_sizes():
    """Collects the element count of every new tensor that an op makes, forward and backward."""
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if not func.is_view:
                sizes.extend(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            return result

    with Watch():
        yield sizes
