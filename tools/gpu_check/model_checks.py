"""Checks of a model that is called without a trainer, with the flag or the patch."""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_attn import patch
from hf_attn.bench.measure import device_time
from hf_attn.checks.conformance import relative_error
from hf_attn.models.parts import model_parts
from hf_attn.patches.lean_layers import offload_above
from tools.gpu_check import Figures
from tools.gpu_check.small_model import (
    FP32_TOLERANCE,
    HALF_TOLERANCE,
    distance,
    gradient,
    half_precision,
    load_model,
    loss_alone,
    packed_batch,
    random_samples,
    require_close,
)
from tools.workloads import LLAMA_8B, ModelShape, lora_model

LONG_SAMPLE_LAYERS = 4  # Offloaded, a token takes as much device memory at any depth.


def bf16_training_follows_eager(device: torch.device, steps: int = 10) -> Figures:
    """At each step, our gradient is as near the fp32 one as eager attention's own is in bf16."""
    ours, eager = load_model("hf_attn", device), load_model("eager", device)
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.05)
    figures: Figures = {}
    for step in range(steps):
        ours.load_state_dict(eager.state_dict())
        samples = random_samples(step)
        with torch.autocast(device.type, half_precision(device)):
            packed = ours(**packed_batch(samples, device), use_cache=False).loss
            stock = loss_alone(eager, samples)
        gradients = [gradient(ours, packed), gradient(eager, stock)]
        exact = gradient(eager, loss_alone(eager, samples))
        our_error, their_error = (distance(each, exact) for each in gradients)
        figures[f"step {step}"] = {"our error": our_error, "eager's error": their_error}
        if not our_error < 2 * their_error:
            raise AssertionError(
                f"our gradient is more than twice as far off as eager's: {figures}"
            )
        optimizer.step()
    return figures


def patched_training_follows_eager(device: torch.device) -> Figures:
    """Shared prefixes, the fused layers and the fused loss, with a frozen head and without."""
    samples = random_samples(0, common=100)
    batch = packed_batch(samples, device, share_prefixes=True)
    errors: Figures = {}
    for trained in (True, False):
        ours, eager = patch(load_model("eager", device)), load_model("eager", device)
        for model in (ours, eager):
            model.get_submodule("lm_head").requires_grad_(trained)
        exact = gradient(eager, loss_alone(eager, samples))
        for half, tolerance in ((False, FP32_TOLERANCE), (True, HALF_TOLERANCE)):
            with torch.autocast(device.type, half_precision(device), enabled=half):
                loss = ours(**batch).loss
            case = f"the gradient with trained head={trained} and half precision={half}"
            errors[case] = require_close(case, gradient(ours, loss), exact, tolerance)
    return errors


def compiled_model_matches(device: torch.device) -> None:
    """The whole model, with the flag, is one graph."""
    model = load_model("hf_attn", device).to(half_precision(device))
    batch = packed_batch(random_samples(0), device)
    results = [
        gradient(model, forward(**batch, use_cache=False).loss)
        for forward in (torch.compile(model, fullgraph=True, backend="aot_eager"), model)
    ]
    if not (error := relative_error(*results)) < 3e-2:
        raise AssertionError(f"compiled gradients are off by {error:.1e}")


class StepCost(NamedTuple):
    gradient: Tensor
    kept: int  # bytes, between forward and backward
    peak: int
    seconds: float


def a_long_sample_fits(
    device: torch.device, shape: ModelShape = LLAMA_8B, tokens: int = 131_072
) -> Figures:
    """Offloading changes no gradient, although its copies overlap the computation."""
    model = lora_model(shape, LONG_SAMPLE_LAYERS)
    model_parts(model)[0].gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.randint(1, shape.vocabulary, (tokens,), generator=torch.Generator().manual_seed(0))

    def step(length: int) -> StepCost:
        torch.cuda.reset_peak_memory_stats()
        started, before = device_time(), torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**packed_batch([ids[:length]], device), use_cache=False).loss
        kept, result = torch.cuda.memory_allocated() - before, gradient(model, loss).cpu()
        return StepCost(result, kept, torch.cuda.max_memory_allocated(), device_time() - started)

    half = tokens // 2
    step(16)  # The libraries' workspaces would count as kept.
    plain = step(half)
    offload_above(model, 1)
    whole, offloaded = step(tokens), step(half)  # The first pays for pinning memory.
    if plain.kept - offloaded.kept < half * shape.width * torch.bfloat16.itemsize:
        raise AssertionError("no layer's input has left the device")
    error = require_close(
        "the offloaded gradient", offloaded.gradient, plain.gradient, HALF_TOLERANCE
    )
    return {
        "gradient error": error,
        "KiB for each added token": (whole.peak - offloaded.peak) / half / 1024,
        "peak memory, over that without offloading": offloaded.peak / plain.peak,
        "time, over that without offloading": offloaded.seconds / plain.seconds,
    }
