"""LoRA on the routed tokens, against peft's own way of folding it into the weights."""

import copy
from functools import partial

import pytest
import torch
from peft import LoraConfig
from torch import nn
from torch._dynamo.utils import counters
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

from hf_attn import PackingCollator, patch, unpatch
from hf_attn.checks.conformance import TOLERANCES
from hf_attn.layers import mixture as layer
from hf_attn.layers.linear import Adapter
from hf_attn.training.compile import LayerCompiler
from tests.experts.support import STACKS, lora_on_experts, mixture
from tests.helpers import assert_same, assert_same_gradients, labelled, random_samples, tensor_sizes
from tests.layers.common import BATCH, assert_agree

# Plain; transposed, with biases; a norm and no gate; outside transformers' interface.
LAYOUTS = ["qwen3_moe", "gpt_oss", "ergo", "llama4_text"]


def pair(family="qwen3_moe", **settings):
    model, stock = (lora_on_experts(mixture(family, **settings)) for _ in range(2))
    return patch(model), stock


@pytest.fixture
def folds(monkeypatch):
    """Collects each stack into which peft folds an adapter."""
    names, register = [], nn.utils.parametrize.register_parametrization

    def noting(module, name, proxy):
        names.append(name)
        register(module, name, proxy)

    monkeypatch.setattr(nn.utils.parametrize, "register_parametrization", noting)
    return names


@pytest.mark.parametrize("family", LAYOUTS)
def test_it_has_pefts_gradients_and_folds_nothing(family, folds):
    model, stock = pair(family)
    ours = model(**BATCH, return_logits=True).logits
    assert not folds
    assert_same(ours, stock(**BATCH).logits)
    assert folds
    assert_agree(model, stock)


@pytest.mark.parametrize("family", LAYOUTS)
def test_experts_that_are_trained_themselves_have_the_stock_gradients(family):
    assert_agree(patch(mixture(family)), mixture(family))


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_a_gpus_grouped_kernel_takes_transposed_experts_at_a_usual_rank(family, monkeypatch):
    monkeypatch.setattr(layer, "_has_grouped_kernel", lambda *_: True)
    model, stock = (lora_on_experts(mixture(family), r=16) for _ in range(2))
    assert_agree(patch(model), stock)


def test_an_activation_in_fp32_leaves_the_products_in_half_precision():
    stack, x = layer.Stack(torch.randn(2, 8, 8)), torch.randn(3, 8).bfloat16()
    routing = torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1)
    for down in (stack, stack._replace(bias=torch.zeros(2, 8))):
        out = layer.mix_experts(x, *routing, up=stack, activation=torch.Tensor.float, down=down)
        assert out.dtype == torch.bfloat16


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_may_come_after_the_patch_and_be_checkpointed(reentrant, folds):
    model, stock = lora_on_experts(patch(mixture())), lora_on_experts(mixture())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(**BATCH).loss.backward()
    assert not folds
    stock(**BATCH).loss.backward()
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_it_follows_what_peft_does_to_the_adapters(family):
    def logits_after_each_change(model):
        torch.manual_seed(1)
        second = LoraConfig(
            target_modules=["o_proj"], target_parameters=STACKS[::2], init_lora_weights=False
        )
        with model.disable_adapter():
            yield model(BATCH["input_ids"]).logits
        for change in (
            partial(model.add_adapter, "second", second),
            partial(model.base_model.set_adapter, ["default", "second"]),
            model.merge_adapter,
            model.unmerge_adapter,
            model.unload,
        ):
            change()
            yield model(BATCH["input_ids"]).logits

    ours, theirs = (list(logits_after_each_change(model)) for model in pair(family))
    for found, expected in zip(ours, theirs, strict=True):
        assert_same(found, expected)


