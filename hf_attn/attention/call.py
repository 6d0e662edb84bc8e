"""What a backend is told about a call, and what it offers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.seq_info import SeqInfo

HALF = (torch.float16, torch.bfloat16)


@dataclass(frozen=True, kw_only=True)
class Call:
    """The facts that decide which kernels can run a call. No lengths, so choices can be cached."""

    device: torch.device
    capability: tuple[int, int] | None  # None on anything but an NVIDIA GPU
    dtype: torch.dtype
    head_dim: int
    v_head_dim: int
    packed: bool = True  # rows are split by a SeqInfo
    square: bool = True  # every sample has as many queries as keys
    surplus_queries: bool = False  # a sample may have more queries than keys
    masked: bool = False  # a 4-D mask must be applied
    causal: bool = True
    window: bool = False
    softcap: bool = False
    sinks: bool = False
    dropout: bool = False
    backward: bool = True
    deterministic: bool = False


# q [B, T, H, D], k [B, S, Hkv, D], v [B, S, Hkv, Dv] -> [B, T, H, Dv]. With a SeqInfo B is 1, and
# without one each row is a sample. Every query sees at least one key. The last argument is sinks.
Attend = Callable[[Tensor, Tensor, Tensor, SeqInfo | None, AttentionConfig, Tensor | None], Tensor]


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One way to run a backend. A backend lists its kernels, best first."""

    name: str
    unsupported: Callable[[Call], str | None]  # why it cannot run a call, or None
    attend: Attend
    import_problem: Callable[[], str | None] = lambda: None  # tried by `doctor`, GPU or not
    traceable: bool = False  # torch.compile can follow it; the others run inside an opaque op


def capability(device: torch.device) -> tuple[int, int] | None:
    """The compute capability of an NVIDIA GPU. ROCm also calls itself cuda, with other limits."""
    if device.type != "cuda" or torch.version.hip is not None:
        return None
    return torch.cuda.get_device_capability(device)


def needs_gpu(call: Call, oldest: tuple[int, int]) -> str | None:
    """The limits that all the GPU kernels share."""
    if call.capability is None:
        return f"needs an NVIDIA GPU, got {call.device}"
    if call.capability < oldest:
        return "needs compute capability {}.{} or more, got {}.{}".format(*oldest, *call.capability)
    if call.masked:
        return "cannot apply a 4-D mask"
    return None


def flash_window(config: AttentionConfig) -> tuple[int, int] | None:
    """The window as the flash kernels count it: keys to the left and to the right of the query."""
    if config.sliding_window is None:
        return None
    return config.sliding_window - 1, 0 if config.causal else config.sliding_window - 1


def repeat_heads(states: Tensor, heads: int) -> Tensor:
    """K or V [B, S, Hkv, D] with a head for each query head, for kernels without GQA."""
    return states[:, :, :, None].expand(-1, -1, -1, heads // states.shape[2], -1).flatten(2, 3)
