"""A checkpoint with a vision tower gets all that its text decoder gets."""

from contextlib import nullcontext

import pytest
import torch

from hf_attn import PackedTrainer, PackingCollator, UnsupportedError, multimodal_position_ids, patch
from hf_attn.checks.tiny import random_model
from hf_attn.models.capabilities import capabilities
from hf_attn.models.families import FAMILIES
from tests.helpers import assert_same, assert_same_gradients, random_samples, tiny_config
from tests.models.support import (
    OTHER_TOWERS,
    QWEN_TOWERS,
    assert_trains_as_alone,
    load,
    loaded_pair,
    loss_alone,
    padded,
    processed,
    tokens_computed,
    with_labels,
)
from tests.patches.test_prefixes import distinct, random_tree
from tests.short_runs import arguments, run_module, weights

COMPOSITES = [*QWEN_TOWERS, *OTHER_TOWERS]
SHARING = [family for family in COMPOSITES if not FAMILIES[family].top_k]
CONTENTS = [[3, (4, 4), 4], [5], [1, (4, 4), 2, (4, 4), 9]]
TREE = random_tree(3)


def as_samples(rows):
    return [{"input_ids": ids[None]} for ids in rows]


def count_tokens(samples):
    return sum(sample["input_ids"].numel() for sample in samples)


def skip_unless_it_packs(model):
    if reason := capabilities(model).why_not_pack:
        assert "upgrade transformers" in reason
        pytest.skip(reason)


@pytest.mark.filterwarnings("error::UserWarning:hf_attn")
@pytest.mark.parametrize("family", COMPOSITES)
def test_text_is_unpadded_or_packed_and_its_loss_fused(family):
    model, eager = loaded_pair(family)
    skip_unless_it_packs(model)
    samples, seen = [processed(family, [n]) for n in (14, 2, 9)], tokens_computed(model)
    side = "left" if capabilities(model).relative_positions else "right"
    for batch in (with_labels(padded(samples, side)), PackingCollator()(samples)):
        assert_trains_as_alone(model, model(**batch), eager, samples)
    assert seen == [25, 25]


@pytest.mark.parametrize("family", SHARING)
def test_prefixes_of_text_are_computed_once(family):
    model, eager = loaded_pair(family, share_prefixes=True)
    samples, seen = as_samples(TREE), tokens_computed(model)
    tree = PackingCollator(share_prefixes=True)(samples)
    for batch in (tree, with_labels(padded(samples, "right"))):
        assert_trains_as_alone(model, model(**batch), eager, samples)
    assert seen == [distinct(TREE)] * 2


@pytest.mark.filterwarnings("ignore:This attention mask", "ignore:hf_attn. prefixes are not shared")
@pytest.mark.parametrize("family", COMPOSITES)
def test_a_batch_with_images_keeps_the_fused_loss(family):
    model, eager = loaded_pair(family, share_prefixes=True)
    skip_unless_it_packs(model)
    samples, seen = [processed(family, content) for content in CONTENTS], tokens_computed(model)
    # The same ids with another image: nothing of it may be shared.
    samples.append({**samples[0], "pixel_values": torch.rand_like(samples[0]["pixel_values"])})
    batch = with_labels(padded(samples, "right"))
    assert_trains_as_alone(model, model(**batch), eager, samples)
    # In Gemma an image's tokens see each other, which takes the padded batch's own mask.
    in_full = family.startswith("gemma")
    assert seen == [batch["input_ids"].numel() if in_full else count_tokens(samples)]
    if family in QWEN_TOWERS:
        rows = [{**x, "position_ids": multimodal_position_ids(model, x)} for x in samples]
        assert_trains_as_alone(model, model(**PackingCollator()(rows)), eager, samples)


def test_a_compiled_layer_lets_the_tokens_of_an_image_see_each_other():
    torch.compiler.reset()
    model, eager = loaded_pair("gemma3")
    model.get_decoder().layers[0].compile(fullgraph=True, backend="eager")
    samples = [processed("gemma3", content) for content in CONTENTS]
    assert_trains_as_alone(model, model(**PackingCollator()(samples)), eager, samples)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe", "qwen4_moe"])
def test_the_router_loss_is_the_stock_model_s(family):
    model, eager = loaded_pair(family)
    batch = with_labels(padded([processed(family, x) for x in CONTENTS], "right"))
    ours, theirs = (each(**batch, output_router_logits=True) for each in (model, eager))
    assert_same(ours.aux_loss, theirs.aux_loss)
    assert_same(ours.loss, theirs.loss, 1e-6)
    ours.loss.backward(), theirs.loss.backward()
    assert_same_gradients(model, eager)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "llama4", "mistral3", "qwen3_vl"])
