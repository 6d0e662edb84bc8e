"""Norms and MLPs in tiles of tokens. The copies to the host are tested on the pretend GPU."""

import pytest
import torch

from hf_attn import patch, unpatch
from hf_attn.layers import saved_tensors
from hf_attn.patches.lean_layers import offload_above
from tests.helpers import assert_same, assert_same_gradients, labelled, random_samples, tensor_sizes
from tests.layers.common import loaded, saved, with_lora

INNER, TILE = 1000, 4
BATCH = labelled(random_samples([19, 6]))


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(saved_tensors, "TILE_TOKENS", TILE)


def long(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    offload_above(patch(model), TILE)
    return model


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "qwen2_moe"])
@pytest.mark.parametrize(("lora", "reentrant"), [(True, False), (True, True), (False, False)])
def test_tiles_change_no_result(family, lora, reentrant, tmp_path):
    saved(tmp_path, family)
    settings = {"target_modules": ["q_proj", "o_proj"]} if "moe" in family else {}
    model, stock = (with_lora(x, **settings) if lora else x for x in map(loaded, [tmp_path] * 2))
    ours, theirs = long(model, reentrant)(**BATCH).loss, stock(**BATCH).loss
    assert_same(ours, theirs)
    (ours + theirs).backward()
    assert_same_gradients(model, stock)
    assert not any("hf_attn" in name for x in unpatch(model).modules() for name in vars(x))


@pytest.mark.parametrize("hooked", [False, True])
def test_the_mlp_holds_one_tile_unless_a_hook_may_need_the_whole_sample(hooked, tmp_path):
    model = long(with_lora(loaded(saved(tmp_path, intermediate_size=INNER))))
    if hooked:
        model.base_model.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    with tensor_sizes() as sizes:
        model(**BATCH).loss.backward()
    assert TILE * INNER in sizes and (25 * INNER in sizes) == hooked


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("tiled", [False, True])
def test_backward_sees_the_dropout_masks_of_the_forward(tiled, reentrant, tmp_path):
    """The gradient predicts how the loss changes when the masks are the same."""
    model = long(
        with_lora(loaded(saved(tmp_path), dtype=torch.float64), lora_dropout=0.5), reentrant
    )
    offload_above(model.double(), TILE if tiled else 100)
    trained = [x for x in model.parameters() if x.requires_grad]
    direction = [torch.randn_like(x) for x in trained]

    def result(step):
        for weight, change in zip(trained, direction, strict=True):
            weight.data += step * change
        torch.manual_seed(0)
        return model(input_ids=BATCH["input_ids"][:1]).logits.sin().sum()

    result(0).backward()
    slope = sum((x.grad * change).sum() for x, change in zip(trained, direction, strict=True))
    with torch.no_grad():
        assert_same((result(1e-6) - result(-2e-6)) / 2e-6, slope)
