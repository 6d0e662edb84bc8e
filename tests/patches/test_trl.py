"""The real TRL: its packed batches, its trainers with one added line, and its DPO loss."""

import json
from collections import Counter
from importlib import import_module

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments, set_seed
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    SFTConfig,
    SFTTrainer,
)

from hf_attn import observe, patch, patch_trainer, unpatch
from hf_attn.checks.tiny import random_model
from hf_attn.cli.main import main
from tests.helpers import assert_equals_alone, labelled, model_pair, random_samples, tiny_config
from tests.short_runs import assert_same_weights, load, weights

PLAIN = {"optim": "sgd", "learning_rate": 0.02, "use_cpu": True, "bf16": False, "max_steps": 3}
PLAIN |= {"logging_steps": 1, "save_strategy": "no"}
PAIRS = [
    {
        "prompt": [{"role": "user", "content": "count to " + "ten" * n}],
        "chosen": [{"role": "assistant", "content": "1, 2" + ", 3" * n}],
        "rejected": [{"role": "assistant", "content": "1, no"}],
    }
    for n in range(1, 5)
]


def losses(state):
    return [row["loss"] for row in state["log_history"] if "loss" in row]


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
    assert losses(vars(ours.state)) == pytest.approx(losses(vars(theirs.state)), rel=1e-5)
    assert sum(shape.numel() for shape in rows) == sum(range(2, 14))


def dpo_trainer(model, tokenizer, folder):
    set_seed(42)
    settings = DPOConfig(str(folder), per_device_train_batch_size=len(PAIRS), **PLAIN)
    return DPOTrainer(
        model,
        args=settings,
        train_dataset=Dataset.from_list(PAIRS),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"),
    )


def grpo_trainer(model, tokenizer, folder):
    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6}
    return GRPOTrainer(
        model,
        lambda completions, **_: [len(set(turns[0]["content"])) % 3 for turns in completions],
        GRPOConfig(str(folder), **sizes, **PLAIN),
        Dataset.from_list(PAIRS).select_columns("prompt"),
        processing_class=tokenizer,
    )


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("build", [dpo_trainer, grpo_trainer])
def test_one_line_shares_the_prompts(build, when, model_folder, tokenizer, tmp_path):
    def trained(**options):
        model, tokens = load(model_folder), []
        model.model.norm.register_forward_pre_hook(
            lambda _, x: tokens.append(x[0].shape[:2].numel() * torch.is_grad_enabled())
        )
        trainer = build(patch(model, **options) if when == "before" else model, tokenizer, tmp_path)
        patch(trainer.model, **options) if options else unpatch(trainer.model)
        trainer.train()
        return weights(trainer.model), sum(tokens)

    (ours, fewer), (theirs, tokens) = trained(share_prefixes=True), trained()
    assert_same_weights(ours, theirs)
    assert fewer < tokens / 2


def reward_by_ids(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def grpo_run(model_folder, tokenizer, folder, change, **settings):
    """The weights, the tokens computed with gradients, and the logs."""
    model, tokens = load(model_folder), []
    model.model.norm.register_forward_pre_hook(
        lambda _, x: tokens.append(x[0].shape[:2].numel() * torch.is_grad_enabled())
    )
    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 5}
    sizes |= {"gradient_accumulation_steps": 4, "gradient_checkpointing": False, "max_steps": 1}
    trainer = GRPOTrainer(
        model,
        reward_by_ids,
        # With many tokens that end a completion, the lengths differ.
        GRPOConfig(
            str(folder),
            **PLAIN | sizes | settings,
            generation_kwargs={"eos_token_id": [2, *range(30, 60)]},
        ),
        Dataset.from_dict({"prompt": [letter * 40 for letter in "acdefghi"]}),
        processing_class=tokenizer,
    )
    change(trainer)
    set_seed(0)
    trainer.train()
    return weights(trainer.model), sum(tokens), trainer.state.log_history


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "grpo", "beta": 0.1},
        {"steps_per_generation": 6, "num_iterations": 2, "max_steps": 3},
    ],
    ids=["dapo", "with a reference", "generations across steps"],
)
def test_patch_trainer_regroups_grpo_and_keeps_its_update(
    settings, model_folder, tokenizer, tmp_path
):
    (ours, fewer, logs), (theirs, tokens, _) = (
        grpo_run(model_folder, tokenizer, tmp_path, change, **settings)
        for change in (lambda x: patch_trainer(patch_trainer(x)), lambda _: None)
    )
    assert_same_weights(ours, theirs)
    assert (
        ours["lm_head.weight"] - weights(load(model_folder))["lm_head.weight"]
    ).abs().max() > 1e-4
    assert logs[0]["tokens_saved"] > 0
    # Each of the 4 prompts is computed once, unless TRL has dealt its completions to several steps.
    assert fewer < tokens if "num_iterations" in settings else fewer <= 4 * (40 + 4 * 5)


def test_patch_trainer_leaves_the_order_where_the_loss_depends_on_it(
    model_folder, tokenizer, tmp_path
):
    with pytest.warns(UserWarning, match="bnpo.* within each micro-batch"):
        ours = grpo_run(model_folder, tokenizer, tmp_path, patch_trainer, loss_type="bnpo")[0]
    theirs = grpo_run(model_folder, tokenizer, tmp_path, lambda _: None, loss_type="bnpo")[0]
    assert_same_weights(ours, theirs)


