"""The router loss of a step is that of one stock forward over all its samples."""

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from transformers.models.mixtral import modeling_mixtral

import hf_attn
from hf_attn.errors import UnsupportedError
from tests.experts.support import BALANCED, lora_on_experts, loss_of_one_forward, mixture
from tests.helpers import assert_same
from tests.parallel.steps import (
    assert_same_gradient,
    forward_sizes,
    gradient,
    one_step,
    random_rows,
    with_labels,
)
from tests.parallel.trees import deep_tree
from tests.short_runs import arguments

ROWS = random_rows([9, 14, 6, 11])
# Plain; biased routers; recurrent layers between the attention layers.
FAMILIES = ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text"]


def assert_exact(model, eager, rows, settings):
    trainer, ours = one_step(model, rows, settings)
    assert_same_gradient(ours, gradient(eager, loss := loss_of_one_forward(eager, rows)))
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), abs=2e-4)
    return trainer


@pytest.mark.parametrize("seed", range(9))
def test_shared_and_carried_tokens_count_for_each_of_their_samples(seed):
    model, eager = (mixture(FAMILIES[seed % 3], **BALANCED) for _ in range(2))
    settings = {"max_tokens": [7, 12, 20, 200][seed % 4], "gradient_checkpointing": seed % 2 == 1}
    rows = with_labels(deep_tree(seed, count=8), seed)
    assert_exact(model, eager, rows, settings | {"share_prefixes": seed > 0})


def test_it_reaches_adapters_and_has_the_models_own_coefficient():
    model, eager = (lora_on_experts(mixture("mixtral", **BALANCED)) for _ in range(2))
    for each in (model, eager):
        each.get_base_model().router_aux_loss_coef = 3.0
    assert_exact(model, eager, ROWS, {"max_tokens": 20})


@pytest.mark.parametrize(
    ("settings", "max_tokens", "with_gradients"),
    [
        (BALANCED, 64, [True]),
        (BALANCED, 14, [False] * 3 + [True] * 4),
        (BALANCED | {"router_aux_loss_coef": 0.0}, 20, [True] * 2),
        ({}, 20, [True] * 2),
    ],
)
def test_only_the_passes_after_the_first_have_a_preview(settings, max_tokens, with_gradients):
    sizes = forward_sizes(model := mixture(**settings))
    one_step(model, ROWS, {"max_tokens": max_tokens})
    assert [has_gradients for _, has_gradients in sizes] == with_gradients


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_preview_routes_as_its_pass_does_under_jitter_and_dropout(checkpointed):
    model = mixture("mixtral", **BALANCED, router_jitter_noise=0.5, attention_dropout=0.3)
    seen, router = [], model.model.layers[-1].mlp.gate
    router.register_forward_hook(lambda _, __, output: seen.append(output[0].detach()))
    settings = {"max_tokens": 20, "max_steps": 2, "learning_rate": 0.0}
    one_step(model, ROWS, settings | {"gradient_checkpointing": checkpointed})
    first, second = seen[: len(seen) // 2], seen[len(seen) // 2 :]
    assert_same(first[0], first[-1])
    assert not torch.allclose(first[0].sum(), second[0].sum())


def test_a_loop_of_ones_own_gets_it_from_the_models_loss():
    model, eager = hf_attn.patch(mixture(**BALANCED)), mixture(**BALANCED)
    packing = {"tokens_per_step": 10**6, "max_tokens": 20}
    (step,) = hf_attn.PackedLoader(ROWS, model, Accelerator(cpu=True), **packing)
    for batch, weight in step.accumulate(model):
        (model(**batch, return_dict=False)[0] * weight).backward()
    ours = {name: weight.grad for name, weight in model.named_parameters()}
    assert_same_gradient(ours, gradient(eager, loss_of_one_forward(eager, ROWS)))
    assert step.metadata.expert_tokens == (40 * 2 * model.config.num_hidden_layers,)


def test_a_compute_loss_of_ones_own_gets_it_as_aux_loss(monkeypatch):
    def compute_loss(trainer, model, inputs, **_):
        output = model(**inputs)
        assert len(output.router_logits[0]) == output.logits.shape[1]
        return F.cross_entropy(output.logits[0, :-1], inputs["labels"][0, 1:]) + output.aux_loss

    monkeypatch.setattr(hf_attn.PackedTrainer, "compute_loss", compute_loss)
    model, eager = (mixture(**BALANCED) for _ in range(2))
    rows = with_labels(deep_tree(1, count=6), 1)
    assert_exact(model, eager, rows, {"max_tokens": 30, "share_prefixes": True})


@pytest.mark.parametrize("settings", [BALANCED, {}])
def test_the_busiest_expert_is_logged(settings):
    model, eager = mixture(**settings), mixture(**BALANCED)
    trainer, _ = one_step(model, ROWS, {"max_tokens": 20, "gradient_checkpointing": True})
    alone = [eager(torch.tensor([row["input_ids"]])).router_logits for row in ROWS]
    chosen = [torch.cat(layer).topk(2).indices.flatten() for layer in zip(*alone, strict=True)]
    busiest = max(x.bincount().max() / len(x) for x in chosen) * eager.config.num_experts
    assert trainer.state.log_history[0]["busiest_expert"] == pytest.approx(busiest.item())


def test_what_would_be_silently_wrong_is_refused(monkeypatch, tmp_path):
    reentrant = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
    with pytest.raises(UnsupportedError, match="use_reentrant=False"):
        one_step(mixture(**BALANCED), ROWS, {"gradient_checkpointing": True, **reentrant})
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda *_: torch.ones(()))
    with pytest.raises(UnsupportedError, match="router loss of its own kind"):
        hf_attn.PackedTrainer(
            mixture("mixtral", **BALANCED), arguments(tmp_path), None, ROWS
        ).train()
