"""NEFTune scales its noise by the length of the row. Each sample must get that of its own."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from hf_attn.attention.boundaries import upload
from hf_attn.integration.layout import BatchLayout
from hf_attn.models.capabilities import neftune_embedding

NoiseHook = Callable[[nn.Module, object, Tensor], Tensor]


class ScaledNoise:
    """Stands in for the trainer's hook, under its handle, and scales the next call's noise."""

    def __init__(self, hook: NoiseHook) -> None:
        self.hook = hook
        self.scale: Tensor | None = None  # [B, T, 1]

    def __call__(self, embedding: nn.Module, args: object, output: Tensor) -> Tensor:
        scale, self.scale = self.scale, None
        if scale is None or scale.shape[:2] != output.shape[:2]:
            return self.hook(embedding, args, output)
        noise = self.hook(embedding, args, torch.zeros_like(output))
        return output + noise * scale.to(noise)


def scale_by_sample(backbone: nn.Module, layout: BatchLayout) -> None:
    """Call this before the tokens of `layout` are embedded."""
    if backbone.training and (embedding := neftune_embedding(backbone)) is not None:
        _set_scale(embedding, layout)


@torch.compiler.disable
def _set_scale(embedding: nn.Module, layout: BatchLayout) -> None:
    scale = None
    if (slices := layout.slices) is not None and layout.shape is not None:
        lengths, width = np.array(slices.seq_info.lengths), layout.shape[1]
        of_sample = np.full((*layout.shape, 1), width, np.float32)
        of_sample.flat[slices.places()[0]] = lengths.repeat(lengths)
        scale = upload(np.sqrt(width / of_sample), slices.seq_info.cu_seqlens_q.device)
    hooks = embedding._forward_hooks
    for key, hook in hooks.items():
        if getattr(hook, "__name__", None) == "neftune_post_forward_hook":
            hook = hooks[key] = ScaledNoise(hook)
        if isinstance(hook, ScaledNoise):
            hook.scale = scale
