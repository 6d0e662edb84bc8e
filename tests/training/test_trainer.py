import datasets
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from transformers import TrainerCallback, TrainingArguments

import hf_attn
from hf_attn import PackedLoader, PackedTrainer
from hf_attn.checks.tiny import random_model
from tests.helpers import assert_same, logits_alone, model_pair, tiny_config
from tests.short_runs import arguments, assert_same_weights, dataset, load, mean_loss, weights

SGD = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "weight_decay": 0}
ONE_STEP = {**SGD, "tokens_per_step": 10_000, "num_train_epochs": 1}


def after_one_step(eager, rows):
    loss = mean_loss(eager, rows)
    loss.backward()
    torch.optim.SGD(eager.parameters(), 0.1).step()
    return weights(eager), loss.item()


def text(*lengths):
    return [{"input_ids": list(range(3, 3 + n)), "labels": list(range(3, 3 + n))} for n in lengths]


def steps_of(data, model, **settings):
    """One epoch, as each step's samples."""
    loader = PackedLoader(data, hf_attn.patch(model), Accelerator(cpu=True), **settings)
    return [
        sorted(
            ids.tolist()
            for batch, _ in step.accumulate(model)
            for ids in batch["input_ids"][0].split(batch["seq_info"].lengths)
        )
        for step in loader
    ]


@pytest.mark.parametrize(
    "family", ["llama", "qwen3_next", "jamba", "llama4_text", "phi4_multimodal"]
)
@pytest.mark.parametrize(
    "layout", [{"max_tokens": 5}, {"max_tokens": 999}, {"share_prefixes": True}]
)
def test_a_step_follows_the_mean_over_its_targets(family, layout, train):
    config = tiny_config(family, **({"floor_scale": 30} if family == "llama4_text" else {}))
    trainer = train(model=random_model(config, "eager"), **ONE_STEP, **layout)
    expected, loss = after_one_step(random_model(config, "eager"), dataset())
    assert_same_weights(weights(trainer.model), expected)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss, rel=1e-5)


def test_the_router_loss_does_not_grow_with_the_forwards(train):
    config = tiny_config("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    ours = [
        train(text(9, 9), random_model(config, "eager"), **ONE_STEP, max_tokens=n) for n in (9, 18)
    ]
    stock, ids = random_model(config, "eager").train(), torch.arange(3, 12)[None]
    stock(ids, labels=ids).loss.backward()
    torch.optim.SGD(stock.parameters(), 0.1).step()
    for trainer in ours:
        assert_same_weights(weights(trainer.model), weights(stock))


def test_two_epochs_end_with_the_schedule_and_log_their_work(train):
    trainer = train(share_prefixes=True, include_num_input_tokens_seen="all")
    *steps, final = trainer.state.log_history
    tokens = sum(len(row["input_ids"]) for row in dataset())
    assert len(steps) == trainer.state.max_steps == 2 * round(tokens / 45)
    assert trainer.lr_scheduler.get_last_lr()[0] == 0 < steps[-1]["learning_rate"]
    assert (final["epoch"], final["num_input_tokens_seen"]) == (2, 2 * tokens)
    assert final["shared_tokens"] == sum(step["shared_tokens"] for step in steps) > 0
    assert all(x["tokens_per_second"] > 0 == x["imbalance"] < x["peak_memory_gib"] for x in steps)


def test_by_default_a_prompt_longer_than_a_usual_forward_is_shared(train, monkeypatch):
    monkeypatch.setattr("hf_attn.training.step_source.CPU_TOKENS", 8)
    data = [[5] * 40 + [6 + answer] * 4 for answer in range(8)]
    trainer = train(data, **ONE_STEP, max_tokens=None, share_prefixes=True)
    assert trainer.state.log_history[-1]["shared_tokens"] == 7 * 40


def test_without_tokens_per_step_a_step_is_trainers_batch(train):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    trainer = train(tokens_per_step=None, num_train_epochs=1, **settings)
    assert trainer.state.global_step == 3 and trainer.args.gradient_accumulation_steps == 3


