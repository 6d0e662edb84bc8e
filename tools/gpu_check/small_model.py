"""The small model and samples that the checks share, and their oracle: each sample alone."""

from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from hf_attn import PackingCollator
from hf_attn.checks.tiny import random_model, shrink

SMALL_QWEN2 = {
    "hidden_size": 256,
    "num_key_value_heads": 2,
    "initializer_range": 0.05,
    "use_sliding_window": True,
    "sliding_window": 32,
    "layer_types": ["sliding_attention", "full_attention"],
}
SMALL_QWEN3_5 = {
    "num_hidden_layers": 2,
    "initializer_range": 0.05,
    "layer_types": ["linear_attention", "full_attention"],
}
LENGTHS = (150, 3, 61, 298)
FP32_TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2  # of a gradient, as a share of its norm


def half_precision(device: torch.device) -> torch.dtype:
    old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if old_gpu else torch.bfloat16


def mixed_precision(device: torch.device) -> dict[str, bool]:
    """The training argument for this device's half precision."""
    return {"bf16" if half_precision(device) == torch.bfloat16 else "fp16": True}


def load_model(
    attention: str,
    device: torch.device,
    *,
    lora: bool = False,
    hybrid: bool = False,
    **changes: Any,
) -> nn.Module:
    """A model that was saved and loaded again.

    It is a Qwen2 with heads of 64, one windowed layer and one full one. The hybrid is a Qwen3.5
    with a recurrent layer and a full one.
    """
    family, sizes = ("qwen3_5_text", SMALL_QWEN3_5) if hybrid else ("qwen2", SMALL_QWEN2)
    config = shrink(AutoConfig.for_model(family), **sizes | changes)
    with TemporaryDirectory() as folder:
        original = random_model(config, "eager")
        for name, weight in original.named_parameters():
            if name.endswith("A_log"):  # As it is drawn, a state would fade within a token or two.
                nn.init.constant_(weight, -4)
        original.save_pretrained(folder)
        model: Any = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention)
        if lora:
            torch.manual_seed(0)
            adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False)
            model = get_peft_model(model, adapter)
        on_device: nn.Module = model.to(device)
    return on_device.train()


def random_samples(seed: int, lengths: Sequence[int] = LENGTHS, *, common: int = 0) -> list[Tensor]:
    """Samples of these lengths, each after the same `common` tokens."""
    generator = torch.Generator().manual_seed(seed)
    prefix = torch.randint(1, 100, (common,), generator=generator)
    return [torch.cat([prefix, torch.randint(1, 100, (n,), generator=generator)]) for n in lengths]


def packed_batch(
    samples: Sequence[Tensor], device: torch.device, *, share_prefixes: bool = False
) -> dict[str, object]:
    batch = PackingCollator(share_prefixes=share_prefixes)(samples)
    return {key: value.to(device) for key, value in batch.items()}


def loss_alone(model: nn.Module, samples: Sequence[Tensor]) -> Tensor:
    targets = sum(len(ids) - 1 for ids in samples)
    rows = [ids[None].to(next(model.parameters()).device) for ids in samples]
    losses = [model(x, labels=x, num_items_in_batch=targets, use_cache=False).loss for x in rows]
    return torch.stack(losses).sum()


def gradient(model: nn.Module, loss: Tensor) -> Tensor:
    model.zero_grad()
    loss.backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def distance(result: Tensor, expected: Tensor) -> float:
    return float((result - expected).norm() / expected.norm())


def require_close(what: str, result: Tensor, expected: Tensor, tolerance: float) -> float:
    if not (error := distance(result, expected)) < tolerance:
        raise AssertionError(f"{what} is off by {error:.1e}, and the limit is {tolerance:.0e}")
    return error
