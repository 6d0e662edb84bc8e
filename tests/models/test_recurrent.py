"""Packs and prefix trees in models whose layers carry a state along the sample."""

import copy
import inspect
import sys
from types import MethodType

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import masking_utils

from hf_attn import PackingCollator, patch
from hf_attn.patches import recurrent
from tests.helpers import assert_equals_alone, pad, random_samples
from tests.models.support import load, loaded_pair, tokens_computed
from tests.parallel.steps import (
    assert_same_gradient,
    checkpointing,
    forward_sizes,
    gradient,
    one_step,
    with_labels,
)
from tests.parallel.trees import deep_tree, distinct_tokens, episode
from tests.patches.test_prefixes import distinct, random_tree
from tests.short_runs import mean_loss

pytestmark = pytest.mark.filterwarnings("error::UserWarning:hf_attn")
SHARED = PackingCollator(share_prefixes=True)
HYBRIDS = ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]
# Each token is a fork, so that a convolution's history comes from three different pieces.
COMB = [torch.tensor([*range(10, 10 + depth), 50 + depth]) for depth in range(1, 8)]


def delta_layers(model):
    return [module for name, module in model.named_modules() if name.endswith(".linear_attn")]


def assert_shares_exactly(model, eager, samples):
    logits = model(**SHARED(samples), return_logits=True).logits[0]
    assert_equals_alone(model, logits, eager, samples)


def assert_trains_in_chunks(model, eager, rows, **settings):
    """Returns each forward's tokens, and whether it had gradients."""
    for each in (model, eager):
        each.zero_grad()
        for layer in delta_layers(each):
            layer.A_log.data.fill_(-5)  # so that a state outlasts a few tokens
    sizes = forward_sizes(model)
    ours = one_step(model, rows, {"share_prefixes": True, **settings})[1]
    assert_same_gradient(ours, gradient(eager, mean_loss(eager, rows)))
    eager.load_state_dict(model.state_dict())
    assert max(sizes)[0] <= settings["max_tokens"] and not all(grad for _, grad in sizes)
    return sizes


def tokens_projected(model):
    """A list that gains the number of tokens in each call of the first recurrent layer."""
    counts = []
    projection = delta_layers(model)[0].out_proj
    projection.register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[1]))
    return counts


@pytest.fixture
def float64_pair(monkeypatch):
    """`loaded_pair` without the model's own casts to fp32.

    Now and then a gated norm or an n-gram gate gets an input near 0, and multiplies fp32's rounding
    by a thousand.
    """

    class Torch:
        float = float32 = torch.float64

        def __getattr__(self, name):
            return getattr(torch, name)

    def pair(family):
        models = [model.double() for model in loaded_pair(family)]
        for model in models:
            model.config._experts_implementation = "eager"
        monkeypatch.setattr(sys.modules[type(models[0]).__module__], "torch", Torch())
        monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
        return models

    return pair