@pytest.mark.parametrize("patched", [False, True])
def test_the_model_is_left_as_it_was_found(patched, train, model_folder):
    model = load(model_folder)
    model = hf_attn.patch(model, fused_loss=False) if patched else model
    train(model=model, max_steps=1).evaluate(dataset())
    assert model.config._attn_implementation == ("hf_attn" if patched else "sdpa")
    ids = torch.tensor([[4, 5, 6]])
    assert model.config.use_cache and model.train()(ids, labels=ids).logits.shape[1] == 3


def test_forwards_carry_the_steps_metadata(train, model_folder):
    model = hf_attn.patch(load(model_folder))
    with hf_attn.observe(model) as forwards:
        train(text(5, 5), model, **ONE_STEP, max_tokens=5)
    metadata = forwards[1].dp_metadata
    assert [forward.query_lengths for forward in forwards] == [(5,), (5,)]
    assert (metadata.tokens, metadata.targets, metadata.samples) == ((10,), (8,), (2,))


def test_model_init_and_a_loss_of_the_users_own(model_folder, tmp_path):
    def doubled(outputs, labels, num_items_in_batch):
        scores = outputs.logits[0, :-1]
        return 2 * torch.nn.functional.cross_entropy(scores, labels[0, 1:])

    trainer = PackedTrainer(
        args=arguments(tmp_path, **ONE_STEP | {"learning_rate": 0.05}, share_prefixes=True),
        train_dataset=dataset(),
        model_init=lambda: load(model_folder),
        compute_loss_func=doubled,
    )
    trainer.train()
    assert_same_weights(weights(trainer.model), after_one_step(load(model_folder), dataset())[0])


@pytest.mark.parametrize("first", [lambda model: model, hf_attn.patch])
def test_a_subclass_gets_logits_and_cannot_lose_the_boundaries(first, model_folder, tmp_path):
    class Mine(PackedTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            output = model(**{name: inputs[name] for name in self.passed})
            loss = torch.nn.functional.cross_entropy(output.logits[0, :-1], inputs["labels"][0, 1:])
            return (loss, output) if return_outputs else loss

    trainer = Mine(
        first(load(model_folder)), arguments(tmp_path, **ONE_STEP), None, dataset(), dataset()
    )
    expected, loss = after_one_step(load(model_folder), dataset())
    trainer.passed = ["input_ids", "labels"]
    for call in (trainer.train, trainer.evaluate):
        with pytest.raises(ValueError, match=r"Call model\(\*\*inputs\)"):
            call()
    trainer.passed += ["position_ids"]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss)
    trainer.train()
    assert_same_weights(weights(trainer.model), expected)


def test_label_smoothing_shifts_the_labels_of_any_class(train, model_folder):
    model = load(model_folder)
    model.__class__ = type("Renamed", (type(model),), {})
    trainer = train(model=model, **ONE_STEP, label_smoothing_factor=1e-7)
    assert_same_weights(weights(trainer.model), after_one_step(load(model_folder), dataset())[0])


def test_hidden_columns_stay_hidden_and_a_sequential_order_stays(train, model_folder):
    data, model = datasets.Dataset.from_list(dataset()), hf_attn.patch(load(model_folder))
    with hf_attn.observe(model) as forwards:
        one_by_one = {"tokens_per_step": 1, "max_steps": 5, "train_sampling_strategy": "sequential"}
        train(data.with_format("torch", columns=["input_ids"]), model, **one_by_one, max_tokens=99)
    expected = [(len(row["input_ids"]) - 1,) for row in dataset()[:5]]
    assert [forward.dp_metadata.targets for forward in forwards] == expected


@pytest.mark.parametrize("kind", ["arrow", "stream", "generator"])
def test_other_kinds_of_data_set(kind, train, model_folder):
    data = datasets.Dataset.from_list(dataset())
    data = {"arrow": data, "stream": data.to_iterable_dataset(), "generator": iter(dataset())}[kind]
    trainer = train(data, **ONE_STEP, max_steps=1)
    assert_same_weights(weights(trainer.model), after_one_step(load(model_folder), dataset())[0])


@pytest.mark.filterwarnings("ignore:.*tokens are lost")
def test_a_streams_losses_are_still_logged_once_its_second_epoch_has_begun(train):
    rows = datasets.Dataset.from_list(text(*[9] * 15, 30)).to_iterable_dataset()
    log = train(rows, max_steps=4, max_length=20, overlong="drop").state.log_history[-1]
    assert (log["dropped_overlong"], log["lost_tokens"]) == (1, 30)


