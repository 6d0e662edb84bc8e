"""TRL's own packed batches take the varlen path, unchanged."""

import pytest
import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from hf_attn import observe, patch
from tests.helpers import assert_equals_alone, model_pair, random_samples


@pytest.mark.filterwarnings("error::UserWarning:hf_attn")
@pytest.mark.parametrize("option", ["packing", "padding_free"])
def test_sft_trainer(option, tokenizer, tmp_path):
    samples = random_samples([7, 2, 12, 5, 9, 3, 4, 8])
    data = Dataset.from_dict({"input_ids": [ids.tolist() for ids in samples]})
    settings = {"max_length": 16 if option == "packing" else None, option: True}
    settings |= {"per_device_train_batch_size": 2, "num_train_epochs": 1, "optim": "sgd"}
    settings |= {"learning_rate": 0.1, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    model, eager = model_pair("mistral")
    ours, theirs = (
        SFTTrainer(
            m, SFTConfig(str(tmp_path), **settings), train_dataset=data, processing_class=tokenizer
        )
        for m in (model, eager)
    )
    with observe(model) as forwards:
        loss = ours.train().training_loss
    assert loss == pytest.approx(theirs.train().training_loss, rel=1e-5)
    assert {7, 2, 12, 5, 9, 3, 4, 8} <= {n for forward in forwards for n in forward.query_lengths}

    batch = next(iter(ours.get_train_dataloader()))
    del batch["labels"]
    parts = batch["input_ids"].flatten().split(batch["cu_seq_lens_q"].diff().tolist())
    model, eager = model_pair("mistral")
    logits = model(**batch).logits.flatten(0, 1)
    assert torch.count_nonzero(batch["position_ids"] == 0) > len(batch["input_ids"])
    assert_equals_alone(model, logits, eager, [ids for ids in parts if len(ids)])


@pytest.mark.parametrize("when", ["before", "after"])
def test_sft_trainer_logs_the_same_losses_when_patched(when, tokenizer, tmp_path):
    data = Dataset.from_dict({"input_ids": [ids.tolist() for ids in random_samples(range(2, 14))]})
    settings = {
        "per_device_train_batch_size": 4,
        "num_train_epochs": 1,
        "optim": "sgd",
        "logging_steps": 1,
    }
    settings |= {"learning_rate": 0.1, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    model, stock = (model_pair("mistral")[1] for _ in range(2))
    ours, theirs = (
        SFTTrainer(
            m, SFTConfig(str(tmp_path), **settings), train_dataset=data, processing_class=tokenizer
        )
        for m in (patch(model) if when == "before" else model, stock)
    )
    patch(model)
    rows = []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:2]))
    ours.train()
    theirs.train()
    losses = [[row["loss"] for row in t.state.log_history if "loss" in row] for t in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert sum(shape.numel() for shape in rows) == sum(range(2, 14))
