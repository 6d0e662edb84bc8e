"""One optimizer step through the trainer, and its oracle: each sample alone in eager attention."""

import random
import tempfile
from functools import cache
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers.distributed import DistributedConfig

import hf_attn
from hf_attn.checks.tiny import random_model
from tests.helpers import tiny_config
from tests.short_runs import arguments, load, mean_loss, weights

ONE_STEP = {
    "optim": "sgd",
    "learning_rate": 1.0,
    "weight_decay": 0.0,
    "max_grad_norm": 0.0,
    "max_steps": 1,
    "tokens_per_step": 10**6,
}


@cache
def saved(family):
    folder = tempfile.TemporaryDirectory()
    # transformers cannot shard fewer experts than there are ranks.
    experts = {"num_local_experts": 3} if family in ("mixtral", "gpt_oss") else {}
    config = tiny_config(family, max_position_embeddings=256, **experts)
    random_model(config, "eager").save_pretrained(folder.name)
    return folder


def tiny(family="llama", *, lora=False, fsdp=False, **settings):
    if fsdp and dist.is_initialized():
        settings["distributed_config"] = DistributedConfig(fsdp_size=dist.get_world_size())
    return load(saved(family).name, lora, **settings)


def with_labels(samples, seed):
    """Targets start anywhere, so some slices have none, and some shared prefixes have some."""
    rng, rows = random.Random(seed), []
    for ids in samples:
        prompt = rng.choice([1, len(ids) - 1, rng.randrange(1, len(ids))])
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def random_rows(lengths, seed=0):
    rng = random.Random(seed)
    return with_labels([rng.choices(range(3, 100), k=length) for length in lengths], seed)


def forward_sizes(model):
    """Collects the tokens of each forward, and whether it has gradients."""
    sizes = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, given: sizes.append((given[0].numel(), torch.is_grad_enabled()))
    )
    return sizes


def one_step(model, rows, settings, **named):
    """The trainer, and the gradient that it has applied."""
    before = weights(model)
    # Trainer's garbage collection would take longer than the step.
    with tempfile.TemporaryDirectory() as folder, mock.patch("gc.collect"):
        args = arguments(folder, **ONE_STEP | settings)
        trainer = hf_attn.PackedTrainer(model, args, None, rows, **named)
        trainer.train()
    return trainer, {name: before[name] - after for name, after in weights(model).items()}


def logprobs_alone(eager, row):
    """Aligned with the labels."""
    logits, labels = eager(torch.tensor([row["input_ids"]])).logits[0], torch.tensor(row["labels"])
    return F.pad(-F.cross_entropy(logits[:-1], labels[1:], reduction="none"), (1, 0))


def gradient(model, loss):
    loss.backward()
    return {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in model.named_parameters()
    }


def assert_same_gradient(ours, expected):
    assert ours.keys() == expected.keys()
    floor = 1e-2 * max(grad.abs().max() for grad in expected.values())
    assert floor > 0
    for name, grad in expected.items():
        assert (ours[name] - grad).abs().max() < 3e-4 * max(grad.abs().max(), floor), name


def assert_step_is_exact(family, rows, settings, *, lora=False, fsdp=False):
    """Returns what `forward_sizes` has collected."""
    model = tiny(family, lora=lora, fsdp=fsdp)
    eager = tiny(family, lora=lora, attn_implementation="eager")
    sizes = forward_sizes(model)
    trainer, ours = one_step(model, rows, settings)
    assert_same_gradient(ours, gradient(eager, loss := mean_loss(eager, rows)))
    assert abs(trainer.state.log_history[0]["loss"] - loss.item()) < 2e-4
    assert trainer.state.num_input_tokens_seen == sum(len(row["input_ids"]) for row in rows)
    return sizes


def checkpointing(number):
    """In turn: none, torch's usual kind, and the reentrant kind."""
    options = {"use_reentrant": number % 3 == 2}
    return {"gradient_checkpointing": number % 3 > 0, "gradient_checkpointing_kwargs": options}