def test_an_endless_stream_is_read_one_step_ahead_at_most(train):
    read = []

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                read.append(1)
                yield text(9)[0]

    assert train(Endless(), max_steps=3).state.num_input_tokens_seen == 3 * 45
    assert len(read) <= 4 * 5


@pytest.mark.parametrize("stream", [False, True])
def test_groups_share_a_step_and_every_sample_counts_once(stream, model_folder):
    rows = dataset(30)
    data = datasets.Dataset.from_list(rows).to_iterable_dataset() if stream else rows
    steps = steps_of(data, load(model_folder), tokens_per_step=60, group_column="group")
    assert len(steps) > 2
    assert sorted(ids for step in steps for ids in step) == sorted(x["input_ids"] for x in rows)
    step_of = {tuple(ids): number for number, step in enumerate(steps) for ids in step}
    assert len({(row["group"], step_of[tuple(row["input_ids"])]) for row in rows}) == 10


def test_overlong_samples(train, model_folder):
    data, model, limit = text(4, 13), load(model_folder), {"max_length": 10}
    with pytest.raises(ValueError, match=r"max_length=10: row 1 \(13 tokens\)"):
        train(data, **limit)
    with pytest.raises(ValueError, match=r"max_length=256: row 0"):
        train([[5] * 257])
    for overlong, lost in (("truncate", 3), ("drop", 13)):
        with pytest.warns(UserWarning, match=f"{lost} tokens are lost"):
            trainer = train(data, overlong=overlong, **limit, **ONE_STEP)
        assert trainer.state.log_history[-1]["lost_tokens"] == lost
        assert trainer.state.num_input_tokens_seen == 17 - lost
    (step,) = steps_of(data[1:], model, tokens_per_step=99, overlong="split", **limit)
    assert step == [list(range(3, 13)), list(range(12, 16))]  # each of 4 to 15 is a target once
    chat = [{"input_ids": [5] * 13, "labels": [-100] * 11 + [5, 5]}]
    with pytest.raises(ValueError, match="is not plain text"):
        train(chat, overlong="split", **limit)
    with pytest.raises(ValueError, match=r"no sample with a target is left.*1 dropped for having"):
        train(chat, overlong="truncate", **limit)


def test_samples_without_a_target_move_no_weight(train):
    idle = [{"input_ids": [5, 6, 7], "labels": [-100] * 3}, {"input_ids": [5]}, {"input_ids": []}]
    single = {"tokens_per_step": None, "per_device_train_batch_size": 1}
    with pytest.warns(UserWarning, match="3 dropped for having no target"):
        trainer = train(idle + text(5), **single)
    assert_same_weights(weights(trainer.model), weights(train(text(5), **single).model))


@pytest.mark.parametrize("layout", [{"max_tokens": 1}, {"max_tokens": 99, "share_prefixes": True}])
def test_eval_loss_is_weighted_by_token(layout, tmp_path):
    config = tiny_config("mixtral", output_router_logits=True)
    model, eager = random_model(config, "eager"), random_model(config, "eager")
    trainer = PackedTrainer(model, arguments(tmp_path, **layout), eval_dataset={"a": text(2, 3, 9)})
    assert trainer.evaluate()["eval_a_loss"] == pytest.approx(
        mean_loss(eager, text(2, 3, 9)).item()
    )


def test_evaluation_in_inference_mode(tmp_path):
    (model, eager), rows = model_pair("llama"), text(2, 3, 9)
    with torch.inference_mode():
        loss = PackedTrainer(model, arguments(tmp_path)).evaluate(rows)["eval_loss"]
    assert loss == pytest.approx(mean_loss(eager, rows).item())


@pytest.mark.parametrize("share", [False, True])
def test_predict_gives_one_result_a_sample_in_order(share, tmp_path):
    (model, eager), rows = model_pair("llama"), [*dataset(), {"input_ids": [9], "labels": [-100]}]
    output = PackedTrainer(model, arguments(tmp_path, share_prefixes=share)).predict(rows)
    assert len(output.predictions) == len(rows)
    for row, logits, labels in zip(rows, output.predictions, output.label_ids, strict=True):
        length = len(row["input_ids"])
        expected = logits_alone(eager, [torch.tensor(row["input_ids"])])
        assert_same(torch.tensor(logits[:length]), expected)
        assert labels[1:length].tolist() == row["labels"][1:] and (labels[length:] == -100).all()


