"""The GPU kernels called directly, to show the dispatcher's overhead and whether another wins."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from hf_attn.attention.call import repeat_heads, varlen_arguments
from hf_attn.attention.seq_info import SeqInfo


def gpu_rivals(
    q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo, sample: Tensor
) -> dict[str, Callable[[], Tensor]]:
    """Causal attention on q, k and v [1, H, T, D]. `sample` numbers each token's sample."""
    bounds = varlen_arguments(seq_info)

    def tokens() -> list[Tensor]:
        return [x.squeeze(0).transpose(0, 1) for x in (q, k, v)]

    def torch_flash() -> Any:
        return torch.ops.aten._flash_attention_forward(*tokens(), *bounds, 0.0, True, False)[0][
            None
        ]

    def flash_attn() -> Any:
        return import_module("flash_attn").flash_attn_varlen_func(*tokens(), *bounds, causal=True)[
            None
        ]

    def cudnn() -> Any:
        inputs = (repeat_heads(x[None], q.shape[1]).squeeze(0) for x in tokens())
        attend = torch.ops.aten._cudnn_attention_forward
        return attend(*inputs, None, *bounds, True, 0.0, True, False)[0][None]

    @cache
    def flex_setup() -> tuple[Any, BlockMask]:
        def seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (sample[query] == sample[key]) & (key <= query)

        mask = create_block_mask(seen, None, None, len(sample), len(sample), device=q.device)
        return torch.compile(flex_attention, dynamic=False), mask

    def flex() -> Any:
        attend, mask = flex_setup()
        return attend(q, k, v, block_mask=mask, enable_gqa=True).transpose(1, 2)

    return {
        "torch flash, direct": torch_flash,
        "flash-attn 2, direct": flash_attn,
        "cuDNN varlen": cudnn,
        "flex attention": flex,
    }
