"""Qwen-VL models: packs of images, videos and text equal each sample alone under eager."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForImageTextToText

from hf_attn import PackingCollator, SeqInfo, observe, patch
from hf_attn.grids.positions import multimodal_position_ids
from hf_attn.integration import attention_function
from tests.helpers import assert_same, assert_same_gradients, model_pair
from tests.models.support import IMAGE, VIDEO, full_config, padded, processed

pytestmark = pytest.mark.filterwarnings("error:hf_attn is not known")

FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
PER_TOKEN = ("input_ids", "mm_token_type_ids")
# A number is that much text, a pair is an image's height and width, and a triple is a video.
CONTENTS = [[3, (6, 10), 4], [5], [(4, 4), 1, (3, 4, 6), 2, (2, 8), 3], [2, (2, 6, 2), 1]]


def vl_model(family, implementation):
    config = full_config(family)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return AutoModelForImageTextToText.from_config(config, attn_implementation=implementation)


def vl_pair(family):
    return vl_model(family, "hf_attn").train(), vl_model(family, "eager").train()


def samples_of(family, contents=CONTENTS):
    return [processed(family, content) for content in contents]


def positioned(model, samples):
    return [{**s, "position_ids": multimodal_position_ids(model, s)} for s in samples]


def assert_equals_alone(model, logits, eager, samples):
    """Alone, the model works out the positions by itself."""
    expected = torch.cat([eager(**sample, use_cache=False).logits[0] for sample in samples])
    assert_same(logits, expected)
    targets = torch.cat([sample["input_ids"][0] for sample in samples]).roll(-1)
    for each, result in ((model, logits), (eager, expected)):
        each.zero_grad()
        F.cross_entropy(result, targets).backward()
    assert_same_gradients(model, eager)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_vl_moe"])
@pytest.mark.parametrize(
    "form", ["collator", "filler", "four axes", "three axes", "cu_seq_lens", "no positions"]
)
def test_a_pack_of_images_videos_and_text_equals_each_sample_alone(family, form):
    (model, eager), samples = vl_pair(family), samples_of(family)
    collator = PackingCollator(pad_to_multiple_of=128 if form == "filler" else None)
    batch = collator(positioned(model, samples))
    if form in ("four axes", "three axes", "cu_seq_lens"):
        ends = batch.pop("seq_info").cu_seqlens_q
    if form == "cu_seq_lens":
        batch.update(cu_seq_lens_q=ends, cu_seq_lens_k=ends)
    if form == "three axes":
        batch["position_ids"] = batch["position_ids"][1:]
    if form == "no positions":
        del batch["position_ids"]
    with observe(model) as forwards:
        logits = model(**batch).logits[batch["input_ids"] > 0]
    assert forwards[0].query_lengths == tuple(s["input_ids"].shape[1] for s in samples)
    assert_equals_alone(model, logits, eager, samples)


@pytest.mark.parametrize("seed", range(6))
def test_random_packs_equal_each_sample_alone(seed):
    rng, family = random.Random(seed), FAMILIES[seed % 3]

    def item():
        size = 2 * rng.randint(1, 5), 2 * rng.randint(1, 5)
        return rng.choice([rng.randint(1, 6), size, (rng.randint(1, 3), *size)])

    contents = [[item() for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(2, 4))]
    (model, eager), samples = vl_pair(family), samples_of(family, contents)
    logits = model(**PackingCollator()(positioned(model, samples))).logits[0]
    assert_equals_alone(model, logits, eager, samples)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_equals_each_sample_alone(family, side):
    (model, eager), samples = vl_pair(family), samples_of(family)
    batch = padded(samples, side)
    assert_equals_alone(model, model(**batch).logits[batch["input_ids"] > 0], eager, samples)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5"])
@pytest.mark.parametrize("loaded_with", ["sdpa", "hf_attn"])
def test_a_patched_model_is_exact_packed_and_padded(family, loaded_with):
    model, eager = patch(vl_model(family, loaded_with)).train(), vl_model(family, "eager").train()
    samples = samples_of(family)
    for batch in (PackingCollator()(positioned(model, samples)), padded(samples, "right")):
        logits = model(**batch, return_logits=True).logits
        assert_equals_alone(model, logits[batch["input_ids"] > 0], eager, samples)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_same_boundaries(reentrant):
    (model, eager), samples = vl_pair("qwen2_5_vl"), samples_of("qwen2_5_vl")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    logits = model(**PackingCollator()(positioned(model, samples)), use_cache=False).logits[0]
    assert_equals_alone(model, logits, eager, samples)


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_equals_eagers(family):
    batch = padded(samples_of(family), "left")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (
        model.eval().generate(**batch, **options, suppress_tokens=[0, IMAGE, VIDEO]).logits
        for model in vl_pair(family)
    )
    assert_same(torch.stack(ours), torch.stack(theirs))


def test_a_tower_layer_is_one_call_and_its_boundaries_are_read_once(monkeypatch):
    model, seen = copy.deepcopy(vl_model("qwen2_5_vl", "hf_attn")), []
    run = attention_function.run_attention
    model.model.visual.blocks.append(model.model.visual.blocks[0])

    def spy(*tensors, config, context):
        seen.append(context.slices.seq_info)
        return run(*tensors, config=config, context=context)

    monkeypatch.setattr(attention_function, "run_attention", spy)
    sample = processed("qwen2_5_vl", [(6, 6), (2, 4)])
    model.model.visual(sample["pixel_values"], sample["image_grid_thw"])
    windows, images = SeqInfo.from_lengths([16, 8, 8, 4, 8]), SeqInfo.from_lengths([36, 8])
    assert seen == [windows, images, windows] and seen[0] is seen[2]


@pytest.mark.parametrize(("first", "then"), [("eager", "hf_attn"), ("hf_attn", "eager")])
def test_the_attention_can_be_switched_after_loading(first, then):
    model, eager = vl_model("qwen2_5_vl", first), vl_model("qwen2_5_vl", "eager")
    model.set_attn_implementation(then)
    # The text is as long as the image has patches, so its boundaries would fit the tower too.
    samples = samples_of("qwen2_5_vl", [[(4, 4), 2], [8]] if then == "hf_attn" else CONTENTS[2:3])
    logits = model(**PackingCollator()(positioned(model, samples))).logits[0]
    assert_equals_alone(model, logits, eager, samples)


def test_a_tower_that_loses_the_boundaries_is_refused_and_the_advice_works():
    model, samples = vl_model("qwen2_vl", "hf_attn"), samples_of("qwen2_vl")
    batch, layer = PackingCollator()(positioned(model, samples)), model.model.visual.blocks[0].attn
    stock = layer.forward
    layer.forward = lambda x, cu_seqlens, position_embeddings, **_: stock(
        x, cu_seqlens, position_embeddings=position_embeddings
    )
    with pytest.raises(ValueError, match="images would see each other"):
        model(**batch)
    model = vl_model("qwen2_vl", {"text_config": "hf_attn", "vision_config": "sdpa"})
    assert_equals_alone(model, model(**batch).logits[0], vl_model("qwen2_vl", "eager"), samples)


def test_an_image_s_positions_are_not_taken_for_a_pack():
    samples = positioned(vl_model("qwen2_vl", "eager"), samples_of("qwen2_vl"))
    for count in (1, 2):
        positions = PackingCollator()(samples[:count])["position_ids"]
        for axes in (positions, positions[1:]):
            assert len(SeqInfo.from_position_ids(axes).lengths) == count


def test_samples_may_be_lists_padded_or_have_three_axes():
    model, samples = vl_model("qwen2_5_vl", "eager"), samples_of("qwen2_5_vl")
    expected = PackingCollator()(positioned(model, samples))
    keys = {key for sample in samples for key in sample}
    rows = []
    for sample in samples:  # as a dataset holds them, with None for what a row lacks
        row = {key: sample[key].tolist() if key in sample else None for key in keys}
        row.update({key: [0, 0, *row[key][0]] for key in PER_TOKEN})
        row["attention_mask"] = [int(token > 0) for token in row["input_ids"]]
        rows.append({**row, "position_ids": multimodal_position_ids(model, row)[1:].tolist()})
    batch = PackingCollator()(rows)
    assert batch.pop("seq_info") == expected.pop("seq_info") and batch.keys() == expected.keys()
    assert all(torch.equal(batch[key], expected[key]) for key in batch)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"position_ids": None}, "sample 0 has pixel_values but no position_ids.*multimodal_pos"),
        ({"image_grid_thw": None}, "pixel_values but no image_grid_thw"),
        ({"pixel_values": None}, "counts 16 patches.* 0 rows"),
        ({"pixel_values": torch.zeros(15, 24)}, "counts 16 patches.* 15 rows"),
        ({"position_ids": torch.zeros(2, 7).long()}, "1, 3 or 4 axes"),
    ],
)
def test_the_collator_refuses_what_it_cannot_pack_exactly(change, message):
    sample = {**processed("qwen2_vl", [1, (4, 4)]), "position_ids": torch.arange(7)}
    with pytest.raises(ValueError, match=message):
        PackingCollator()([{**sample, **change}])


def test_positions_need_one_whole_sample_and_a_model_that_has_them():
    with torch.device("meta"):
        model = vl_model("qwen2_vl", "eager")
    sample = processed("qwen2_vl", [1, (4, 4)])
    assert multimodal_position_ids(model, sample).tolist() == [
        [0, 1, 2, 3, 4, 5, 6],
        [0, 1, 2, 2, 2, 2, 4],
        [0, 1, 2, 2, 3, 3, 4],
        [0, 1, 2, 3, 2, 3, 4],
    ]
    for change, message in (
        ({"mm_token_type_ids": None}, "no mm_token_type_ids"),
        ({key: sample[key][:, :4] for key in PER_TOKEN}, "do not truncate"),
        ({"input_ids": sample["input_ids"].repeat(2, 1)}, "one dimension"),
        ({"attention_mask": [1, 2, 2, 2, 2, 2, 2]}, "one at a time"),
    ):
        with pytest.raises(ValueError, match=message):
            multimodal_position_ids(model, {**sample, **change})
    with pytest.raises(ValueError, match="no multi-axis positions"):
        multimodal_position_ids(model_pair("llama")[0], sample)
