"""Each family that we name is exact, or refuses."""

import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_attn.checks.tiny import random_model
from hf_attn.models import families
from tests.helpers import (
    SMOLLM,
    assert_equals_alone,
    assert_same,
    logits_alone,
    model_pair,
    pack,
    pad,
    random_samples,
    tiny_config,
)

FAMILIES = [
    "llama4_text",
    "ministral",
    "ministral3",
    "mistral4",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
]
FAMILIES += ["gemma2", "gemma3_text", "gemma3", "gpt_oss", "phi3", "gpt2"]
RECURRENT = [
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "qwen4_text",
    "qwen4_moe_text",
    "qwen4_exp_text",
]
SAMPLES = random_samples([7, 1, 15, 9])


@pytest.mark.filterwarnings("error::UserWarning:hf_attn")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("form", ["collator", "positions", "positions with cache", "left padding"])
def test_family_equals_each_sample_alone(family, form):
    model, eager = model_pair(family)
    batch = pack(SAMPLES, "position_ids", *["seq_info"] * (form == "collator"))
    if form == "left padding":
        batch = pad(SAMPLES, "left")
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    logits = model(**batch, use_cache="cache" in form).logits[batch["input_ids"] > 0]
    assert_equals_alone(model, logits, eager, SAMPLES)


@torch.no_grad()
def test_smollm2_itself_equals_each_sample_alone():
    texts = ["The capital of France is Paris.", "def add(a, b):\n    return a + b", "Hi"]
    samples = list(map(torch.tensor, AutoTokenizer.from_pretrained(SMOLLM)(texts)["input_ids"]))
    model = AutoModelForCausalLM.from_pretrained(
        SMOLLM, attn_implementation="hf_attn", dtype=torch.float32
    )
    logits = model(**pack(samples, "position_ids", "seq_info")).logits[0]
    model.set_attn_implementation("eager")
    assert_same(logits, logits_alone(model, samples))


@pytest.mark.filterwarnings("ignore:This attention mask")
@pytest.mark.parametrize("family", RECURRENT)
def test_recurrent_layers_refuse_packs_and_are_exact_when_padded(family):
    model, eager = model_pair(family)
    for keys in (["position_ids"], ["position_ids", "seq_info"]):
        with pytest.raises(ValueError, match=r"carry state.*padded batch"):
            model(**pack(SAMPLES, *keys))
    batch = pad(SAMPLES)
    assert_equals_alone(model, model(**batch).logits[batch["input_ids"] > 0], eager, SAMPLES)


def test_a_model_whose_indexer_sees_the_padding_refuses_it():
    model, eager = model_pair("kolibri1_1")
    with pytest.raises(ValueError, match="padding on either side"):
        model(**pad(SAMPLES))
    with warnings.catch_warnings(action="ignore"):
        assert_same(model(SAMPLES[2][None]).logits[0], logits_alone(eager, SAMPLES[2:3]))


def test_llama4_packs_up_to_its_floor_scale():
    model, eager = model_pair("llama4_text", floor_scale=33)
    assert_equals_alone(model, model(**pack(SAMPLES, "position_ids")).logits[0], eager, SAMPLES)
    with pytest.raises(ValueError, match="floor_scale=33"):
        model(**pack([*SAMPLES, SAMPLES[1]], "position_ids"))


@pytest.mark.parametrize("family", ["gpt2", "ministral3"])
def test_absolute_positions_must_be_given(family):
    with pytest.raises(ValueError, match="has no position_ids"):
        model_pair(family)[0](**pack(SAMPLES, "seq_info"))


@pytest.mark.parametrize("family", ["mamba", "bloom", "granitemoehybrid"])
def test_a_model_that_would_never_call_us_is_refused_as_it_is_built(family):
    settings = {"layer_types": ["linear_attention"] * 2} if "hybrid" in family else {}
    with pytest.raises(ValueError, match="Load it without the flag"):
        random_model(tiny_config(family, **settings), "hf_attn")


def test_an_unchecked_family_warns_and_points_at_the_check(monkeypatch):
    model, _ = model_pair("llama")
    with warnings.catch_warnings(action="error", category=UserWarning):
        model(SAMPLES[0][None])
    monkeypatch.delitem(families.FAMILIES, "llama")
    with pytest.warns(UserWarning, match="llama.*hf-attn check"):
        model(SAMPLES[0][None])
