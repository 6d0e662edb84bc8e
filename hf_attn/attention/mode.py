"""`ForwardMode`: what kind of work a forward holds."""

from enum import Enum


class ForwardMode(Enum):
    """Whether the samples of a forward pass start anew, continue from a cache, or both.

    >>> import torch, hf_attn
    >>> from transformers import AutoModelForCausalLM, LlamaConfig
    >>> config = LlamaConfig(num_hidden_layers=1, hidden_size=64, vocab_size=9)
    >>> model = AutoModelForCausalLM.from_config(config, attn_implementation="hf_attn")
    >>> with hf_attn.observe(model) as forwards:
    ...     _ = model.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=2, max_new_tokens=2)
    >>> [forward.mode.name for forward in forwards]
    ['EXTEND', 'DECODE']
    """

    EXTEND = "extend"  # training or prefill: samples bring several tokens, or their first
    DECODE = "decode"  # every sample adds one token to cached ones
    MIXED = "mixed"  # both, as continuous batching sends them
    IDLE = "idle"  # no real token
