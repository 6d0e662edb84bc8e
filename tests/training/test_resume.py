import json
import shutil

import datasets
import pytest
from accelerate import Accelerator

import hf_attn
from hf_attn import PackedLoader
from hf_attn.checks.tiny import random_model
from tests.helpers import tiny_config
from tests.short_runs import assert_same_weights, dataset, load, weights


@pytest.mark.parametrize("case", ["llama", "lora", "mixtral", "stream", "dropout"])
@pytest.mark.parametrize("step", [3, 4])
def test_resuming_continues_with_the_next_samples(case, step, train, model_folder, tmp_path):
    def build():
        if case in ("mixtral", "dropout"):
            config = tiny_config("mixtral", attention_dropout=0.2 * (case == "dropout"))
            return random_model(config, "sdpa")
        return load(model_folder, lora=case == "lora")

    data = datasets.Dataset.from_list(dataset())
    data = data.to_iterable_dataset().shuffle(0, buffer_size=4) if case == "stream" else data
    unbroken = train(data, build(), save_strategy="steps", save_steps=1, max_steps=9)
    layout = {} if case == "dropout" else {"max_tokens": 50, "share_prefixes": True}
    resumed = train(data, build(), tmp_path / f"checkpoint-{step}", max_steps=9, **layout)
    assert_same_weights(weights(resumed.model), weights(unbroken.model))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "seed was 42 and is now 1"),
        ({"data_seed": 1}, "seed was 42 and is now 1"),
        ({"tokens_per_step": 46}, "tokens_per_step was 45 and is now 46"),
        ({"data": dataset()[::-1]}, "the data has changed"),
        ({"max_length": 20, "overlong": "drop"}, "the data has changed"),
        ({"group_column": "group"}, "the data has changed"),
    ],
)
def test_resuming_another_run_is_refused(change, cause, train):
    train(save_strategy="steps", max_steps=2)
    with pytest.raises(ValueError, match=cause):
        train(resume=True, **change)


@pytest.mark.parametrize("stream", [False, True])
def test_resuming_a_finished_run_trains_no_further(stream, train):
    data = datasets.Dataset.from_list(dataset())
    data = data.to_iterable_dataset() if stream else data
    settings = {"max_steps": 3, "lr_scheduler_type": "constant", "save_strategy": "steps"}
    finished, resumed = train(data, **settings), train(data, resume=True, **settings)
    assert resumed.state.global_step == 3
    assert_same_weights(weights(resumed.model), weights(finished.model))


def test_changed_data_can_go_on_from_the_weights_and_the_optimizer(train, tmp_path):
    one_step = {"tokens_per_step": 999, "lr_scheduler_type": "constant", "max_steps": 2}
    changed = dataset()[::-1]  # A step holds it all, so the result is the unbroken run's.
    unbroken = train(**one_step, save_strategy="steps", save_steps=1)
    with pytest.raises(ValueError, match=r"may have corrected.*Set ignore_data_skip"):
        train(changed, resume=tmp_path / "checkpoint-1", **one_step)
    resumed = train(changed, resume=tmp_path / "checkpoint-1", ignore_data_skip=True, **one_step)
    assert_same_weights(weights(resumed.model), weights(unbroken.model))


def test_a_checkpoint_that_was_cut_short_is_passed_over(train, tmp_path):
    unbroken = weights(train(save_strategy="steps", save_steps=1, max_steps=7).model)
    (tmp_path / "checkpoint-7/trainer_state.json").unlink()
    (tmp_path / "checkpoint-6/optimizer.pt").unlink()
    for file in ("5/trainer_state.json", "4/model.safetensors", "3/optimizer.pt"):
        path = tmp_path / f"checkpoint-{file}"
        path.write_bytes(path.read_bytes()[:-9])
    with pytest.warns(UserWarning, match="passing over .*checkpoint-3"):
        resumed = train(resume=True, max_steps=7)
    assert resumed.state.log_history[-1]["step"] == 7 and resumed.meter.run.samples < 28
    assert_same_weights(weights(resumed.model), unbroken)
    with pytest.raises(ValueError, match=r"cut short: optimizer\.pt is missing"):
        train(resume=tmp_path / "checkpoint-6")
    for step in (1, 2):
        shutil.rmtree(tmp_path / f"checkpoint-{step}")
    with pytest.raises(ValueError, match="no whole checkpoint"):
        train(resume=True)


def test_format_1_stays_readable_and_a_later_one_is_refused(train, model_folder, tmp_path):
    state = {"format": 1, "step": 5, "seed": 42, "tokens_per_step": 45, "samples_per_step": None}
    model = hf_attn.patch(load(model_folder))
    loader = PackedLoader(dataset(), model, Accelerator(cpu=True), tokens_per_step=45)
    loader.load_state_dict(state | {"fingerprint": 3983850607})
    following = [sorted(step.metadata.seq_lengths[0]) for step in loader]
    assert following == [[3, 7, 25], [7, 7, 24], [6, 11, 25]]
    train(save_strategy="steps", max_steps=1)
    file = tmp_path / "checkpoint-1/hf_attn_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    with pytest.raises(ValueError, match="Upgrade hf_attn"):
        train(resume=True)


def test_a_reused_folder_resumes_its_latest_run(train, model_folder):
    saving = {"save_strategy": "steps", "save_steps": 2}
    train(**saving, max_steps=6)
    latest = weights(train(model=load(model_folder, lora=True), **saving, max_steps=2).model)
    resumed = train(model=load(model_folder, lora=True), resume=True, max_steps=2)
    assert_same_weights(weights(resumed.model), latest)


def test_a_warm_up_leaves_a_step_that_learns(train, model_folder):
    trained = weights(train(max_steps=1, warmup_steps=5).model)
    assert not trained["lm_head.weight"].equal(load(model_folder).lm_head.weight)


def test_a_run_that_is_made_longer_follows_its_new_settings(train, tmp_path):
    train(max_steps=2, save_strategy="steps", save_steps=2)
    longer = train(resume=True, max_steps=4, save_strategy="steps", save_steps=1)
    rates = [log["learning_rate"] for log in longer.state.log_history if "loss" in log]
    assert rates[2:] == pytest.approx([1e-2 / 2, 1e-2 / 4])
    assert (tmp_path / "checkpoint-3").is_dir()


def test_no_checkpoint_holds_the_hub_token(train, tmp_path):
    trainer = train(max_steps=1, save_strategy="steps", hub_token="made_up_secret")
    assert trainer.args.hub_token == "made_up_secret"
    assert not [x for x in tmp_path.glob("checkpoint-1/*") if b"made_up_secret" in x.read_bytes()]
