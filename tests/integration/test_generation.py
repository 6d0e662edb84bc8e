from inspect import signature

import pytest
import torch
from transformers import AttentionInterface, DynamicCache, StaticCache
from transformers.masking_utils import create_chunked_causal_mask

from hf_attn import AttentionConfig, ForwardMode, SeqInfo
from hf_attn.checks.conformance import reference_attention
from hf_attn.checks.tiny import random_model
from hf_attn.integration.layout import BatchLayout, ForwardRequest
from hf_attn.integration.observe import context_of
from tests.helpers import (
    assert_same,
    logits_alone,
    model_pair,
    pack,
    pad,
    random_samples,
    tiny_config,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning:hf_attn")
FAMILIES = ["llama", "qwen2", "mistral", "llama4_text", "gemma2", "gpt_oss", "gpt2"]
PROMPTS = random_samples([2, 6, 15])


def generate(model, batch, **options):
    static_llama4 = (model.config.model_type, options.get("cache_implementation")) == (
        "llama4_text",
        "static",
    )
    if (
        static_llama4
        and "block_sequence_ids" not in signature(create_chunked_causal_mask).parameters
    ):
        pytest.skip("this transformers cannot run Llama 4 on a static cache with any attention")
    options = {"max_new_tokens": 8, "eos_token_id": None, "pad_token_id": 0, **options}
    return model.generate(
        **batch, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("chunk", [None, 4, 7])
def test_left_padded_prompts_equal_each_prompt_alone(family, cache, chunk):
    model, eager = model_pair(family)
    output = generate(
        model, pad(PROMPTS, "left"), cache_implementation=cache, prefill_chunk_size=chunk
    )
    for row, prompt in enumerate(PROMPTS):
        alone = generate(eager, pad([prompt]))
        assert output.sequences[row, -8:].tolist() == alone.sequences[0, -8:].tolist()
        assert_same(torch.stack(output.logits)[:, row], torch.cat(alone.logits))


@pytest.mark.parametrize("family", ["qwen2", "llama4_text"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_decoding_is_exact_without_the_short_path(family, cache, gpu, monkeypatch):
    model, eager = model_pair(family)
    calls = gpu((7, 5))
    monkeypatch.setenv("HF_ATTN_BACKEND", "torch_varlen")
    output = generate(model, pad(PROMPTS, "left"), cache_implementation=cache)
    assert len(calls) == 8 * model.config.num_hidden_layers
    assert_same(
        torch.stack(output.logits), torch.stack(generate(eager, pad(PROMPTS, "left")).logits)
    )


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_beam_search(family):
    ours, theirs = (generate(m, pad(PROMPTS, "left"), num_beams=3) for m in model_pair(family))
    assert torch.equal(ours.sequences, theirs.sequences)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("helper", ["assistant", "prompt lookup"])
def test_speculative_decoding(family, helper):
    model, eager = model_pair(family)
    batch, options = pad([PROMPTS[1].repeat(3)]), {"prompt_lookup_num_tokens": 3}
    if helper == "assistant":
        options = {
            "assistant_model": random_model(tiny_config("llama", num_hidden_layers=1), "hf_attn")
        }
        options["assistant_model"].generation_config.assistant_confidence_threshold = 0
    ours, theirs = generate(model, batch, **options), generate(eager, batch)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_same(torch.cat(ours.logits), torch.cat(theirs.logits))


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_new_tokens_see_the_cache_but_not_its_spare_slots(static):
    (model, eager), ids = model_pair("llama"), PROMPTS[1]
    cache = StaticCache(model.config, max_cache_len=16) if static else DynamicCache()
    parts = [model(ids[None, :3], past_key_values=cache).logits[0]]
    for layer in cache.layers:
        layer.keys[:, :, 3:], layer.values[:, :, 3:] = 50.0, 1e4
    parts += [model(new[None], past_key_values=cache).logits[0] for new in (ids[3:5], ids[5:])]
    assert_same(torch.cat(parts), logits_alone(eager, [ids]))


def test_a_pack_on_top_of_a_cache_is_refused():
    model, _ = model_pair("llama")
    model(PROMPTS[0][None], past_key_values=(cache := DynamicCache()))
    with pytest.raises(ValueError, match="cache already holds tokens"):
        model(**pack(PROMPTS, "position_ids"), past_key_values=cache)


@pytest.mark.parametrize("new_tokens", [1, 2])
def test_a_cache_filled_by_a_pack_cannot_be_continued(new_tokens):
    model, _ = model_pair("llama")
    cache = model(**pack(PROMPTS, "position_ids"), use_cache=True)[1]
    with pytest.raises(ValueError, match="filled by a packed batch"):
        model(PROMPTS[0][None, :new_tokens], past_key_values=cache)


def call_as_continuous_batching(q, k, v, lengths, kv_lengths, **more):
    info = SeqInfo.from_lengths(lengths, kv_lengths)
    paged = {"cu_seq_lens_q": info.cu_seqlens_q, "cu_seq_lens_k": info.cu_seqlens_k}
    paged |= {"block_table": None, **more}
    out, _ = AttentionInterface()["hf_attn"](
        model_pair("mistral")[0].model.layers[0].self_attn,
        *(x.transpose(0, 1)[None] for x in (q, k, v)),
        None,
        sliding_window=4,
        **paged,
    )
    return out[0], context_of(BatchLayout(request=ForwardRequest(), memo={}), paged)


def test_prefills_and_decodes_in_one_call():
    q, k, v = torch.randn(10, 4, 16), torch.randn(25, 2, 16), torch.randn(25, 2, 16)
    lengths = [1, 5, 1, 3, 0], [9, 5, 2, 9, 0]
    out, forward = call_as_continuous_batching(q, k, v, *lengths)
    assert_same(out, reference_attention(q, k, v, *lengths, AttentionConfig(sliding_window=4)))
    assert (forward.mode, forward.num_prefills, forward.num_decodes) == (ForwardMode.MIXED, 2, 2)


def test_decoding_from_block_tables():
    q, k, v = torch.randn(2, 4, 16), torch.randn(9, 2, 16), torch.randn(9, 2, 16)
    tables, slots = torch.tensor([[2, 0], [3, -1]]), torch.tensor([8, 9, 10, 11, 0, 1, 12, 13, 14])
    newest, caches = [5, 8], {}
    for name, states in (("k_cache", k), ("v_cache", v)):
        cache = torch.full((16, 2, 16), 99.0).index_copy(0, slots, states)
        caches[name] = cache.index_fill(0, slots[newest], 99.0).view(4, 4, 2, 16)
    lengths = [1, 1], [6, 3]
    out, forward = call_as_continuous_batching(
        q, k[newest], v[newest], *lengths, block_table=tables, **caches
    )
    assert_same(out, reference_attention(q, k, v, *lengths, AttentionConfig(sliding_window=4)))
    assert torch.equal(caches["v_cache"].flatten(0, 1)[slots], v)
    assert forward.mode is ForwardMode.DECODE and forward.block_tables is tables
