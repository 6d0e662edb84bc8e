"""Paged caches that leave it to the attention function to store and gather keys and values."""

import torch
from torch import Tensor, nn

from hf_attn.attention.boundaries import preview
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.errors import UnsupportedError
from hf_attn.integration.forward_context import Arguments


@torch.compiler.disable
def append_and_gather(key: Tensor, value: Tensor, kwargs: Arguments) -> tuple[Tensor, Tensor]:
    """Store each sample's new K and V, and return all of them, packed as [1, Hkv, tokens, D].

    `k_cache` and `v_cache` are [blocks, block size, Hkv, D]; `block_table` is [samples, blocks].
    """
    seq_info = SeqInfo.from_cu_seqlens(kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"])
    if seq_info.lengths != (1,) * key.shape[2]:
        raise UnsupportedError(
            f"block tables need one new token a sample, got {preview(seq_info.lengths)}"
        )
    tables, size = kwargs["block_table"][: key.shape[2]].long(), kwargs["k_cache"].shape[1]
    slots = (tables[:, :, None] * size + torch.arange(size, device=tables.device)).flatten(1)
    ends = seq_info.cu_seqlens_k.long()
    used = slots[torch.arange(slots.shape[1], device=tables.device) < ends.diff()[:, None]]
    gathered = []
    for new, cache in ((key, kwargs["k_cache"]), (value, kwargs["v_cache"])):
        tokens = cache.view(-1, *cache.shape[2:])
        tokens[used[ends[1:] - 1]] = new[0].transpose(0, 1)
        gathered.append(tokens[used].transpose(0, 1)[None])
    return gathered[0], gathered[1]


def update_cache(
    module: nn.Module, key: Tensor, value: Tensor, kwargs: Arguments
) -> tuple[Tensor, Tensor]:
    """As transformers 5.17 expects. Also picks this layer's key lengths, in `kwargs`."""
    cache, layer = kwargs["cache"], module.layer_idx
    if isinstance(by_kind := kwargs["cu_seq_lens_k"], dict):
        sliding = cache.sliding_windows[layer] > 1
        kwargs["cu_seq_lens_k"] = by_kind["sliding_attention" if sliding else "full_attention"]
    key, value = cache.update(key, value, layer, kwargs["read_index"], kwargs["write_index"])
    return key.transpose(0, 1)[None], value.transpose(0, 1)[None]
