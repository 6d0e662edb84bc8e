"""Prefix trees that are larger than a forward, on one process."""

import tempfile

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model

import hf_attn
from tests.helpers import assert_same
from tests.parallel.cases import FAMILIES
from tests.parallel.steps import (
    assert_same_gradient,
    assert_step_is_exact,
    checkpointing,
    forward_sizes,
    gradient,
    logprobs_alone,
    one_step,
    random_rows,
    tiny,
    with_labels,
)
from tests.parallel.trees import deep_tree, distinct_tokens, episode
from tests.short_runs import arguments, mean_loss

SHARED = {"share_prefixes": True, "max_tokens": 48}


def answers(prompt, count=12, length=6):
    ids = [row["input_ids"] for row in random_rows([length - 1] * count)]
    ids = [[3 + number, *own] for number, own in enumerate(ids)]
    return [{"input_ids": prompt + own, "labels": [-100] * len(prompt) + own} for own in ids]


GROUP = answers(random_rows([40], seed=1)[0]["input_ids"])


@pytest.mark.parametrize("seed", range(18))
def test_a_random_tree_equals_each_sample_alone_under_any_max_tokens(seed):
    rows, cap = with_labels(deep_tree(seed, count=12), seed), [2, 5, 9, 12, 15, 20][seed // 3]
    settings = {**SHARED, "max_tokens": cap, **checkpointing(seed)}
    sizes = assert_step_is_exact(FAMILIES[seed % 5], rows, settings, lora=seed % 5 < seed % 4)
    assert max(sizes)[0] <= cap
    assert not all(trained for _, trained in sizes), "no prefix was carried"


def test_a_prompt_is_previewed_once_and_trained_once():
    sizes = assert_step_is_exact("llama", GROUP, SHARED)
    assert sizes == [(40, False), (36, True), (36, True), (40, True)]


@pytest.mark.parametrize("family", ["diffllama", "gemma4_text"])
def test_layers_that_attend_twice_or_borrow_keys_are_carried(family):
    assert (40, False) in assert_step_is_exact(family, GROUP, SHARED | checkpointing(1))


def test_branches_that_look_alike_keep_their_own_prompts():
    rows = [row for first in (4, 5) for row in answers([first] * 29 + [9], count=7, length=10)]
    sizes = assert_step_is_exact("llama", rows, SHARED | {"max_tokens": 62})
    assert sum(tokens for tokens, trained in sizes if trained) == 2 * (30 + 7 * 10)


def test_branches_that_look_alike_keep_their_own_places_on_the_trunk():
    rows = with_labels([[5] * depth + [7, 8, 9] for depth in range(2, 40, 3)], seed=0)
    assert_step_is_exact("llama", rows, SHARED | {"max_tokens": 12})


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_an_episode_costs_its_distinct_tokens_in_training_and_in_evaluation(family):
    rows, settings = episode(14), SHARED | {"max_tokens": 32}
    distinct = distinct_tokens([row["input_ids"] for row in rows])
    sizes = assert_step_is_exact(family, rows, settings)
    assert sum(tokens for tokens, trained in sizes if trained) == distinct
    assert sum(tokens for tokens, trained in sizes if not trained) < 0.6 * distinct
    sizes = forward_sizes(model := tiny(family))
    with tempfile.TemporaryDirectory() as folder:
        loss = hf_attn.PackedTrainer(model, arguments(folder, **settings)).evaluate(rows)
    expected = mean_loss(tiny(family, attn_implementation="eager"), rows).item()
    assert loss["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert sum(tokens for tokens, _ in sizes) == distinct and max(sizes)[0] <= 32


def test_a_sample_above_a_given_max_tokens_is_cut_and_above_a_chosen_one_is_not(monkeypatch):
    monkeypatch.setattr("hf_attn.training.step_source.CPU_TOKENS", 16)
    rows = random_rows([40])
    cut = assert_step_is_exact("llama", rows, {"max_tokens": 16})
    assert cut == [(16, False), (8, False), (16, True), (8, True), (16, True)]
    assert assert_step_is_exact("llama", rows, {"max_tokens": None}) == [(40, True)]


def test_a_packed_row_shares_only_its_first_sample():
    packed = [
        {key: a[key] + b[key] for key in a} | {"position_ids": [*range(46), *range(46)]}
        for a, b in zip(GROUP[:6], GROUP[6:], strict=True)
    ]
    eager, sizes = tiny(attn_implementation="eager"), forward_sizes(model := tiny())
    ours = one_step(model, packed, SHARED | {"max_tokens": 110})[1]
    assert_same_gradient(ours, gradient(eager, mean_loss(eager, GROUP)))
    assert (40, False) in sizes


def test_a_token_loss_reaches_targets_in_the_trunk():
    rows = [row | {"labels": row["input_ids"], "gain": n - 4.0} for n, row in enumerate(GROUP[:6])]
    eager, sizes = tiny(attn_implementation="eager"), forward_sizes(model := tiny())
    settings = SHARED | {"keep_columns": ["gain"]}
    ours = one_step(model, rows, settings, token_loss=lambda x, kept: -x * kept["gain"])[1]
    total = sum(-logprobs_alone(eager, row).sum() * row["gain"] for row in rows)
    assert_same_gradient(ours, gradient(eager, total / (6 * 45)))
    assert (40, False) in sizes


def test_under_dropout_the_gradient_is_that_of_the_loss():
    """A run's seed fixes its masks, so the loss can be differentiated numerically."""

    def step(shift):
        torch.manual_seed(0)
        lora = LoraConfig(target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False)
        model = get_peft_model(tiny(attention_dropout=0.2), lora)
        with torch.no_grad():
            for name, change in shift.items():
                model.get_parameter(name).add_(change)
        sizes = forward_sizes(model)
        trainer, grads = one_step(model, GROUP, SHARED)
        assert not sizes[0][1], "nothing was previewed"
        return trainer.state.log_history[-1]["train_loss"], grads

    grads = {name: grad for name, grad in step({})[1].items() if "layers.0" in name}
    size = sum(grad.square().sum() for grad in grads.values()).sqrt().item()
    up, down = (step({n: x * sign / size for n, x in grads.items()})[0] for sign in (2e-3, -2e-3))
    assert (up - down) / 4e-3 == pytest.approx(size, rel=5e-3)


def test_a_loop_of_ones_own_may_run_another_model_on_each_batch():
    model, other = hf_attn.patch(tiny()), hf_attn.patch(tiny("mistral"))
    settings = {"tokens_per_step": 10**6, **SHARED, "max_tokens": 64}
    (step,) = hf_attn.PackedLoader(GROUP, model, Accelerator(cpu=True), **settings)
    ours = torch.cat([hf_attn.sequence_logprobs(other, x) for x, _ in step.accumulate(model)])
    eager = tiny("mistral", attn_implementation="eager")
    expected = torch.stack([logprobs_alone(eager, row).sum() for row in GROUP])
    assert_same(ours.sort().values, expected.sort().values)
