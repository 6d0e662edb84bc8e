"""What each model type gets, and that the manual says so."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from transformers import masking_utils
from transformers.models.auto import modeling_auto

from hf_attn import PackingCollator, UnsupportedError, patch
from hf_attn.models.capabilities import capabilities
from hf_attn.models.families import FAMILIES
from tests.helpers import (
    labelled,
    model_pair,
    pad,
    patched_pair,
    random_samples,
    tiny_config,
)
from tests.models.support import assert_trains_as_alone, tokens_computed
from tests.patches.test_prefixes import distinct, random_tree

# Every type that generates text, with its class. A composite's is the one with the tower.
CLASSES = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
)
NAMED = [name for name in CLASSES if re.search("llama|qwen|mi(ni)?stral|mixtral", name)]
WITH_A_TALKER = ["qwen2_5_omni", "qwen3_omni_moe"]
COLUMNS = ["pack", "unpad", "fuse_loss", "share", "chunk", "slice"]


def build(name):
    config = tiny_config(name)
    if name == "qwen3_omni_moe":  # whose default configuration lacks these
        config.talker_config.spatial_merge_size = 2
        config.talker_config.text_config.shared_expert_intermediate_size = 32
    torch.manual_seed(0)
    return getattr(transformers, CLASSES[name])(config)


@cache
def reasons(name):
    with torch.device("meta"):
        can = capabilities(build(name))
    return [getattr(can, f"why_not_{column}") for column in COLUMNS]


def documented():
    """For each model type in the manual's table, whether it has a yes in each column."""
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    table = page[page.index("| model types |") :].split("\n\n")[0]
    rows = [line.split(" | ") for line in table.splitlines()[2:]]
    return {
        name: [{"yes": True, "no": False}[cell] for cell in cells[: len(COLUMNS)]]
        for names, *cells in rows
        for name in re.findall(r"`(\w+)`", names)
    }


@pytest.mark.parametrize("name", [name for name in NAMED if name not in WITH_A_TALKER])
def test_every_llama_qwen_and_mistral_gets_everything_or_a_reason_of_its_own(name):
    assert name in FAMILIES
    for reason in filter(None, reasons(name)):
        assert not re.search("knows only|does not know", reason)


@pytest.mark.parametrize("name", WITH_A_TALKER)
def test_a_model_with_a_talker_says_to_patch_its_parts(name):
    with torch.device("meta"), pytest.raises(UnsupportedError, match="each language model by"):
        capabilities(build(name))


@pytest.mark.skipif(
    not hasattr(masking_utils, "create_compression_mask"), reason="The table is for 5.27."
)
def test_the_manual_s_table_says_what_each_type_gets():
    table = documented()
    assert table.keys() >= {*NAMED} - {*WITH_A_TALKER}
    assert table == {name: [reason is None for reason in reasons(name)] for name in table}


def test_a_type_that_is_not_listed_is_trained_one_sample_at_a_time(monkeypatch):
    monkeypatch.delitem(FAMILIES, "llama")
    can = capabilities(build("llama"))
    assert can.max_pack_tokens == 1 and "mix tokens" in can.why_not_pack


@pytest.mark.parametrize(
    ("name", "settings", "side"),
    [
        ("nemotron_h", {"use_bias": True}, "left"),
        ("zaya", {"attention_bias": True}, "left"),
        ("inkling_text", {"log_scaling_n_floor": 4}, "left"),
        ("bamba", {"z_loss_coefficient": 0.1}, "right"),
    ],
)
def test_a_setting_that_lets_padding_count_refuses_it(name, settings, side):
    with pytest.raises(UnsupportedError, match="lets padding on"):
        model_pair(name, **settings)[0](**pad(random_samples([3, 9]), side))


def test_a_speech_model_s_decoder_shares_prefixes_and_fuses_its_loss():
    model, eager, rows = patch(build("qwen3_asr")), build("qwen3_asr"), random_tree(3)
    eager.set_attn_implementation("eager")
    seen, output = tokens_computed(model), model(**PackingCollator(share_prefixes=True)(rows))
    assert_trains_as_alone(model, output, eager, [{"input_ids": ids[None]} for ids in rows])
    assert seen == [distinct(rows)]


def test_bidirectional_attention_shares_no_prefixes():
    model, eager = patched_pair("gemma4_text", use_bidirectional_attention="all")
    batch = labelled(random_tree(3))
    with pytest.warns(UserWarning, match="not shared, as its attention is bidirectional"):
        loss = patch(model, share_prefixes=True)(**batch).loss
    torch.testing.assert_close(loss, eager(**batch).loss)
    assert "bidirectional" in capabilities(model).why_not_slice
