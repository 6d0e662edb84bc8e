"""Short training runs of tiny models, for one process or several, and their oracle."""

import random
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import hf_attn


def dataset(count=14, seed=0):
    """Uneven samples with prompts, most of which begin alike."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        stem = [5, 6, 7, 8, 9][: rng.choice([0, 4, 5])]
        ids = stem + rng.choices(range(3, 100), k=rng.choice([2, 3, 6, 20]))
        prompt = rng.randrange(len(ids))
        labels = [-100] * prompt + ids[prompt:]
        rows.append({"input_ids": ids, "labels": labels, "group": number // 3})
    return rows


def pairs(count=5):
    rows = zip(dataset(count, 1), dataset(count, 2), strict=True)
    return [
        {
            f"{side}_{key}": ([3, 4, 5, 6] if key == "input_ids" else [-100] * 4) + x["input_ids"]
            for side, x in zip(("chosen", "rejected"), row, strict=True)
            for key in ("input_ids", "labels")
        }
        for row in rows
    ]


def load(folder, lora=False, **settings):
    model = AutoModelForCausalLM.from_pretrained(folder, **settings)
    if not lora:
        return model
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))


def arguments(output, **changes):
    # Adam's usual epsilon would blow rounding in a near-zero gradient up to a full step.
    settings = {
        "use_cpu": True,
        "tokens_per_step": 45,
        "max_tokens": 24,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
    }
    return hf_attn.PackedTrainingArguments(str(output), **settings | changes)


def weights(model):
    whole = {
        n: x.full_tensor() if hasattr(x, "full_tensor") else x for n, x in model.named_parameters()
    }
    return {name: weight.detach().clone() for name, weight in whole.items()}


def assert_same_weights(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        assert (ours[name] - weight).abs().max() < 2e-5, name  # a step moves them by 1e-2


def mean_loss(eager, rows):
    """Over all targets, with each sample alone."""
    total = count = 0
    for row in rows:
        ids, labels = torch.tensor(row["input_ids"]), torch.tensor(row["labels"])
        logits = eager(ids[None]).logits[0]
        total = total + F.cross_entropy(logits[:-1], labels[1:], reduction="sum")
        count += int((labels[1:] != -100).sum())
    return total / count


def on_ranks(ranks, module, *arguments):
    """Run a module on several processes, which have joined a group on gloo."""
    return run_module("tests.launcher", ranks, module, *arguments)


def torchrun(ranks, module, *arguments):
    """The same as users do it, which takes far longer to start."""
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return run_module(*launcher, f"--nproc_per_node={ranks}", "-m", module, *arguments)


def run_module(*command):
    return subprocess.run(
        [sys.executable, "-m", *map(str, command)],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=600,
    )
