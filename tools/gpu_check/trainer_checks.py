"""Checks of `PackedTrainer` on a small model."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch._dynamo.utils import clear_compilation_metrics, counters, get_compilation_metrics
from torch.nn.parallel import DistributedDataParallel

from hf_attn import PackedTrainer, PackedTrainingArguments, observe, patch
from hf_attn.patches.memory_estimate import decoder_layers
from tools.gpu_check import Figures
from tools.gpu_check.small_model import (
    FP32_TOLERANCE,
    HALF_TOLERANCE,
    gradient,
    half_precision,
    load_model,
    loss_alone,
    mixed_precision,
    random_samples,
    require_close,
)

WAITED = "called a synchronizing CUDA operation"
# With these, one step moves the weights by their gradient.
ONE_SGD_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "max_steps": 1}


def lora_learns_and_resumes(device: torch.device, steps: int = 20) -> Figures:
    """The main job: LoRA in half precision, with shared prefixes, on a model from a folder."""
    samples = random_samples(0, [5, 40, 21, 9] * 4, common=30)
    settings = {
        **mixed_precision(device),
        "max_steps": steps,
        "learning_rate": 5e-3,
        "share_prefixes": True,
        "save_strategy": "steps",
        "save_steps": steps // 2,
    }
    with TemporaryDirectory() as folder:
        unbroken, resumed = (
            _trainer(load_model("sdpa", device, lora=True), samples, f"{folder}/{run}", **settings)
            for run in ("unbroken", "resumed")
        )
        before = unbroken.evaluate(unbroken.train_dataset)["eval_loss"]
        unbroken.train()
        with observe(patch(resumed.model)) as forwards:
            resumed.train(f"{folder}/unbroken/checkpoint-{steps // 2}")
    if len(forwards) >= steps:
        raise AssertionError("the resumed run began again at the first step")
    after, after_resuming = (x.evaluate(x.train_dataset)["eval_loss"] for x in (unbroken, resumed))
    losses: Figures = {"before": before, "after": after, "after resuming": after_resuming}
    # A GPU's backward passes do not repeat bit for bit.
    if not abs(after_resuming - after) < 0.05 * (before - after):
        raise AssertionError(f"the loss does not fall, or falls otherwise on resuming: {losses}")
    return losses


def a_step_never_waits(device: torch.device) -> Figures:
    """In half precision and in fp32, which take different kernels, and with shared prefixes."""
    half = mixed_precision(device)
    samples = random_samples(0, [20, 3, 41], common=10)
    with TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        for settings in (half, half | {"share_prefixes": True}, {}):
            model = load_model("sdpa", device, lora=True)
            trainer = _trainer(model, samples, folder, max_steps=2, **settings)
            with mock.patch.object(trainer, "training_step", partial(_watched_step, trainer)):
                trainer.train()
    waits = Counter(f"{x.filename}:{x.lineno}" for x in raised if WAITED in str(x.message))
    if ours := [place for place in waits if not place.startswith(transformers.__path__[0])]:
        raise AssertionError(f"a step waits for the device at {', '.join(ours)}")
    return {"transformers' own waits, in three steps": dict(waits)}


def _watched_step(trainer: PackedTrainer, *arguments: Any) -> Tensor:
    warmed_up = trainer.state.global_step > 0
    torch.cuda.set_sync_debug_mode("warn" if warmed_up else "default")
    try:
        return PackedTrainer.training_step(trainer, *arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def checkpointing_follows_eager(device: torch.device) -> Figures:
    errors: Figures = {}
    for reentrant in (False, True):
        how = {"use_reentrant": reentrant}
        settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": how}
        model, calls = load_model("sdpa", device, lora=True), mock.Mock(return_value=None)
        decoder_layers(model)[0].get_submodule("self_attn").register_forward_pre_hook(calls)
        errors[str(how)] = _checked_step(model, random_samples(0, common=10), **settings)[0]
        if calls.call_count < 2:
            raise AssertionError(f"with {how}, backward did not run the first layer again")
    return errors


def an_episode_on_a_hybrid_follows_eager(device: torch.device, turns: int = 8) -> Figures:
    """Its tree is larger than a forward, so keys, values and states are carried between passes."""
    history, *parts = random_samples(0, [70] + [12, 16, 4] * turns)
    samples = []
    for question, reasoning, answer in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        samples.append(torch.cat([history, question, reasoning, answer]))
        history = torch.cat([history, question, answer])
    eager = load_model("eager", device, lora=True, hybrid=True)
    expected, figures = gradient(eager, loss_alone(eager, samples)), Figures()
    # fp16 may skip its first steps.
    for bf16 in {False, half_precision(device) == torch.bfloat16}:
        model = patch(load_model("sdpa", device, lora=True, hybrid=True))
        with observe(model) as forwards:
            result, _ = train_steps(model, samples, bf16=bf16, share_prefixes=True, max_tokens=80)
        if (longest := max(forward.num_real_tokens for forward in forwards)) > 80:
            raise AssertionError(f"nothing was carried: a forward had {longest} tokens")
        what, tolerance = f"the gradient with {bf16=}", HALF_TOLERANCE if bf16 else FP32_TOLERANCE
        figures[what] = require_close(what, result, expected, tolerance)
    return figures


@contextmanager
def compiling_must_succeed() -> Iterator[None]:
    """The trainer would only warn, and go on uncompiled."""
    counters.clear()
    clear_compilation_metrics()
    # Recorded, because the compiler would swallow a warning that is raised as an error.
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        yield
    if failures := [str(x.message) for x in raised if "uncompiled" in str(x.message)]:
        raise AssertionError(f"Inductor failed: {failures[0]}")
    if untraced := [frame for frame in get_compilation_metrics() if frame.fail_type]:
        raise AssertionError(f"Dynamo failed on {untraced[0].co_name}: {untraced[0].fail_reason}")
    if not counters["stats"]["unique_graphs"]:
        raise AssertionError("nothing was compiled")


def compiled_layers_match(device: torch.device) -> Figures:
    """Inductor compiles the layers, and the first pack's graphs serve packs of other lengths."""
    samples = random_samples(0, [150, 3, 61, 40, 77, 9, 33, 110, 5], common=10)
    settings = {
        "bf16": half_precision(device) == torch.bfloat16,  # fp16 may skip its first steps.
        "max_steps": 3,
        "per_device_train_batch_size": 3,
        "learning_rate": 1e-2,
        "share_prefixes": True,
    }
    expected = train_steps(load_model("sdpa", device, lora=True), samples, **settings)[0]
    model, graphs = load_model("sdpa", device, lora=True), []
    model.register_forward_hook(lambda *_: graphs.append(counters["stats"]["unique_graphs"]))
    with compiling_must_succeed():
        result = train_steps(model, samples, torch_compile=True, **settings)[0]
    if graphs[0] != graphs[-1]:
        raise AssertionError(f"only the first step should compile, but the graphs number {graphs}")
    error = require_close("the compiled steps' result", result, expected, HALF_TOLERANCE)
    return {"error": error, "graphs": graphs[0]}


