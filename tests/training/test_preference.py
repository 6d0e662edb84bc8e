import shutil

import datasets
import pytest
import torch
import torch.nn.functional as F
from trl import DPOConfig, DPOTrainer

from hf_attn import PackedTrainer
from hf_attn.checks.tiny import random_model
from hf_attn.training.objectives.pairs import Pairs
from hf_attn.training.objectives.preference import DPO, ORPO, SimPO
from hf_attn.training.objectives.reference import REFERENCE_FILE
from tests.helpers import tiny_config
from tests.parallel.steps import (
    assert_same_gradient,
    forward_sizes,
    gradient,
    logprobs_alone,
    one_step,
    tiny,
)
from tests.parallel.trees import tree_of_pairs
from tests.short_runs import arguments, assert_same_weights, dataset, load, pairs, weights

# The second step is the first in which the model differs from its reference.
STEPS = {"optim": "sgd", "learning_rate": 0.02, "max_steps": 2, "weight_decay": 0}


class Tokenised(DPOTrainer):
    def _prepare_dataset(self, dataset, *_, **__):
        return dataset


def trained_by_trl(folder, output, tokenizer, **settings):
    rows = datasets.Dataset.from_list(
        [
            {"prompt_ids": [3, 4, 5, 6]}
            | {f"{x}_ids": pair[f"{x}_input_ids"][4:] for x in DPO.sides}
            for pair in pairs()
        ]
    )
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    args = DPOConfig(str(output), **STEPS, **plain, disable_tqdm=True, beta=0.5, **settings)
    trainer = Tokenised(
        load(folder), load(folder), args, None, rows, rows, processing_class=tokenizer
    )
    trainer.train()
    return weights(trainer.model), trainer.evaluate()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss_type": "ipo"}, {"loss_type": ["ipo"]}),
        ({"label_smoothing": 0.2}, {"loss_type": ["robust"], "label_smoothing": 0.2}),
        ({"sft_weight": 0.7}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.7]}),
    ],
)
def test_training_all_weights_equals_trl(ours, theirs, model_folder, tmp_path, tokenizer):
    expected, metrics = trained_by_trl(model_folder, tmp_path, tokenizer, **theirs)
    args = arguments(tmp_path, **STEPS, tokens_per_step=999, share_prefixes=True)
    objective = DPO(beta=0.5, **ours)
    trainer = PackedTrainer(load(model_folder), args, None, pairs(), pairs(), objective=objective)
    trainer.train()
    assert_same_weights(weights(trainer.model), expected)
    found = trainer.evaluate()
    names = {
        "loss": "loss",
        "reward_accuracy": "rewards/accuracies",
        "reward_margin": "rewards/margins",
    }
    for name, trl_name in names.items():
        assert found[f"eval_{name}"] == pytest.approx(metrics[f"eval_{trl_name}"], rel=1e-3)


@pytest.mark.parametrize("lora", [False, True])
def test_the_reference_is_the_starting_model_also_after_a_resume(lora, model_folder, tmp_path):
    def trainer(model, **settings):
        args = arguments(tmp_path, save_strategy="steps", save_steps=2, max_steps=4, **settings)
        objective = DPO(beta=0.5, precompute=lora)
        return PackedTrainer(model, args, None, pairs(), pairs(7), objective=objective)

    unbroken = trainer(load(model_folder, lora))
    unbroken.train()
    assert unbroken.state.log_history[0]["reward_margin"] == pytest.approx(0, abs=1e-4)
    spoiled = load(model_folder, lora)
    with torch.no_grad():
        [weight.zero_() for weight in spoiled.parameters() if weight.requires_grad]
    resumed = trainer(spoiled, max_tokens=99)
    resumed.train(tmp_path / "checkpoint-2")
    assert_same_weights(weights(resumed.model), weights(unbroken.model))
    assert resumed.evaluate()["eval_loss"] == pytest.approx(unbroken.evaluate()["eval_loss"], 1e-3)
    with pytest.raises(ValueError, match="row 7 was not in the data when training started"):
        resumed.evaluate(pairs(8))
    shutil.move(tmp_path / "checkpoint-2" / REFERENCE_FILE, tmp_path)
    with pytest.raises(ValueError, match=REFERENCE_FILE):
        trainer(spoiled).train(tmp_path / "checkpoint-2")


