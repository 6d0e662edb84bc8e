"""What a backend is told about a call, what it offers, and what the backends share."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from hf_attn.attention import lse_merge
from hf_attn.attention.attention_config import AttentionConfig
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
    merged: bool = False  # the result is merged with others by its log-sum-exp, as for sinks
    dropout: bool = False
    backward: bool = True
    deterministic: bool = False

    @property
    def padded_dim(self) -> int:
        """The head size on a kernel that needs one size for K and V."""
        return max(self.head_dim, self.v_head_dim)


# q [B, T, H, D], k [B, S, Hkv, D], v [B, S, Hkv, Dv] -> [B, T, H, Dv]. With a SeqInfo B is 1, and
# without one each row is a sample. Every query sees at least one key.
Attend = Callable[[Tensor, Tensor, Tensor, SeqInfo | None, AttentionConfig], Tensor]


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One way to run a backend. A backend lists its kernels, best first."""

    name: str
    unsupported: Callable[[Call], str | None]  # why it cannot run a call, or None
    differentiable: Attend  # through the library's own autograd
    passes: lse_merge.Passes  # the same kernel with its log-sum-exp
    import_problem: Callable[[], str | None] = lambda: None  # tried by `doctor`, GPU or not
    traceable: bool = False  # torch.compile can follow it; the others run inside an opaque op

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seq_info: SeqInfo | None,
        config: AttentionConfig,
        sinks: Tensor | None,
    ) -> Tensor:
        """Run one call, with tensors as `Attend` describes them."""
        if sinks is not None:
            return lse_merge.attend_whole(self.passes, q, k, v, seq_info, config, sinks)
        v_dim = v.shape[-1]
        if self.passes.pads_heads and q.shape[-1] != v_dim:
            config, q, k, v = lse_merge.pad_heads(config, q, k, v)
            return self.differentiable(q, k, v, seq_info, config)[..., :v_dim]
        return self.differentiable(q, k, v, seq_info, config)


def capability(device: torch.device) -> tuple[int, int] | None:
    """The compute capability of an NVIDIA GPU. ROCm also calls itself cuda, with other limits."""
    if device.type != "cuda" or torch.version.hip is not None:
        return None
    return torch.cuda.get_device_capability(device)


def needs_gpu(call: Call, oldest: tuple[int, int]) -> str | None:
    """Why a GPU kernel cannot run a call, by the limits that all of them share."""
    if call.capability is None:
        return f"needs an NVIDIA GPU, got {call.device}"
    if call.capability < oldest:
        return "needs compute capability {}.{} or more, got {}.{}".format(*oldest, *call.capability)
    if call.masked:
        return "cannot apply a 4-D mask"
    if call.merged and call.dropout:
        return "cannot combine dropout with attention sinks"
    return None


def flash_limits(call: Call, *, any_head_size: bool = False) -> str | None:
    """Why no flash kernel can run a call. One that pads its heads takes `any_head_size` to 256."""
    if call.dtype not in HALF:
        return f"needs fp16 or bf16, got {call.dtype}"
    if call.padded_dim > 256 or (call.padded_dim % 8 and not any_head_size):
        return f"needs a head size that is a multiple of 8, up to 256, got {call.padded_dim}"
    if call.window and call.surplus_queries:
        return "cannot place a window when there are more queries than keys"
    return None


def has_small_shared_memory(capability: tuple[int, int] | None) -> bool:
    """Whether a GPU from Ampere on gives a block only 99 KiB, as all consumer cards do."""
    return capability is not None and ((8, 6) <= capability < (9, 0) or capability[0] == 12)


def varlen_arguments(seq_info: SeqInfo) -> tuple[Tensor, Tensor, int, int]:
    """What every varlen kernel takes: both cumulative lengths, and the longest of each."""
    return seq_info.cu_seqlens_q, seq_info.cu_seqlens_k, *seq_info.segments.longest


def flash_window(config: AttentionConfig) -> tuple[int, int] | None:
    """The window as the flash kernels count it: keys to the left and to the right of the query."""
    if config.sliding_window is None:
        return None
    return config.sliding_window - 1, 0 if config.causal else config.sliding_window - 1


def repeat_heads(states: Tensor, heads: int) -> Tensor:
    """K or V [B, S, Hkv, D] with a head for each query head, for kernels without GQA."""
    return states[:, :, :, None].expand(-1, -1, -1, heads // states.shape[2], -1).flatten(2, 3)


def sum_heads(grad: Tensor, kv_heads: int) -> Tensor:
    """The gradient [S, Hkv, D] of what `repeat_heads` was given, from that of its result."""
    return grad.view(len(grad), kv_heads, -1, grad.shape[-1]).sum(dim=2)


@cache
def load(module: str, fix: str) -> ModuleType | str:
    """An optional library, or why it cannot be used. `fix` is the way to install it."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # A mismatched binary can raise anything; the reason is passed on.
        missing = isinstance(error, ModuleNotFoundError) and error.name == module.split(".")[0]
        if missing:
            return f"is not installed ({fix})"
        return f"is installed but fails to import: {one_line(error)} (reinstall: {fix})"


def one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
