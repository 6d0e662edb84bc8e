"""Measurements at real sizes. They report figures beside their targets, and judge no time."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_attn.bench.measure import device_time
from hf_attn.bench.setup import Setup, lengths_of
from hf_attn.bench.trainer_race import (
    TrainerFactory,
    best_stock_flash,
    packed_trainer,
    race_trainers,
    stock_trainer,
)
from hf_attn.bench.training_speed import needed_operations
from hf_attn.cli import bench
from tools import workloads
from tools.gpu_check import Figures
from tools.gpu_check.trainer_checks import compiling_must_succeed
from tools.roofline import Launch, describe, modelled_seconds
from tools.workloads import LLAMA_1B, LLAMA_8B, Forward

H100_PEAK_FLOPS = 989e12


def training_speed(device: torch.device, *, compiled: bool = False, **sizes: Any) -> Figures:
    """LoRA against a flattening Trainer. The targets on an H100 are 1.4 times, and 45% of peak."""
    usual = Setup(model="llama-1b", samples=960, batch_size=96, max_tokens=16384, rounds=2)
    setup = replace(usual, device=device, memory=False, **sizes)
    samples = [{key: x[key] for key in ("input_ids", "labels")} for x in setup.typical_rows]
    # Without flash-attn, the flag alone lends Trainer torch's flash kernel, and nothing else of
    # ours. With the larger packs, Trainer's logits may run out of memory.
    best = best_stock_flash(device)
    rivals = [(best or "hf_attn", size) for size in (48, 96)] + [("sdpa", 16)] * (not best)
    builders: dict[str, TrainerFactory] = {
        f"Trainer, {size} samples flattened on {kernel}": partial(
            stock_trainer, samples, size=size, flatten=kernel
        )
        for kernel, size in rivals
    }
    builders["hf_attn"] = partial(packed_trainer, samples, torch_compile=compiled)
    table = race_trainers("training", setup, builders, lengths_of(samples))
    print(table)
    rates = {name: row["tokens/s"] for name, row in table.rows.items()}
    ours, seconds = rates.pop("hf_attn"), table.rows["hf_attn"]["seconds"]
    return {
        "tokens a second": {"hf_attn": ours, **rates},
        "speedup over the best rival": ours / max(rates.values()),
        "share of an H100's peak": needed_operations(setup, samples) / seconds / H100_PEAK_FLOPS,
    }


def compiled_training_speed(device: torch.device, **sizes: Any) -> Figures:
    with compiling_must_succeed():
        return training_speed(device, compiled=True, **sizes | {"rounds": 1})


def kernel_benchmarks(device: torch.device, flags: Sequence[str] = ()) -> None:
    bench.main(["attention", "grids", "--model=smollm2-135m", f"--device={device}", *flags])


def the_roofline_models_error(device: torch.device) -> Figures:
    """How far `tools.modelled` is from the truth, for uncompiled work. It models an H100."""
    forwards = {
        "4 Llama-8B layers, 2,048 tokens": workloads.lora_layers(LLAMA_8B, 4, 2048),
        "4 Llama-1B layers, 16,384 tokens": workloads.lora_layers(LLAMA_1B, 4, 16384),
        "Llama-1B's loss, frozen head": workloads.head_loss(LLAMA_1B, 8192, trained=False),
        "Llama-8B's loss, trained head": workloads.head_loss(LLAMA_8B, 8192, trained=True),
    }
    return {name: _measured_and_modelled(forward) for name, forward in forwards.items()}


def _measured_and_modelled(forward: Forward) -> Figures:
    seconds = []
    for _ in range(5):
        started = device_time()
        workloads.backward_from(forward())
        seconds.append(device_time() - started)
    with LaunchCounter() as counter:
        workloads.backward_from(forward())
    measured, modelled = statistics.median(seconds[1:]), modelled_seconds(counter.launches)
    return {
        "measured ms": 1e3 * measured,
        "modelled ms": 1e3 * modelled,
        "measured over modelled": measured / modelled,
    }


class LaunchCounter(TorchDispatchMode):
    """Counts a real device's ops as the pretend GPU counts its own."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []

    def __torch_dispatch__(
        self,
        op: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        read, written = (
            [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_cuda]
            for values in (args, result)
        )
        moves_nothing = op.is_view or name == "_unsafe_view" or "empty" in name
        if written and not moves_nothing:
            self.launches.append(describe(name, read[1:] if name == "copy_" else read, written))
        return result
