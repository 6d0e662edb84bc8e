"""The fused loss of a model that someone has changed between its last layer and its loss."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.helpers import rescale_adapter_scale
from torch import nn

from hf_attn import PackingCollator, UnsupportedError, patch, sequence_logprobs
from hf_attn.models.parts import model_parts
from tests.helpers import (
    assert_same,
    assert_same_gradients,
    labelled,
    patched_pair,
    random_samples,
)
from tests.models.support import loaded_pair
from tests.patches.test_prefixes import logprobs_alone, random_tree

SAMPLES = [ids for ids in random_tree(3) if len(ids) > 1]
TARGETS = sum(len(ids) - 1 for ids in SAMPLES)
BATCHES = {
    "padded": labelled(SAMPLES),
    "packed": PackingCollator()(SAMPLES),
    "tree": PackingCollator(share_prefixes=True)(SAMPLES),
}


def squashed(output, name="last_hidden_state"):
    output[name] = output[name].tanh() + 0.2
    return output


class Squashing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.get_input_embeddings = inner, inner.get_input_embeddings

    def forward(self, *args, **kwargs):
        return squashed(self.inner(*args, **kwargs))


def hook(module):
    module.register_forward_hook(lambda _, __, output: squashed(output))


def replace_forward(model):
    stock = model.model.forward
    model.model.forward = lambda *args, **kwargs: squashed(stock(*args, **kwargs))


def hook_both(model):
    hook(model.model)
    model.lm_head.register_forward_pre_hook(lambda _, args: args[0] * 1.5)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.tanh() * 3)


CHANGES = {
    "a hook on the decoder": ("llama", lambda model: hook(model.model)),
    "hooks on the decoder and the head": ("llama", hook_both),
    "a module around the decoder": ("llama", lambda x: setattr(x, "model", Squashing(x.model))),
    "a hook on a composite's decoder": ("gemma3", lambda model: hook(model_parts(model)[1])),
    "a hook around a composite's decoder": ("gemma3", lambda model: hook(model.model)),
    "a forward around a composite's decoder": ("gemma3", replace_forward),
    "a scale on the model": ("cohere2", lambda model: setattr(model, "logit_scale", 0.4)),
    "a scale in the configuration": (
        "hyperclovax",
        lambda x: setattr(x.config, "logits_scaling", 0.4),
    ),
    "a cap": ("gemma2", lambda model: setattr(model.config, "final_logit_softcapping", 1.5)),
}


def assert_trains_as_alone(model, loss, eager):
    expected = -logprobs_alone(eager, SAMPLES).sum() / TARGETS
    assert_same(loss, expected)
    (loss + expected).backward()
    assert_same_gradients(model, eager)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("form", BATCHES)
def test_the_loss_follows_a_change_and_stays_fused(change, form):
    family, apply = CHANGES[change]
    model, eager = patched_pair(family)
    model(**BATCHES[form])  # so that nothing may be decided once and for all
    apply(model), apply(eager)
    output = model(**BATCHES[form])
    assert not isinstance(output.logits, torch.Tensor)
    assert_trains_as_alone(model, output.loss, eager)
    assert_same(sequence_logprobs(model, BATCHES[form]), logprobs_alone(eager, SAMPLES))


def test_a_trained_logit_scale_gets_its_gradient():
    model, eager = patched_pair("cohere2")
    for each in (model, eager):
        each.logit_scale = nn.Parameter(torch.tensor(0.4))
    assert_trains_as_alone(model, model(**BATCHES["packed"]).loss, eager)


def test_a_router_weight_set_on_the_model_holds():
    model, eager = patched_pair("mixtral", output_router_logits=True)
    model.router_aux_loss_coef = eager.router_aux_loss_coef = 2.0
    assert_same(model(**BATCHES["padded"]).loss, eager(**BATCHES["padded"]).loss)


def test_a_hook_on_a_language_model_that_holds_the_head_holds():
    model, eager = loaded_pair("llama4")
    for each in (model, eager):
        each.language_model.register_forward_hook(lambda _, __, out: squashed(out, "logits"))
    assert_trains_as_alone(model, model(**BATCHES["packed"]).loss, eager)


def test_log_probabilities_follow_a_hook_on_the_whole_model():
    model, eager = patched_pair("llama")
    for each in (model, eager):
        each.register_forward_hook(lambda _, __, output: squashed(output, "logits"))
    assert_same(sequence_logprobs(model, BATCHES["packed"]), logprobs_alone(eager, SAMPLES))


def test_a_compiled_model_follows_a_hook_on_its_decoder():
    torch.compiler.reset()
    model, eager = patched_pair("llama", num_hidden_layers=1)
    hook(model.model), hook(eager.model)
    compiled = torch.compile(model, backend="eager")
    assert_trains_as_alone(model, compiled(**BATCHES["packed"]).loss, eager)


@torch.no_grad()
def test_threads_that_meet_before_the_head_keep_their_own_hidden_states():
    (model, eager), meeting = patched_pair("llama"), threading.Barrier(2, timeout=60)

    def wait_for_the_other(*_):
        meeting.wait()

    model.model.register_forward_hook(wait_for_the_other)
    packs = [random_samples([5, 7], seed) for seed in range(2)]
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(
            lambda samples: sequence_logprobs(model, PackingCollator()(samples)), packs
        )
    assert_same(torch.cat(list(found)), logprobs_alone(eager, packs[0] + packs[1]))


@contextmanager
def without_dropout(model):
    yield model.get_output_embeddings().eval()
    model.train()


FOR_THE_FORWARD = {
    "rescaled": lambda model: rescale_adapter_scale(model, 0.25),
    "without dropout": without_dropout,
    "hooked": lambda x: x.get_output_embeddings().register_forward_hook(lambda *call: call[2] / 2),
}


@pytest.mark.parametrize("state", FOR_THE_FORWARD)
@pytest.mark.parametrize("use_dora", [False, True])
def test_backward_finds_an_adapted_head_as_its_forward_did(state, use_dora):
    def adapted(model):
        torch.manual_seed(1)
        dropout = 0.5 if state == "without dropout" else 0.0
        settings = {"init_lora_weights": False, "use_dora": use_dora, "lora_dropout": dropout}
        return get_peft_model(model, LoraConfig(target_modules=["lm_head"], **settings)).train()

    model, eager = map(adapted, patched_pair("llama"))
    with FOR_THE_FORWARD[state](model), FOR_THE_FORWARD[state](eager):
        ours, theirs = model(**BATCHES["packed"]).loss, logprobs_alone(eager, SAMPLES).sum()
    (ours - theirs / TARGETS).backward()
    assert_same_gradients(model, eager)
    head = model.get_output_embeddings()
    assert head.training and head.scaling == {"default": 1.0} and not head._forward_hooks


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("weight", ["lm_head.weight", "model.embed_tokens.weight"])
def test_a_second_derivative_is_exact_or_refused(fused, weight):
    def penalty(model, loss):
        (slope,) = torch.autograd.grad(loss, model.get_parameter(weight), create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.lm_head.weight)[0]

    model, eager = patched_pair("llama")
    loss = patch(model, fused_loss=fused)(**BATCHES["packed"]).loss
    if fused or weight != "lm_head.weight":
        with pytest.raises(UnsupportedError, match="create_graph"):
            penalty(model, loss)
    else:
        expected = penalty(eager, -logprobs_alone(eager, SAMPLES).sum() / TARGETS)
        assert_same(penalty(model, loss), expected)
