"""The widths of each layer, against the tensors that the layer really computes with."""

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_attn.checks.tiny import random_model
from hf_attn.models.widths import layer_widths
from tests.helpers import tiny_config

KINDS = "llama gemma4_text gemma4 laguna gpt2 gpt_bigcode qwen3_next".split()


@pytest.mark.parametrize("family", KINDS)
def test_heads_are_those_that_attention_gets(family, monkeypatch):
    seen = []

    def attend(module, q, k, v, *args, **kwargs):
        seen.append((q.shape[1], k.shape[1], q.shape[3], v.shape[3]))
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, "watched", attend)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "watched", lambda **_: None)
    config = tiny_config(family)
    random_model(config, "watched")(torch.tensor([[5, 6, 7]]), use_cache=False)
    layers = [layer for layer in layer_widths(config) if layer.attends]
    assert seen == [(x.heads, x.kv_heads, x.head_dim, x.value_dim) for x in layers]


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_unified_text", "dots3_note_text"])
def test_a_tiny_model_s_layers_differ_where_the_real_one_s_do(family):
    tiny, real = (
        {(x.heads, x.head_dim) for x in layer_widths(config)}
        for config in (tiny_config(family), AutoConfig.for_model(family))
    )
    assert len(tiny) == len(real) == 2


def test_the_mlp_is_as_wide_as_all_that_a_token_passes():
    dense, *_, sparse = layer_widths(AutoConfig.for_model("deepseek_v3"))
    assert (dense.mlp, dense.experts) == (18432, 0)
    assert (sparse.mlp, sparse.experts) == ((8 + 1) * 2048, 8)
    assert (sparse.queries, sparse.keys, sparse.values) == (128 * 192, 128 * 192, 128 * 128)


def test_only_sliding_layers_have_a_window():
    assert [layer.window for layer in layer_widths(tiny_config("gemma2"))] == [4, None]
