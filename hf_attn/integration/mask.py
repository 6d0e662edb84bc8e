"""The registered mask function. It builds no mask: it notes what was asked for."""

from collections.abc import Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedConfig, masking_utils

from hf_attn.errors import UnsupportedError
from hf_attn.integration.closures import MaskFunction, Rule, read_rule
from hf_attn.integration.forward_context import Arguments, ForwardContext
from hf_attn.models.capabilities import reads_its_mask


class ContextCarrier:
    """Goes in as the `attention_mask` of a backbone whose layers pass no keywords on."""

    ndim = 4  # so that transformers takes it for a finished mask, and hands it to `make_mask`

    def __init__(self, context: ForwardContext, padding: Tensor | None, width: int) -> None:
        self.context, self.padding = context, padding
        self.shape = (width,) if padding is None else padding.shape


class MaskRequest:
    """Travels to the layers in place of a mask, and keeps what the first one works out.

    Attributes:
        padding: [B, all tokens so far], False at the padding. None if the caller gave no mask.
        decoding: Whether each row adds one token to cached ones.
        context: The forward's context, if it came by a `ContextCarrier`.
    """

    ndim = 4  # `generate` hands it back as a mask, and asks this to see that it is finished

    def __init__(self, arguments: Arguments, context: ForwardContext | None) -> None:
        for name in ("q_offset", "kv_offset"):
            if isinstance(arguments[name], Tensor):  # which a cache may advance in place
                arguments[name] = arguments[name].clone()
        self.arguments, self.context = arguments, context
        self.config: PreTrainedConfig = arguments["config"]
        self.function: MaskFunction = arguments["mask_function"]
        self.padding: Tensor | None = arguments["attention_mask"]
        self.decoding: bool = arguments["q_length"] == 1 and arguments["kv_length"] > 1
        # Made here, so that compiled decoding sees one fixed shape and not the growing 2-D mask.
        self.decode_mask = masking_utils.sdpa_mask(**arguments) if self.decoding else None
        self.memo: dict[Hashable, Any] = {}
        self._traced = torch.compiler.is_compiling()
        self._rule = None if self._traced else read_rule(self.function)

    def rule(self, *, has_media: bool = False) -> Rule | None:
        """Which keys a query sees. None if the mask says more than a `Rule` can, or may."""
        if not self._traced:
            return self._rule
        return None if has_media and self.config.model_type.startswith("gemma") else self._evident()

    def dense(self) -> Tensor:
        """The boolean mask [B, 1, T, S] that stock SDPA would get."""
        no_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        mask: Any = masking_utils.sdpa_mask(**{**self.arguments, **no_skip})
        return mask  # type: ignore[no-any-return]

    def _evident(self) -> Rule | None:
        """The rule for compiled code, which cannot open closures. None if it is not evident."""
        arguments, size = self.arguments, self.arguments.get("local_size")
        if arguments.get("use_vmap") or self.function.__name__ == "or_mask":
            return None
        if "allow_is_bidirectional_skip" in arguments:
            return Rule(sliding_window=None if size is None else size + 1)
        # An overlay for image blocks can hide inside; it shows as a query that sees the next key.
        device = arguments["device"]
        row = torch.arange(arguments["batch_size"], device=device)[:, None]
        query = torch.arange(arguments["q_length"] - 1, device=device)[None]
        torch._assert_async(
            ~self.function(row, 0, query, query + 1).any(),
            "hf_attn cannot compile a pack with bidirectional image blocks: run it uncompiled",
        )
        if size is None:
            return Rule(causal=True)
        sliding = size == getattr(self.config, "sliding_window", None)
        chunked = size == getattr(self.config, "attention_chunk_size", None)
        if sliding == chunked:
            return None
        return Rule(causal=True, **{"sliding_window" if sliding else "chunk_size": size})

    def contiguous(self) -> "MaskRequest":
        return self

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(
            f"{self.config.model_type} computes with its attention mask outside "
            'the attention function, so it cannot use attn_implementation="hf_attn". '
            'Load it with "sdpa" or "eager".'
        )

    __getitem__ = __add__ = __radd__ = __mul__ = __and__ = __invert__ = _refuse
    shape = dtype = size = dim = property(_refuse)


def make_mask(
    *,
    config: PreTrainedConfig,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | MaskRequest | ContextCarrier | None = None,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    **others: Any,
) -> Tensor | MaskRequest | None:
    if isinstance(attention_mask, MaskRequest):
        return attention_mask
    context = None
    if isinstance(carrier := attention_mask, ContextCarrier):
        context = carrier.context
        attention_mask = (
            None if carrier.padding is None else carrier.padding.to(others["device"]) != 0
        )
    arguments = {
        **others,
        "config": config,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
    }
    if reads_its_mask(config):
        return masking_utils.eager_mask(**arguments)
    return MaskRequest(arguments, context)


def requests_in(mask: object) -> list[MaskRequest]:
    """Those in a mask that `generate` or a composite model has made for its backbone."""
    masks = mask.values() if isinstance(mask, dict) else [mask]
    return [each for each in masks if isinstance(each, MaskRequest)]
