import pytest
import torch

from hf_attn import ForwardMode, observe
from tests.helpers import model_pair, pack, pad, random_samples

SAMPLES = random_samples([7, 1, 12])


@pytest.mark.parametrize(
    "batch",
    [
        pack(SAMPLES, "position_ids", "seq_info"),
        pack(SAMPLES, "position_ids"),
        pad(SAMPLES, "left"),
    ],
)
def test_every_form_gives_one_and_the_same_view(batch):
    model, _ = model_pair("qwen2")  # two kinds of layer
    model.train().gradient_checkpointing_enable()
    with observe(model) as forwards:
        model(**batch).logits.sum().backward()
    model(**batch)
    (forward,) = forwards
    assert forward.mode is ForwardMode.EXTEND
    assert forward.query_lengths == forward.seq_lengths == (7, 1, 12)
    assert (forward.num_samples, forward.num_prefills, forward.num_real_tokens) == (3, 3, 20)
    assert "EXTEND: 3 prefills and 0 decodes, 20 real tokens" in repr(forward)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_counts_tokens_that_a_sliding_cache_has_dropped(cache):
    model, _ = model_pair("mistral")
    with observe(model) as forwards:
        options = {"max_new_tokens": 3, "eos_token_id": None, "prefill_chunk_size": 8}
        model.generate(**pad(SAMPLES, "left"), cache_implementation=cache, **options)
    assert [forward.mode.name for forward in forwards] == ["EXTEND", "EXTEND", "DECODE", "DECODE"]
    assert [forward.seq_lengths for forward in forwards] == [
        (3, 8),
        (7, 1, 12),
        (8, 2, 13),
        (9, 3, 14),
    ]
    assert [forward.num_decode_tokens for forward in forwards] == [0, 0, 3, 3]


def test_a_forward_without_real_tokens_is_idle():
    model, _ = model_pair("llama")
    with observe(model) as outer, observe(model) as inner:
        model(SAMPLES[0][None], attention_mask=torch.zeros(1, 7))
    assert [forward.mode for forward in outer + inner] == [ForwardMode.IDLE] * 2


def test_a_model_without_the_flag_cannot_be_observed():
    with pytest.raises(ValueError, match="attn_implementation"), observe(model_pair("llama")[1]):
        pass