@pytest.mark.parametrize(
    ("data", "objective", "settings", "message"),
    [
        (dataset(), {}, {}, "row 0 is no preference pair"),
        (iter(pairs()), {}, {"max_steps": 1}, "cannot take a stream"),
        (pairs(), {"loss_type": "hinge"}, {}, "sigmoid or ipo"),
        (pairs(), {"label_smoothing": 0.5}, {}, "below 0.5"),
        (pairs(), {"label_smoothing": 0.1, "loss_type": "ipo"}, {}, "no label smoothing"),
        (pairs(), {"sft_weight": -1}, {}, "0 or more"),
        (pairs(), {}, {"label_smoothing_factor": 0.1}, "leave out label_smoothing_factor"),
    ],
)
def test_mistakes_are_named(data, objective, settings, message, model_folder, tmp_path):
    model, args = load(model_folder), arguments(tmp_path, **settings)
    with pytest.raises(ValueError, match=message):
        PackedTrainer(model, args, None, data, objective=DPO(**objective)).train()


def loss_by_the_papers(objective, model, reference, rows):
    def scores(model, side):
        samples = [{key: row[f"{side}_{key}"] for key in ("input_ids", "labels")} for row in rows]
        sums = torch.stack([logprobs_alone(model, sample).sum() for sample in samples])
        return sums, torch.tensor([sum(x != -100 for x in one["labels"]) for one in samples])

    (good, good_count), (bad, bad_count) = scores(model, "chosen"), scores(model, "rejected")
    if objective is DPO:
        lead = good - bad - scores(reference, "chosen")[0] + scores(reference, "rejected")[0]
        return -F.logsigmoid(0.1 * lead).mean()
    if objective is SimPO:
        return -F.logsigmoid(2 * (good / good_count - bad / bad_count) - 0.5).mean()
    odds = [(x / n).exp() / (1 - (x / n).exp()) for x, n in ((good, good_count), (bad, bad_count))]
    return -good.sum() / good_count.sum() - 0.1 * F.logsigmoid((odds[0] / odds[1]).log()).mean()


@pytest.mark.parametrize("objective", [DPO, SimPO, ORPO])
@pytest.mark.parametrize(("cap", "share"), [(999, True), (20, True), (7, True), (9, False)])
def test_a_pairs_loss_is_exact_wherever_its_tokens_are(objective, cap, share):
    rows, lora = tree_of_pairs(seed=cap), cap != 20
    model, eager = tiny(lora=lora), tiny(lora=lora, attn_implementation="eager")
    loss = loss_by_the_papers(objective, eager, tiny().requires_grad_(False), rows)
    settings, sizes = {"max_tokens": cap, "share_prefixes": share}, forward_sizes(model)
    trainer, ours = one_step(
        model, rows, settings | {"eval_on_start": True}, eval_dataset=rows, objective=objective()
    )
    assert_same_gradient(ours, gradient(eager, loss))
    evaluated, trained = trainer.state.log_history[:2]
    assert [evaluated["eval_loss"], trained["loss"]] == pytest.approx([loss.item()] * 2, rel=1e-4)
    assert max(sizes)[0] <= cap


def test_orpo_stays_finite_on_an_answer_that_is_known_by_heart():
    logprobs = torch.tensor([[0.0, -3.0]], requires_grad=True)
    losses, _ = ORPO().pair_losses(Pairs(logprobs, torch.ones(1, 2), torch.zeros(1, 2)))
    assert torch.autograd.grad(losses.sum(), logprobs)[0].isfinite().all()


@pytest.mark.parametrize(
    ("family", "rates"),
    [
        ("starcoder2", "residual_dropout embedding_dropout attention_dropout"),
        ("opt", "dropout layerdrop"),
        ("gpt2", "resid_pdrop embd_pdrop attn_pdrop"),
        ("phimoe", "router_jitter_noise input_jitter_noise"),
    ],
)
def test_every_dropout_is_off_in_a_step_and_back_afterwards(family, rates):
    noisy, quiet = (
        random_model(tiny_config(family, **dict.fromkeys(rates.split(), rate)), "eager")
        for rate in (0.3, 0.0)
    )
    gradients = [one_step(model, pairs(), {}, objective=DPO())[1] for model in (noisy, quiet)]
    assert_same_gradient(*gradients)
    assert all(getattr(noisy.config, name) == 0.3 for name in rates.split())
    ids = torch.arange(3, 30)[None]
    assert not noisy.train()(ids).logits.equal(noisy(ids).logits)
