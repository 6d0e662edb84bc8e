"""Keeping packed samples apart in the gated delta-rule layers of Qwen3-Next and Qwen3.5."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_attn.attention.backends.libraries import load
from hf_attn.integration.keywords import PREPARED
from hf_attn.patches.family import Settings


@torch.compiler.disable
def forward(module: Any, original: Callable[..., Any], settings: Settings, /, **kwargs: Any) -> Any:
    if not kwargs.get(PREPARED):
        return original(**kwargs)
    hidden, seq_info = kwargs["hidden_states"], kwargs["seq_info"]
    if has_kernels(hidden):
        ends = seq_info.cu_seqlens_q.to(hidden.device)
        sample = torch.repeat_interleave(ends.diff(), output_size=hidden.shape[1]).int()
        return original(hidden_states=hidden, cu_seq_lens_q=ends, seq_idx=sample[None])
    return torch.cat(
        [original(hidden_states=x) for x in hidden.split(seq_info.lengths, dim=1)], dim=1
    )


def has_kernels(hidden: Tensor) -> bool:
    """Both the recurrence and the convolution before it must know the boundaries."""
    libraries = (load(name, "") for name in ("fla.ops.gated_delta_rule", "causal_conv1d"))
    return hidden.is_cuda and not any(isinstance(library, str) for library in libraries)