CHATS = [{"messages": [*PAIRS[3]["prompt"], *pair["chosen"]]} for pair in PAIRS]
PROMPTS = [{"prompt": PAIRS[3]["prompt"]}] * 8
VERDICTS = [
    {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
    for pair in PAIRS
    for side in ("chosen", "rejected")
]
SAMPLING = {"max_completion_length": 4}
TRAINERS = {  # by the start of the classes' names: their module, rows and settings
    "SFT": ("trl", CHATS, {}),
    "DPO": ("trl", PAIRS, {}),
    "Reward": ("trl", PAIRS, {}),
    "KTO": ("trl", VERDICTS, {}),
    "ORPO": ("trl.experimental.orpo", PAIRS, {}),
    "CPO": ("trl.experimental.cpo", PAIRS, {}),
    "GKD": ("trl.experimental.gkd", CHATS, {"lmbda": 0.0}),
    "Distillation": ("trl", PROMPTS, SAMPLING),
    "RLOO": ("trl", PROMPTS, SAMPLING | {"num_generations": 4}),
}


def trl_trainer(kind, model_folder, tokenizer, folder, **others):
    module, rows, settings = TRAINERS[kind]
    cls, config = (getattr(import_module(module), kind + part) for part in ("Trainer", "Config"))
    set_seed(0)
    if kind == "Reward":
        model = AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
    else:
        model = load(model_folder)
    if kind == "RLOO":
        others["reward_funcs"] = reward_by_ids
    if kind in ("GKD", "Distillation") and not others:
        others["teacher_model"] = teacher = load(model_folder)
        teacher.lm_head.weight.data *= 0.5
    return cls(
        model=model,
        args=config(str(folder), **PLAIN | {"max_steps": 2} | settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        **others,
    )


@pytest.mark.parametrize("kind", TRAINERS)
def test_patch_trainer_keeps_the_weights_and_spares_every_model_tokens(
    kind, model_folder, tokenizer, tmp_path
):
    def trained(change):
        trainer, tokens = trl_trainer(kind, model_folder, tokenizer, tmp_path), Counter()
        models = {x: getattr(trainer, x, None) for x in ("model", "ref_model", "teacher_model")}
        for name, model in (models | getattr(trainer, "teacher_models", {})).items():
            if model is not None:
                model.model.norm.register_forward_pre_hook(
                    lambda _, x, name=name: tokens.update({name: x[0].shape[:2].numel()})
                )
        start = weights(trainer.model)
        change(trainer).train()
        return start, weights(trainer.model), tokens, vars(trainer.state)

    start, ours, fewer, state = trained(patch_trainer)
    _, theirs, tokens, stock_state = trained(lambda trainer: trainer)
    assert largest_difference(ours, theirs) < 1e-6 < 1e-4 < largest_difference(ours, start)
    assert losses(state) == pytest.approx(losses(stock_state), abs=6e-6)
    assert len(tokens) == (1 if kind in ("SFT", "Reward", "ORPO", "CPO") else 2)
    assert fewer.pop("model") < tokens["model"]  # which may generate, and saves nothing there
    assert all(count < tokens[name] / 2 for name, count in fewer.items())
    assert state["log_history"][0]["tokens_saved"] > 50


def largest_difference(ours, theirs):
    return max(float((ours[name] - weight).abs().max()) for name, weight in theirs.items())


def test_patch_trainer_leaves_a_subclass_its_logits(model_folder, tmp_path):
    class Penalised(Trainer):
        def compute_loss(self, model, inputs, **_):
            outputs = model(**inputs)
            return outputs.loss + outputs.logits[inputs["attention_mask"] == 1].square().mean()

    def trained(change):
        settings = TrainingArguments(str(tmp_path), **PLAIN | {"max_steps": 1})
        trainer = Penalised(load(model_folder), settings, labelled, random_samples([7, 3, 9]))
        change(trainer).train()
        return weights(trainer.model)

    assert_same_weights(trained(patch_trainer), trained(lambda trainer: trainer))


def test_the_dpo_recipe_follows_dpo_trainer(model_folder, tokenizer, tmp_path):
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    flags = [f"--{name}={value}" for name, value in (PLAIN | {"save_strategy": "steps"}).items()]
    flags += f"--data {tmp_path}/pairs.jsonl --output_dir {tmp_path}/ours --max_tokens 99".split()
    flags += "--lr_scheduler_type linear --warmup_steps 0".split()
    assert main(["train", "dpo", "--model", model_folder, *flags]) == 0
    theirs = dpo_trainer(load(model_folder), tokenizer, tmp_path)
    theirs.train()
    state = json.loads((tmp_path / "ours/checkpoint-3/trainer_state.json").read_text())
    assert losses(state) == pytest.approx(losses(vars(theirs.state)), rel=1e-4)
    assert losses(state)[-1] < losses(state)[0]
    ours = PeftModel.from_pretrained(load(model_folder), tmp_path / "ours")
    assert_same_weights(weights(ours), weights(theirs.model))


def test_a_teacher_that_cannot_be_patched_is_left_as_it_is(model_folder, tokenizer, tmp_path):
    teacher = random_model(tiny_config("bloom"), "eager")
    trainer = trl_trainer("GKD", model_folder, tokenizer, tmp_path, teacher_model=teacher)
    with pytest.warns(UserWarning, match="leaves teacher_model as it is"):
        patch_trainer(trainer).train()
