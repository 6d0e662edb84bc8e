"""For several ranks, or one process: `ranks.py MODEL FOLDER CASE...` saves each case's result."""

import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch as spy

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from transformers import TrainerCallback
from transformers.distributed import DistributedConfig

import hf_attn
from hf_attn.checks.tiny import random_model
from hf_attn.training.finite import NonFiniteError
from hf_attn.training.objectives.preference import DPO
from hf_attn.training.objectives.tokens import TokenAccuracy
from tests.helpers import tiny_config
from tests.short_runs import arguments, dataset, load, pairs, weights

WORLD, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
BY_SAMPLES = {"tokens_per_step": None, "per_device_train_batch_size": 2}


class Killer(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)


class Failer(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1 and RANK == 1:
            raise ValueError("the disk of rank 1 is full")


def run(model_folder, folder, case):
    """A case is words, and then `<CHECKPOINT` if it resumes."""
    name, _, resume = case.partition("<")
    words, layout = set(name.split("+")), {}
    if WORLD > 1 and words & {"fsdp", "tp"}:
        tp_size = 2 if "tp" in words else 1
        layout["distributed_config"] = DistributedConfig(
            fsdp_size=WORLD // tp_size, tp_size=tp_size
        )
    model = load(model_folder, lora=bool(words & {"lora", "dpo"}) and "full" not in words, **layout)
    data, settings = dataset(1 if "single" in words else 14), {"share_prefixes": "share" in words}
    if "checkpointing" in words:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    if "moe" in words:
        config = tiny_config("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
        model, data = random_model(config, "sdpa"), dataset(1) * 2
    if "samples" in words:
        settings |= BY_SAMPLES | {"gradient_accumulation_steps": 1 if WORLD > 1 else 2}
    if "save" in words:
        settings |= {"save_strategy": "steps", "save_steps": 1}
    if "loop" in words:
        return {"weights": plain_loop(model, data)}
    own = {}
    if "weighted" in words:
        data = [row | {"size": len(row["input_ids"])} for row in data]
        settings["keep_columns"], own["token_loss"] = ["size"], lambda x, kept: -x / kept["size"]
    args = arguments(folder / f"{WORLD}-{name}", **settings)
    callbacks = [cls() for word, cls in (("kill", Killer), ("fail", Failer)) if word in words]
    if "dpo" in words:
        trainer = hf_attn.PackedTrainer(
            model, args, None, pairs(), objective=DPO(beta=0.5, sft_weight=0.3 * ("full" in words))
        )
    else:
        stream = type("Stream", (), {"__iter__": lambda _: iter(data)})()
        args.max_steps = 7 if "stream" in words else -1
        given = stream if "stream" in words else data
        trainer = hf_attn.PackedTrainer(model, args, None, given, callbacks=callbacks, **own)
    if "memory" in words:
        return stopped_by_memory(trainer)
    if "nan" in words:
        return stopped_by_a_nan(trainer, data[5])
    trainer.train(resume and folder / resume)
    result = {"losses": [log["loss"] for log in trainer.state.log_history if "loss" in log]}
    result["eval_loss"] = trainer.evaluate(trainer.train_dataset)["eval_loss"]
    if "accuracy" in words:
        measuring = hf_attn.PackedTrainer(model, args, objective=TokenAccuracy())
        result["accuracy"] = measuring.evaluate(data)["eval_token_accuracy"]
    if "dpo" not in words:
        result["predictions"] = torch.tensor(trainer.predict(data).predictions)
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()
    return result | {"weights": weights(model)}


def stopped_by_a_nan(trainer, row):
    """One rank meets it, and all must stop."""
    row["size"] = 0
    with pytest.raises(NonFiniteError, match=r"the loss of step \d .*row 5"):
        trainer.train()
    for module in trainer.model.modules():
        getattr(module, "reshard", lambda: None)()
    return {"weights": weights(trainer.model)}


def stopped_by_memory(trainer):
    """Several ranks cannot do a step again, so they name the setting. No weight changes."""

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    trainer.args.max_tokens = trainer.args.tokens_per_step = 999
    trainer.model.get_input_embeddings().register_forward_hook(fail)
    message = r"Set max_tokens=\d\d\." if WORLD > 1 else "does not fit in memory by itself"
    with pytest.raises(torch.OutOfMemoryError, match=message):
        trainer.train()
    return {"weights": weights(trainer.model)}


def plain_loop(model, data):
    accelerator, syncs = Accelerator(cpu=True), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer = accelerator.prepare(hf_attn.patch(model), optimizer)
    loader = hf_attn.PackedLoader(data, model, accelerator, tokens_per_step=90, max_tokens=16)
    if WORLD > 1:
        model.register_comm_hook(
            None, lambda _, bucket: syncs.append(1) or allreduce_hook(None, bucket)
        )
    with spy.object(dist, "all_gather", wraps=dist.all_gather) as collective:
        for step in loader:
            for batch, weight in step.accumulate(model):
                accelerator.backward(model(**batch).loss * weight)
            optimizer.step()
            optimizer.zero_grad()
    if WORLD > 1:
        assert len(syncs) == collective.call_count == len(loader) > 1
        check_collectives(accelerator, model)
        with pytest.raises(ValueError, match="the ranks differ"):
            next(
                iter(hf_attn.PackedLoader(data[RANK::WORLD], model, accelerator, tokens_per_step=9))
            )
    return weights(accelerator.unwrap_model(model))


def check_collectives(accelerator, model):
    """Three ranks, of which the last is idle."""
    data = [[5, 6, 7, 8, 9], [5, 6]]
    (step,) = hf_attn.PackedLoader(data, model, accelerator, tokens_per_step=99)
    dp, modes = step.metadata, hf_attn.ForwardMode
    assert (dp.tokens, dp.targets, dp.samples) == ((5, 2, 0), (4, 1, 0), (1, 1, 0))
    assert dp.modes == (modes.EXTEND, modes.EXTEND, modes.IDLE) and not dp.all_extend
    assert (dp.local_count, dp.local_offset) == [(5, 0), (2, 5), (0, 7)][RANK]
    with hf_attn.observe(model) as forwards, torch.no_grad():
        [model(**batch) for batch, _ in step.accumulate(model)]
    assert [forward.mode for forward in forwards] == [dp.modes[RANK]]
    whole, own = (
        torch.arange(14.0).view(7, 2),
        slice(dp.local_offset, dp.local_offset + dp.local_count),
    )
    rows, spread = whole[own].clone().requires_grad_(), (whole * (RANK + 1)).requires_grad_()
    gathered, reduced = dp.all_gather(rows), dp.reduce_scatter(spread)
    assert gathered.equal(whole) and reduced.equal(6 * whole[own])
    gathered.backward(spread.detach()), reduced.backward(rows.detach())
    assert rows.grad.equal(6 * whole[own]) and spread.grad.equal(whole)
    with dp.sized(dp.samples):
        assert dp.all_gather(torch.full((dp.local_count,), RANK)).tolist() == [0, 1]
    assert dp.max_count == 5


if __name__ == "__main__":
    for each in sys.argv[3:]:
        found = run(sys.argv[1], Path(sys.argv[2]), each)
        if RANK == 0:
            torch.save(found, Path(sys.argv[2]) / f"{WORLD}-{each.replace('/', '-')}.pt")
        dist.barrier()
