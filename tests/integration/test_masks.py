"""Masks that are more, or other, than causal segments."""

import pytest
import torch
from transformers import AutoModel, AutoModelForSeq2SeqLM, masking_utils
from transformers.models.llama import modeling_llama

from tests.helpers import (
    assert_equals_alone,
    assert_same,
    model_pair,
    pack,
    pad,
    random_samples,
    tiny_config,
)

SAMPLES = random_samples([7, 3, 11])
GENERAL = "time and memory grow with the length squared"


@pytest.mark.parametrize("additive", [False, True])
def test_a_callers_4d_mask_is_applied_as_it_is(additive):
    model, eager = model_pair("mistral")
    batch = pack(SAMPLES, "position_ids")  # The mask overrules these restarts, and the window.
    seen = (torch.rand(1, 1, 21, 21) < 0.5) | torch.eye(21, dtype=torch.bool)
    mask = torch.where(seen, 0.0, torch.finfo(torch.float32).min)
    with pytest.warns(UserWarning, match=GENERAL):
        logits = model(**batch, attention_mask=mask if additive else seen).logits
    assert_same(logits, eager(**batch, attention_mask=mask).logits)


OVERLAYS = {
    "or": lambda n: {"or_mask_function": lambda b, h, q, k: k == q + 1},
    "and": lambda n: {"and_mask_function": lambda b, h, q, k: (q - k) % 2 == 0},
    "blocks": lambda n: {"block_sequence_ids": torch.tensor([[-1, 0, 0] + [-1] * (n - 3)])},
}


@pytest.mark.parametrize("overlay", OVERLAYS)
@pytest.mark.parametrize("use_cache", [False, True])
def test_an_overlay_is_never_dropped(overlay, use_cache, monkeypatch):
    model, eager = model_pair("llama")
    batch = pack(SAMPLES, "position_ids")
    plain = eager(**batch, use_cache=False).logits

    def create(**arguments):
        return masking_utils.create_causal_mask(**arguments, **OVERLAYS[overlay](21))

    monkeypatch.setattr(modeling_llama, "create_causal_mask", create)
    with pytest.warns(UserWarning, match=GENERAL):
        logits = model(**batch, use_cache=use_cache).logits
    seen = torch.block_diag(*[torch.ones(len(ids), len(ids)) for ids in SAMPLES]).bool()
    query, key = torch.arange(21)[:, None], torch.arange(21)
    seen &= {
        "or": key <= query + 1,
        "and": (key <= query) & ((query - key) % 2 == 0),
        "blocks": (key <= query) | ((query == 1) & (key == 2)),
    }[overlay]
    expected = eager(**batch, attention_mask=torch.where(seen, 0.0, -1e30)[None, None]).logits
    assert_same(logits, expected)
    assert not torch.allclose(expected, plain, atol=0.01)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_bidirectional_models_with_and_without_a_window(family):
    model, eager = model_pair(family, is_causal=False)
    for batch in (pack(SAMPLES, "position_ids"), pad(SAMPLES, "left")):
        assert_equals_alone(model, model(**batch).logits[batch["input_ids"] > 0], eager, SAMPLES)


@pytest.mark.filterwarnings("ignore:This attention mask")
@pytest.mark.parametrize("family", ["llama", "mistral", "llama4_text"])
def test_padding_inside_a_row_gives_eagers_result(family):
    model, eager = model_pair(family)
    ids, real = SAMPLES[2][None], torch.tensor([[0, 1, 1, 0, 0, 1, 1, 1, 0, 1, 1]]).bool()
    for positions in (None, (real.cumsum(1) - 1).clamp(min=0)):
        ours, theirs = (
            m(ids, attention_mask=real, position_ids=positions).logits for m in (model, eager)
        )
        assert_same(ours[real], theirs[real])


@pytest.mark.parametrize("mask", [[[0, 0, 1, 1]], [[0, 0, 0, 0], [1, 1, 1, 0]], [[0, 0, 0, 0]]])
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_padded_queries_leave_outputs_and_gradients_finite(mask, family):
    model, _ = model_pair(family)
    mask = torch.tensor(mask)
    logits = model(mask + 5, attention_mask=mask).logits
    logits.sum().backward()
    assert logits.isfinite().all() and all(p.grad.isfinite().all() for p in model.parameters())


def test_a_window_of_zero_is_refused():
    with pytest.raises(ValueError, match="sliding_window must be a positive integer"):
        model_pair("mistral", sliding_window=0)[0](SAMPLES[0][None], use_cache=False)


def test_attention_weights_are_refused_and_not_left_empty():
    with pytest.raises(ValueError, match="output_attentions"):
        model_pair("llama")[0](SAMPLES[0][None], output_attentions=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("family", "build"), [("bart", AutoModel), ("t5", AutoModelForSeq2SeqLM)])
def test_cross_attention_keeps_queries_that_face_padded_keys(family, build):
    def run(attention):
        torch.manual_seed(0)
        model = build.from_config(tiny_config(family), attn_implementation=attention).eval()
        return model(**pad(SAMPLES), decoder_input_ids=torch.stack(random_samples([11] * 3)))[0]

    assert_same(run("hf_attn"), run("eager"))