@pytest.mark.parametrize("patched", [True, False])
@torch.no_grad()
def test_outputs_come_back_in_the_caller_s_shape(family, patched):
    model = patch(load(family)) if patched else load(family, attn_implementation="hf_attn")
    models = model.eval(), load(family, attn_implementation="eager").eval()
    batch = padded(as_samples(random_samples([7, 3, 12])), "left")
    for kept in (2, torch.tensor([9, 11])):
        assert_same(*(each(**batch, logits_to_keep=kept).logits for each in models))
    real = batch["attention_mask"].bool()
    states = (each(**batch, output_hidden_states=True).hidden_states for each in models)
    assert_same(*(torch.stack(layers)[:, real] for layers in states))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_same(*(torch.stack(each.generate(**batch, **options).logits) for each in models))


@torch.no_grad()
def test_gemma_4_s_shared_keys_and_its_cache_keep_their_rows():
    models = [each.eval() for each in loaded_pair("gemma4")]
    batch = padded(as_samples(random_samples([7, 3, 12])), "left")
    shared = (each(**batch, return_shared_kv_states=True).shared_kv_states for each in models)
    assert_same(*(states["full_attention"][0][:, :, -3:] for states in shared))
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
    step = {"input_ids": torch.full((3, 1), 9), "attention_mask": mask}
    assert_same(*(each(**step, past_key_values=each(**batch)[1]).logits for each in models))


def test_embeddings_given_beside_equal_ids_are_not_shared():
    model, eager = loaded_pair("qwen3_5", share_prefixes=True)
    batch = {"input_ids": torch.full((2, 5), 7), "inputs_embeds": torch.randn(2, 5, 64)}
    try:
        expected = eager(**batch).logits
    except ValueError:
        pytest.skip("this transformers refuses both at once")
    assert_same(model(**batch).logits, expected)


def test_an_undeclared_composite_shares_nothing_by_its_ids():
    """Only its own forward knows which of its arguments go into the embeddings."""
    with pytest.warns(UserWarning, match="does not know all of"):
        model = patch(random_model(tiny_config("llava_next"), "sdpa"), share_prefixes=True)
    seen = tokens_computed(model)
    model(input_ids=torch.full((2, 5), 7), use_cache=False)
    assert seen == [10]


@pytest.mark.parametrize("family", ["gemma4", "llama4", "mistral3", "qwen3_5", "qwen3_vl"])
def test_the_trainer_shares_prefixes(family, tmp_path):
    model, eager = load(family), load(family, attn_implementation="eager")
    seen, before = tokens_computed(model), weights(model)
    settings = {"optim": "sgd", "learning_rate": 1.0, "weight_decay": 0.0, "max_grad_norm": 0.0}
    settings |= {"max_steps": 1, "tokens_per_step": 999, "max_tokens": 99, "share_prefixes": True}
    samples = as_samples(TREE)
    PackedTrainer(model, arguments(tmp_path, **settings), None, samples).train()
    assert seen == [distinct(TREE)]
    loss_alone(eager, samples).backward()
    trained = [name for name, weight in eager.named_parameters() if weight.grad is not None]
    moved = [(before[name] - model.get_parameter(name)).flatten() for name in trained]
    expected = [eager.get_parameter(name).grad.flatten() for name in trained]
    assert_same(torch.cat(moved), torch.cat(expected))


@pytest.mark.parametrize("max_tokens", [20, 99])
def test_the_trainer_shares_nothing_beside_an_image(max_tokens, tmp_path):
    model, eager = load("qwen3_vl"), load("qwen3_vl", attn_implementation="eager")
    samples = [processed("qwen3_vl", content) for content in CONTENTS]
    samples.append({**samples[0], "pixel_values": torch.rand_like(samples[0]["pixel_values"])})
    rows = [{**x, "position_ids": multimodal_position_ids(model, x)} for x in samples]
    settings = {"max_steps": 1, "tokens_per_step": 999, "max_tokens": max_tokens}
    trainer = PackedTrainer(model, arguments(tmp_path, **settings, share_prefixes=True), None, rows)
    assert trainer.train().training_loss == pytest.approx(loss_alone(eager, samples).item(), 1e-5)


@pytest.mark.parametrize("reentrant", [True, False])
def test_reused_keys_get_their_gradients_under_checkpointing_or_refuse_it(reentrant):
    (model, eager), samples = loaded_pair("gemma4"), as_samples(random_samples([7, 3]))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with (
        pytest.raises(UnsupportedError, match="use_reentrant=False") if reentrant else nullcontext()
    ):
        assert_trains_as_alone(model, model(**PackingCollator()(samples)), eager, samples)


def test_ranks_train_together_when_only_some_have_an_image(tmp_path):
    """Under DDP, and under FSDP2 as transformers and as accelerate lay it out."""
    ended = run_module("tests.models.ranks", tmp_path)
    assert ended.returncode == 0, ended.stderr[-4000:]
