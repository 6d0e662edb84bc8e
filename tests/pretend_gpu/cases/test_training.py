"""Training, evaluation, resuming and generation take a GPU's branches, and stay right."""

import json
import re

import pytest
import torch

import hf_attn
from hf_attn.cli.main import main
from tests.helpers import assert_same, logits_alone, pack, pad, random_samples
from tests.pretend_gpu.device import GPU, H100, T4
from tests.short_runs import arguments, assert_same_weights, dataset, load, mean_loss, weights

FLASH, EFFICIENT = "_flash_attention", "_efficient_attention"
LAYERS = 2
# The card, the precision that it trains in, and the attention op that it should get.
CARDS = pytest.mark.parametrize(
    ("card", "dtype", "kernel"),
    [(H100, torch.bfloat16, FLASH), (T4, torch.float16, EFFICIENT)],
    ids=["H100", "T4"],
)


def attention_launches(recording):
    return {name: n for name, n in recording.launch_counts.items() if "attention" in name}


def gpu_trainer(model, output, dtype=torch.float32, callbacks=None, **changes):
    precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    args = arguments(output, **{"use_cpu": False, "max_steps": 3, **precision, **changes})
    return hf_attn.PackedTrainer(model, args, train_dataset=dataset(), callbacks=callbacks)


@CARDS
def test_the_lora_recipe_learns_through_the_varlen_kernels(
    card, dtype, kernel, model_folder, tmp_path, capsys
):
    GPU.card = card
    rows = [{"prompt": f"say {n}", "completion": "yes " * (n % 3 + 1)} for n in range(8)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    paths = f"--model {model_folder} --data {tmp_path}/data.jsonl --output_dir {tmp_path}/out"
    flags = "--holdout 2 --num_train_epochs 3 --learning_rate 1e-2 --warmup_steps 0"
    with GPU.recording() as recording:
        assert main(["train", "lora", *paths.split(), *flags.split()]) == 0
    before, after = re.search(r"(\S+) before, (\S+) after", capsys.readouterr().out).groups()
    assert float(after) < float(before) - 0.1
    stock = "_scaled_dot_product_flash_attention_for_cpu"  # with which the result is checked
    assert attention_launches(recording).keys() == {
        f"{kernel}_forward",
        f"{kernel}_backward",
        stock,
    }
    assert {x.dtype for x in recording.launches if "attention" in x.name} == {dtype}
    assert (tmp_path / "out/adapter_model.safetensors").exists()


@CARDS
@pytest.mark.parametrize("share_prefixes", [False, True])
def test_a_step_launches_attention_once_a_layer_and_never_waits(
    card, dtype, kernel, share_prefixes, model_folder, tmp_path
):
    GPU.card = card
    model = load(model_folder, lora=True)
    settings = {"share_prefixes": share_prefixes, "max_tokens": 99, "logging_steps": 99}
    trainer = gpu_trainer(model, tmp_path, dtype, **settings)
    with GPU.recording() as recording:
        trainer.train()
    assert attention_launches(recording) == {
        f"{kernel}_forward": 3 * LAYERS,
        f"{kernel}_backward": 3 * LAYERS,
    }
    # The run's end looks for NaNs in the steps and in the weights. With a scaler, each step does.
    looks = 1 + (3 if dtype == torch.float16 else 1)
    assert ["finite.py" in place for place, _ in recording.our_waits] == [True] * looks


@CARDS
def test_evaluation_gives_the_loss_of_each_sample_alone(
    card, dtype, kernel, model_folder, tmp_path
):
    GPU.card = card
    trainer = gpu_trainer(load(model_folder), tmp_path, dtype)
    with GPU.recording() as recording:
        loss = trainer.evaluate(dataset())["eval_loss"]
    expected = mean_loss(load(model_folder, attn_implementation="eager"), dataset()).item()
    assert loss == pytest.approx(expected, rel=torch.finfo(dtype).eps)
    assert attention_launches(recording).keys() == {f"{kernel}_forward"}


def test_training_in_fp32_reaches_the_weights_that_a_cpu_does(model_folder, tmp_path):
    trained = []
    for use_cpu in (False, True):
        trainer = gpu_trainer(load(model_folder), tmp_path, share_prefixes=True, use_cpu=use_cpu)
        trainer.train()
        assert trainer.model.device.type == ("cpu" if use_cpu else "cuda")
        trained.append(weights(trainer.model.cpu()))
    assert_same_weights(*trained)


def test_a_resumed_run_in_fp16_ends_as_an_unbroken_one(model_folder, tmp_path):
    """Its scaler has a state too. The rehearsal of `make gpu-check` resumes in bf16."""
    GPU.card, dtype = T4, torch.float16
    saving = {"save_strategy": "steps", "save_steps": 1}
    unbroken = gpu_trainer(load(model_folder, lora=True), tmp_path / "a", dtype, **saving)
    unbroken.train()
    resumed = gpu_trainer(load(model_folder, lora=True), tmp_path / "b", dtype, **saving)
    resumed.train(str(tmp_path / "a/checkpoint-2"))
    assert [folder.name for folder in tmp_path.glob("b/checkpoint-*")] == ["checkpoint-3"]
    assert_same_weights(weights(resumed.model), weights(unbroken.model))


@pytest.mark.parametrize("card", [H100, T4], ids=["H100", "T4"])
def test_left_padded_generation_equals_each_prompt_alone(card, model_folder):
    GPU.card = card
    prompts = random_samples([2, 7])
    model = load(model_folder, attn_implementation="hf_attn").cuda()
    batch = {key: value.cuda() for key, value in pad(prompts, "left").items()}
    greedy = {"do_sample": False, "min_new_tokens": 3, "max_new_tokens": 3, "pad_token_id": 0}
    with GPU.recording() as recording:
        generated = model.generate(**batch, **greedy)[:, -3:].tolist()
    eager = load(model_folder, attn_implementation="eager")
    assert generated == [eager.generate(ids[None], **greedy)[0, -3:].tolist() for ids in prompts]
    assert sum(attention_launches(recording).values()) == 3 * LAYERS


def test_a_compiled_pack_equals_each_sample_alone(model_folder):
    samples = random_samples([5, 2, 9])
    model = load(model_folder, attn_implementation="hf_attn").cuda()
    batch = {key: x.to("cuda") for key, x in pack(samples, "position_ids", "seq_info").items()}
    logits = torch.compile(model, fullgraph=True, backend="eager")(**batch, use_cache=False).logits
    eager = load(model_folder, attn_implementation="eager")
    assert_same(logits[0].cpu(), logits_alone(eager, samples))
