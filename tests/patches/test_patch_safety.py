"""A patch touches one model, can be undone, and lives with whatever else wraps that model."""

import copy
import inspect

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)

from hf_attn import PackingCollator, patch, unpatch
from hf_attn.checks.tiny import random_model
from tests.helpers import (
    assert_same,
    assert_same_gradients,
    labelled,
    patched_pair,
    random_samples,
    tiny_config,
)
from tests.short_runs import on_ranks

SAMPLES = random_samples([7, 2, 12])
BATCH = labelled(SAMPLES, "left")


def is_fused(model):
    return not isinstance(model(**BATCH).logits, torch.Tensor)


def attributes(model):
    return [sorted(vars(module)) for module in model.modules()]


def test_unpatch_restores_stock_bit_for_bit_after_any_number_of_patches():
    model = random_model(tiny_config("qwen2"), "sdpa").train()
    expected, signature = model(**BATCH), inspect.signature(model.forward)
    assert patch(patch(model, fused_loss=False)) is model and is_fused(model)
    assert inspect.signature(model.forward) == signature
    assert not is_fused(patch(model, fused_loss=False))
    result = unpatch(unpatch(model))(**BATCH)
    assert torch.equal(result.logits, expected.logits) and torch.equal(result.loss, expected.loss)
    assert model.config._attn_implementation == "sdpa"
    assert not any(
        "hf_attn" in name or name in ("forward", "_loss_function")
        for names in attributes(model)
        for name in names
    )


def test_a_model_that_shares_its_configuration_is_untouched():
    config = tiny_config("llama")
    one, other = LlamaForCausalLM(config), LlamaForCausalLM(config)
    expected = other(**BATCH).logits
    assert is_fused(patch(one))
    assert other.config._attn_implementation == "sdpa" and torch.equal(
        other(**BATCH).logits, expected
    )


@pytest.mark.parametrize("wrapped", ["before", "after"])
def test_other_wrappers_keep_running(wrapped):
    model, calls = random_model(tiny_config("llama"), "sdpa").train(), []
    expected = model(**BATCH).logits

    def wrap(module):
        inner = module.forward
        module.forward = lambda *args, **kwargs: calls.append(1) or inner(*args, **kwargs)

    if wrapped == "after":
        patch(model)
    for module in (model, model.model, model.model.layers[0].self_attn):
        wrap(module)
    # Under a wrapper that came first the loss is not fused, since the wrapper may read the logits.
    assert is_fused(patch(model)) == (wrapped == "after")
    assert torch.equal(unpatch(model)(**BATCH).logits, expected)
    assert_same(patch(model)(**BATCH).loss, unpatch(model)(**BATCH).loss)
    assert len(calls) == 12


def test_a_deep_copy_is_patched_and_runs_its_own_weights():
    model, stock = patched_pair("llama")
    twin = copy.deepcopy(model)
    unpatch(model).model.norm.weight.data.zero_()
    assert is_fused(twin) and not is_fused(model)
    assert_same(twin(**BATCH).loss, stock(**BATCH).loss)
    assert not is_fused(unpatch(twin))


@pytest.mark.parametrize("peft_first", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_peft_before_or_after_with_checkpointing(peft_first, reentrant):
    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(
            model,
            LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"),
        )

    model, stock = (random_model(tiny_config("qwen2"), "eager") for _ in range(2))
    model, stock = patch(adapted(model)) if peft_first else adapted(patch(model)), adapted(stock)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert is_fused(model)
    for each in (model, stock):
        each(**BATCH).loss.backward()
    assert_same_gradients(model, stock)


def test_a_saved_model_is_a_stock_one(tmp_path):
    model, stock = patched_pair("llama")
    model.save_pretrained(tmp_path)
    assert "hf_attn" not in (tmp_path / "config.json").read_text()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert torch.equal(loaded(**BATCH).logits, stock(**BATCH).logits)


@pytest.mark.parametrize("packed", [True, False])
def test_torch_compile(packed):
    torch.compiler.reset()
    model, stock = patched_pair("qwen3", num_hidden_layers=1, layer_types=["full_attention"])
    compiled = torch.compile(model, fullgraph=packed, backend="aot_eager")
    loss, expected = (
        compiled(**(PackingCollator()(SAMPLES) if packed else BATCH)).loss,
        stock(**BATCH).loss,
    )
    assert_same(loss, expected)
    (loss + expected).backward()
    assert_same_gradients(model, stock)


def test_a_missing_required_target_leaves_the_model_untouched():
    model = random_model(tiny_config("qwen3_next"), "sdpa")
    del model.model.layers[0].linear_attn
    before = attributes(model)
    with pytest.raises(ValueError, match="has no linear_attn"):
        patch(model)
    assert attributes(model) == before and model.config._attn_implementation == "sdpa"


def test_what_is_not_known_is_left_alone_with_a_warning():
    with pytest.warns(UserWarning, match="only attention is changed"):
        model, stock = patched_pair("phi4_multimodal")
    assert_same(model(**BATCH).loss, stock(**BATCH).loss)
    stock = random_model(tiny_config("llama"), "sdpa").train()
    stock.loss_function = lambda **_: torch.tensor(7.0)
    with pytest.warns(UserWarning, match="keeps its own loss"):
        assert patch(stock)(**BATCH).loss == 7
    for model in (torch.nn.Linear(1, 1), random_model(tiny_config("bloom"), "eager")):
        with pytest.raises(ValueError, match="patch"):
            patch(model)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_stock_trainer_logs_the_same_losses(bf16, tokenizer, tmp_path):
    data = [
        {"input_ids": ids.tolist(), "labels": ids.tolist()} for ids in random_samples(range(2, 18))
    ]
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
    }
    settings |= {
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.05,
        "eval_strategy": "epoch",
    }

    def losses(model):
        arguments = TrainingArguments(
            tmp_path, use_cpu=True, bf16=bf16, save_strategy="no", **settings
        )
        trainer = Trainer(
            model,
            arguments,
            DataCollatorForSeq2Seq(tokenizer),
            train_dataset=data,
            eval_dataset=data,
        )
        trainer.train()
        return [
            row[key]
            for row in trainer.state.log_history
            for key in ("loss", "eval_loss")
            if key in row
        ]

    ours, theirs = map(losses, patched_pair("mistral"))
    assert len(ours) == 5 and ours == pytest.approx(theirs, rel=1e-2 if bf16 else 1e-5)


def test_ddp_fsdp2_and_tensor_parallelism_on_two_processes(model_folder):
    result = on_ranks(2, "tests.patches.two_ranks", model_folder)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("agrees") == 10