@pytest.mark.parametrize("stepwise", [False, True])
def test_compute_metrics_sees_every_target(stepwise, tmp_path):
    (model, eager), seen = model_pair("llama"), []

    def count(found, compute_result=True):
        guesses, labels = np.asarray(found.predictions), np.asarray(found.label_ids)
        seen.extend(guesses[:, :-1][labels[:, 1:] != -100].tolist())
        return {"targets": len(seen)} if compute_result else None

    trainer = PackedTrainer(
        model,
        arguments(tmp_path, batch_eval_metrics=stepwise, max_tokens=8),
        compute_metrics=count,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    )
    expected = [
        guess
        for row in dataset()
        for guess, label in zip(
            logits_alone(eager, [torch.tensor(row["input_ids"])]).argmax(-1).tolist(),
            row["labels"][1:],
            strict=False,
        )
        if label != -100
    ]
    assert trainer.evaluate(dataset())["eval_targets"] == len(expected) and seen == expected


def test_callbacks_and_the_best_model(model_folder, tmp_path):
    events = []

    class Listener(TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            events.append("step")

        def on_evaluate(self, *_, **__):
            events.append("evaluate")

    every = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    args = arguments(tmp_path, tokens_per_step=999, greater_is_better=True, **every)
    model = random_model(tiny_config("mixtral"), "sdpa")
    trainer = PackedTrainer(model, args, None, dataset(), dataset(), callbacks=[Listener()])
    trainer.train()
    assert events == ["step", "evaluate"] * 2 and trainer.state.best_global_step == 1
    assert_same_weights(weights(model), weights(load(tmp_path / "checkpoint-1")))


def test_the_best_model_needs_no_checkpoint_to_be_due(model_folder, tmp_path):
    every = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 9}
    best = {"load_best_model_at_end": True, "greater_is_better": True, "tokens_per_step": 999}
    args = arguments(tmp_path, **every, **best)
    trainer = PackedTrainer(load(model_folder), args, None, dataset(), dataset())
    trainer.train()
    first, last = (log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(first) and first > last


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_tokens": 0}, "max_tokens must be an integer, 1 or more"),
        ({"tokens_per_step": 1.5}, "tokens_per_step must be an integer"),
        ({"overlong": "cut"}, "overlong must be one of"),
        ({"group_column": "topic"}, "row 0 has no value for group_column"),
        ({"auto_find_batch_size": True}, "lower max_tokens"),
        ({"data": [{"text": "hi"}]}, "row 0 has no input_ids"),
        ({"data": [[5, 6], [5, 999]]}, "row 1 has the token 999"),
        ({"data": []}, "it is empty"),
    ],
)
def test_bad_settings_are_named(change, message, train):
    with pytest.raises(ValueError, match=message):
        train(**change)


def test_what_the_trainer_would_ignore_is_refused(model_folder, tmp_path, monkeypatch):
    model = load(model_folder)
    with pytest.raises(ValueError, match="needs PackedTrainingArguments"):
        PackedTrainer(model, TrainingArguments(tmp_path))
    with pytest.raises(ValueError, match="leave out data_collator"):
        PackedTrainer(model, arguments(tmp_path), data_collator=list)
    with pytest.raises(ValueError, match="need a patched model"):
        PackedLoader(dataset(), model, Accelerator(cpu=True), tokens_per_step=9)
    args = arguments(tmp_path)
    with monkeypatch.context() as launched, pytest.raises(ValueError, match="accelerate's FSDP"):
        launched.setenv("ACCELERATE_USE_FSDP", "true")
        PackedTrainer(model, args)
    monkeypatch.setattr(
        "hf_attn.parallel.ranks.os", type("Launched", (), {"environ": {"WORLD_SIZE": 2}})
    )
    with pytest.raises(ValueError, match="each would train a model of its own"):
        PackedTrainer(model, args)
