"""One long sample on one GPU, with the layers' inputs waiting in host memory."""

import torch
from torch import Tensor

from hf_attn.bench.measure import now
from hf_attn.models.parts import model_parts
from hf_attn.patches.long_samples import offload_above
from tools.gpu_check import Figures
from tools.gpu_check.small_model import HALF_TOLERANCE, gradient, packed_batch, require_close
from tools.workloads import LLAMA_8B, ModelShape, lora_model

LAYERS = 4  # Offloaded, a token takes as much of the device's memory at any depth.


def a_long_sample_fits(
    device: torch.device, shape: ModelShape = LLAMA_8B, tokens: int = 131_072
) -> Figures:
    """Offloading changes no gradient, although its copies overlap the computation."""
    model = lora_model(shape, LAYERS)
    model_parts(model)[0].gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.randint(1, shape.vocabulary, (tokens,), generator=torch.Generator().manual_seed(0))

    def step(length: int) -> tuple[Tensor, int, float]:
        """The gradient, the peak of memory and the time."""
        torch.cuda.reset_peak_memory_stats()
        started = now()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**packed_batch([ids[:length]], device), use_cache=False).loss
        result = gradient(model, loss).cpu()
        return result, torch.cuda.max_memory_allocated(), now() - started

    expected, plain_peak, plain_seconds = step(tokens // 2)
    offload_above(model, 1)
    _, whole_peak, _ = step(tokens)  # first, so that it is the one to pay for pinning memory
    result, half_peak, seconds = step(tokens // 2)
    return {
        "gradient error": require_close("the offloaded gradient", result, expected, HALF_TOLERANCE),
        "KiB for each added token": (whole_peak - half_peak) / (tokens // 2) / 1024,
        "peak memory, over that without offloading": half_peak / plain_peak,
        "time, over that without offloading": seconds / plain_seconds,
    }