@pytest.fixture
def kernels(monkeypatch):
    """`kernels(model, libraries)` stands in for them, with their interfaces and their limits."""

    def install(model, libraries):
        source = sys.modules[type(delta_layers(model)[0]).__module__]
        rule = inspect.unwrap(source.torch_chunk_gated_delta_rule)
        convolve = inspect.unwrap(source.causal_conv1d_fn)

        def chunk_rule(*inputs, g, beta, initial_state, output_final_state, cu_seqlens, **_):
            lengths = [g.shape[1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
            assert len(g) == 1 and min(lengths) > 0
            starts = [None] * len(lengths) if initial_state is None else initial_state.split(1)
            parts = zip(*(x.split(lengths, dim=1) for x in (*inputs, g, beta)), starts, strict=True)
            options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
            outputs, ends = zip(
                *(rule(*part, initial_state=start, **options) for *part, start in parts),
                strict=True,
            )
            return torch.cat(outputs, dim=1), torch.cat(ends) if output_final_state else None

        def convolution(x, *weights, activation, seq_idx=None, **_):
            assert seq_idx is None or recurrent.CONVOLUTION in libraries
            lengths = [x.shape[2]] if seq_idx is None else seq_idx[0].bincount().tolist()
            parts = [convolve(part, *weights, activation) for part in x.split(lengths, dim=2)]
            return torch.cat(parts, dim=2)

        def decoding(*_, **__):
            raise NotImplementedError("the decoding kernels have no backward pass")

        def has_kernels(_, needed=(recurrent.RULE, recurrent.CONVOLUTION)):
            return set(needed) <= set(libraries)

        monkeypatch.setattr(recurrent, "has_kernels", has_kernels)
        monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", chunk_rule)
        monkeypatch.setattr(source, "causal_conv1d_fn", convolution)
        monkeypatch.setattr(source, "torch_recurrent_gated_delta_rule", decoding)
        monkeypatch.setattr(source, "causal_conv1d_update", decoding)

    return install


@pytest.mark.parametrize("seed", range(6))
def test_a_random_tree_is_computed_once_and_equals_each_sample_alone(seed, float64_pair):
    (model, eager), samples = float64_pair(HYBRIDS[seed % 3]), random_tree(seed, count=9)
    if seed > 2:
        model.gradient_checkpointing_enable({"use_reentrant": seed == 4})
    projected = tokens_projected(model)
    logits = model(**SHARED(samples), return_logits=True).logits[0]
    assert sum(projected) == distinct(samples) < sum(map(len, samples))
    assert_equals_alone(model, logits, eager, samples)


def test_a_tree_that_forks_at_every_token():
    assert_shares_exactly(*loaded_pair("qwen3_5_text"), COMB)


def test_a_fork_inside_a_chunk_of_the_recurrence():
    prompt, *answers = random_samples([70, 66, 3])
    assert_shares_exactly(*loaded_pair("qwen3_next"), [torch.cat([prompt, x]) for x in answers])


def test_the_rows_of_a_padded_batch_are_shared():
    (model, eager), samples = loaded_pair("qwen3_next", share_prefixes=True), random_tree(3)
    batch, seen = pad(samples, "left"), tokens_computed(model)
    assert_equals_alone(model, model(**batch).logits[batch["input_ids"] > 0], eager, samples)
    assert seen == [distinct(samples)]


def test_a_copy_with_adapters_shares_too():
    def adapted(model):
        torch.manual_seed(1)
        lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return copy.deepcopy(get_peft_model(model, lora))

    assert_shares_exactly(*map(adapted, loaded_pair("qwen3_5_text")), random_tree(3))


def test_hooks_that_others_add_later_act_on_the_whole_row():
    def scale_input(_, args, kwargs):
        return args, {**kwargs, "hidden_states": 1.5 * kwargs["hidden_states"]}

    model, eager = loaded_pair("qwen3_5_text")
    for each in (model, eager):
        layer = delta_layers(each)[0]
        layer.register_forward_pre_hook(scale_input, with_kwargs=True)
        layer.register_forward_hook(lambda _, __, output: output + 1, prepend=True)
    assert_shares_exactly(copy.deepcopy(model), eager, random_tree(3))


@pytest.mark.parametrize("family", HYBRIDS[:2])
def test_the_kernels_take_all_the_pieces_of_a_depth_in_one_call(family, kernels):
    model, eager = loaded_pair(family)
    kernels(model, [recurrent.RULE, recurrent.CONVOLUTION])
    projected = tokens_projected(model)
    groups = [[prompt, *answer] for prompt in (5, 6, 7) for answer in ([8], [9, 10], [11, 12, 13])]
    assert_shares_exactly(model, eager, list(map(torch.tensor, groups)))
    assert len(projected) == 2
    for samples in (COMB, random_tree(1, count=9)):
        assert_shares_exactly(model, eager, samples)


def test_a_pack_is_one_call_even_without_the_convolution_s_kernel(kernels):
    (model, eager), samples = loaded_pair("qwen3_5_text"), random_samples([7, 1, 3, 5])
    kernels(model, [recurrent.RULE])
    projected = tokens_projected(model)
    logits = model(**PackingCollator()(samples), return_logits=True).logits[0]
    assert len(projected) == 1
    assert_equals_alone(model, logits, eager, samples)


@pytest.mark.parametrize("before_the_patch", [True, False])
def test_a_replaced_forward_runs_and_needs_neither_boundaries_nor_states(before_the_patch, kernels):
    """Hub kernels bind their own forward to the layer, and remove it again, on each `train()`."""

    def replace_forward(model):
        def forward(layer, hidden_states, **ignored):
            return 2 * type(layer).forward(layer, hidden_states)

        for layer in delta_layers(model):
            layer.forward = MethodType(forward, layer)
        return model

    model, eager = load("qwen3_5_text"), load("qwen3_5_text", attn_implementation="eager")
    model = patch(replace_forward(model)) if before_the_patch else replace_forward(patch(model))
    kernels(model, [recurrent.RULE, recurrent.CONVOLUTION])
    samples = random_tree(3)
    logits = model(**PackingCollator()(samples), return_logits=True).logits[0]
    assert_equals_alone(model, logits, replace_forward(eager), samples)
    assert_shares_exactly(model, eager, samples)
    assert_trains_in_chunks(model, eager, episode(4), max_tokens=12)
    for layer in (*delta_layers(model), *delta_layers(eager)):
        del layer.forward
    assert_shares_exactly(model, eager, samples)


@pytest.mark.parametrize("family", ["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"])
def test_qwen4_keeps_states_n_grams_and_chosen_keys_in_their_sample(family, float64_pair):
    model, eager = float64_pair(family)
    model.gradient_checkpointing_enable()
    samples = random_samples([30, 1, 3, 17, 12])
    samples[3][2] = 9  # the end-of-text token, at which n-grams start anew
    batch = PackingCollator()(samples)
    if not hasattr(masking_utils, "create_compression_mask"):
        with pytest.raises(ValueError, match="upgrade transformers"):
            model(**batch)
        return
    assert_equals_alone(model, model(**batch, return_logits=True).logits[0], eager, samples)
    assert_shares_exactly(model, eager, [torch.tensor(ids) for ids in deep_tree(1)])


@pytest.mark.parametrize("seed", range(10))
def test_states_are_carried_through_a_random_tree_in_chunks(seed, float64_pair, kernels):
    family = [*HYBRIDS[:2], "qwen4_text", "qwen4_exp_text", "qwen3_5_text"][seed % 5]
    if "qwen4" in family and not hasattr(masking_utils, "create_compression_mask"):
        pytest.skip("this transformers cannot tell Qwen4's indexer of packed samples")
    (model, eager), samples = float64_pair(family), deep_tree(seed, count=8)
    if seed % 5 == 4:
        kernels(model, [recurrent.RULE, recurrent.CONVOLUTION])
    settings = {"max_tokens": [13, 7, 10, 3][seed % 4], **checkpointing(seed)}
    sizes = assert_trains_in_chunks(model, eager, with_labels(samples, seed), **settings)
    assert sum(tokens for tokens, grad in sizes if grad) == distinct_tokens(samples)


def test_a_long_sample_runs_in_chunks(float64_pair):
    rows = with_labels([random_samples([41])[0].tolist()], seed=0)
    assert_trains_in_chunks(*float64_pair("qwen3_5_text"), rows, max_tokens=8, share_prefixes=False)