def test_a_copy_has_its_own_adapter_and_unpatch_gives_the_work_back_to_peft(folds):
    model, stock = pair()
    twin = copy.deepcopy(model)
    unpatch(model)(**BATCH)
    assert (
        folds and model.get_decoder().layers[0].mlp.experts.get_base_layer().config is model.config
    )
    for weight in model.parameters():
        weight.data.zero_()
    assert_agree(twin, stock)


@pytest.mark.parametrize("way", ["interface", "forward"])
def test_someone_elses_kernel_still_runs_and_gets_the_adapter(way, monkeypatch):
    def kernel(experts, *given):
        return 2 * grouped_mm_experts_forward(experts, *given)

    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS, "theirs", kernel)
    for each in (models := pair()):
        if way == "interface":
            each.config._experts_implementation = "theirs"
        else:
            experts = each.get_decoder().layers[0].mlp.experts.get_base_layer()
            experts.forward = partial(kernel, experts)
    assert_agree(*models)


def test_in_bf16_its_gradient_is_that_of_fp32_but_for_rounding():
    def gradient(model, dtype):
        block = model.get_decoder().layers[0].mlp
        torch.manual_seed(0)
        x, weights = torch.randn(40, model.config.hidden_size), torch.rand(40, 2)
        chosen = torch.rand(40, model.config.num_experts).topk(2).indices
        block.experts(x.to(dtype), chosen, weights).float().square().sum().backward()
        return torch.cat([x.grad.flatten() for x in block.parameters() if x.requires_grad])

    exact = gradient(lora_on_experts(mixture()), torch.float32)
    half = gradient(pair(dtype=torch.bfloat16)[0], torch.bfloat16)
    assert_same(half, exact, TOLERANCES[torch.bfloat16])


def test_under_autocast_no_copy_of_the_experts_is_made():
    model, _ = pair()
    block = model.get_decoder().layers[0].mlp
    with tensor_sizes() as sizes, torch.autocast("cpu", torch.bfloat16):
        block(torch.randn(1, 3, model.config.hidden_size)).sum().backward()
    assert max(sizes) < block.experts.get_base_layer().down_proj.numel()


def test_one_graph_serves_every_layer_and_every_routing():
    torch.compiler.reset()
    counters.clear()
    model, stock = pair()
    with LayerCompiler("eager").applied_to(model):
        for lengths in ([9, 4, 6], [30, 2]):
            samples = random_samples(lengths)
            ours = model(**PackingCollator()(samples), use_cache=False).loss
            (ours + stock(**labelled(samples)).loss).backward()
    assert_same_gradients(model, stock)
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


@pytest.mark.parametrize("grouped", [False, True])
def test_the_products_equal_a_loop_over_the_pairs(grouped, monkeypatch):
    """With the grouped kernel that a GPU takes, with dropout, and with an expert that is idle."""
    monkeypatch.setattr(layer, "_has_grouped_kernel", lambda *_: grouped)
    shapes = [(6, 8), (6, 2), (5, 12, 8), (5, 8, 12), (5, 3, 8), (5, 12, 3)]
    x, weights, up, down, a, b = inputs = [torch.randn(size).requires_grad_() for size in shapes]
    chosen = torch.rand(6, 4).topk(2).indices
    torch.manual_seed(1)
    first = layer.Stack(up, None, [Adapter(a, b, 0.5, 0.25)])
    ours = layer.mix_experts(
        x, chosen, weights, up=first, activation=torch.tanh, down=layer.Stack(down)
    )
    torch.manual_seed(1)
    masks, expected = iter(nn.functional.dropout(torch.ones(12, 8), 0.25)), torch.zeros(6, 8)
    for e in range(5):
        for token, k in (chosen == e).nonzero():
            inner = up[e] @ x[token] + 0.5 * b[e] @ a[e] @ (next(masks) * x[token])
            expected[token] += weights[token, k] * down[e] @ inner.tanh()
    assert_same(ours, expected)
    found, wanted = (torch.autograd.grad(y.square().sum(), inputs) for y in (ours, expected))
    for gradients in zip(found, wanted, strict=True):
        assert_same(*gradients)
