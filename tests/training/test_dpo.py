import shutil

import datasets
import pytest
import torch
from trl import DPOConfig, DPOTrainer

from hf_attn import PackedTrainer
from hf_attn.training.dpo import DPO, REFERENCE_FILE, SIDES
from tests.short_runs import arguments, assert_same_weights, dataset, load, pairs, weights

# The second step is the first in which the model differs from its reference.
STEPS = {"optim": "sgd", "learning_rate": 0.02, "max_steps": 2, "weight_decay": 0}


class Tokenised(DPOTrainer):
    def _prepare_dataset(self, dataset, *_, **__):
        return dataset


def trained_by_trl(folder, output, tokenizer, **settings):
    rows = datasets.Dataset.from_list(
        [
            {"prompt_ids": [3, 4, 5, 6]} | {f"{x}_ids": pair[f"{x}_input_ids"][4:] for x in SIDES}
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