def one_rank_follows_eager(device: torch.device) -> Figures:
    """The collectives and DDP run on NCCL, although with nobody to talk to."""
    with TemporaryDirectory() as folder:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, Path(folder, "store").as_uri(), world_size=1, rank=0)
        try:
            with mock.patch.dict(os.environ, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1"):
                model = load_model("sdpa", device, lora=True)
                error, trainer = _checked_step(model, random_samples(0), max_tokens=320)
        finally:
            dist.destroy_process_group()
    wrapped = isinstance(trainer.model_wrapped, DistributedDataParallel)
    if device.type == "cuda" and not wrapped:  # On a CPU, accelerate needs two ranks for DDP.
        raise AssertionError("the trainer did not use DDP, so NCCL was not tried")
    return {"backend": backend, "gradient error": error}


def a_step_is_redone_when_memory_runs_out(device: torch.device, samples: int = 256) -> Figures:
    """The step runs once freely, and then with half of the memory that its forward took."""
    rows = random_samples(0, [200] * samples)
    models = [patch(load_model("sdpa", device, lora=True)) for _ in range(2)]
    expected = train_steps(models[0], rows, max_tokens=200 * samples)[0]
    torch.cuda.empty_cache()
    peak, resting = torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction((resting + peak) / 2 / total)
    with observe(models[1]) as forwards:
        result = train_steps(models[1], rows, max_tokens=200 * samples)[0]
    sizes = [forward.num_real_tokens for forward in forwards]
    if sizes[-1] == 200 * samples:
        raise AssertionError("memory did not run out, so nothing was redone")
    error = require_close("the redone step's gradient", result, expected, FP32_TOLERANCE)
    return {"tokens in each forward": sizes, "gradient error": error}


def _checked_step(
    model: nn.Module, samples: Sequence[Tensor], **settings: object
) -> tuple[float, PackedTrainer]:
    """Takes a step with LoRA, and gives its gradient's distance from that of each sample alone."""
    eager = load_model("eager", next(model.parameters()).device, lora=True)
    expected = gradient(eager, loss_alone(eager, samples))
    result, trainer = train_steps(model, samples, share_prefixes=True, **settings)
    return require_close("the step's gradient", result, expected, FP32_TOLERANCE), trainer


def train_steps(
    model: nn.Module, samples: Sequence[Tensor], **settings: object
) -> tuple[Tensor, PackedTrainer]:
    """Trains, by default for one step, and gives how far the weights have fallen."""

    def trained_weights() -> Tensor:
        return torch.cat([x.detach().flatten() for x in model.parameters() if x.requires_grad])

    before = trained_weights()
    with TemporaryDirectory() as folder:
        settings = {**ONE_SGD_STEP, "per_device_train_batch_size": len(samples), **settings}
        trainer = _trainer(model, samples, folder, **settings)
        trainer.train()
    return before - trained_weights(), trainer


def _trainer(
    model: nn.Module, samples: Sequence[Tensor], folder: str, **settings: Any
) -> PackedTrainer:
    use_cpu = next(model.parameters()).is_cpu
    settings = {"use_cpu": use_cpu, "save_strategy": "no", "disable_tqdm": True, **settings}
    rows = [{"input_ids": ids.tolist()} for ids in samples]
    return PackedTrainer(model, PackedTrainingArguments(folder, **settings), train_dataset=rows)
