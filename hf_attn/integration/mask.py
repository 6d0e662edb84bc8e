"""The registered mask function. It builds no mask: it notes what was asked for, for the router."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from hf_attn.integration.closures import MaskFunction, Rule
from hf_attn.integration.families import reads_its_mask
from hf_attn.integration.forward_context import ForwardContext


class MaskRequest:
    """Travels to every layer in place of a mask, and keeps what the first one works out."""

    ndim = 4  # `generate` hands it back as a mask, and asks this to see that it is finished

    def __init__(self, arguments: dict[str, Any]) -> None:
        for name in ("q_offset", "kv_offset"):
            if isinstance(arguments[name], Tensor):  # which a cache may advance in place
                arguments[name] = arguments[name].clone()
        self.arguments = arguments
        self.function: MaskFunction = arguments["mask_function"]
        self.padding: Tensor | None = arguments["attention_mask"]  # [B, all tokens so far]
        self.decoding: bool = arguments["q_length"] == 1 and arguments["kv_length"] > 1
        # Made here, so that compiled decoding sees one fixed shape and not the growing 2-D mask.
        self.decode_mask = masking_utils.sdpa_mask(**arguments) if self.decoding else None
        self.forward: ForwardContext | None = None

    def dense(self) -> Any:
        """The boolean mask [B, 1, T, S] that stock SDPA would get."""
        no_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return masking_utils.sdpa_mask(**{**self.arguments, **no_skip})

    def rule_from_arguments(self) -> Rule | None:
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
        sliding = size == getattr(arguments["config"], "sliding_window", None)
        chunked = size == getattr(arguments["config"], "attention_chunk_size", None)
        if sliding == chunked:
            return None
        return Rule(causal=True, **{"sliding_window" if sliding else "chunk_size": size})

    def contiguous(self) -> "MaskRequest":
        return self

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"{self.arguments['config'].model_type} computes with its attention mask outside "
            'the attention function, so it cannot use attn_implementation="hf_attn". '
            'Load it with "sdpa" or "eager".'
        )

    __getitem__ = __add__ = __radd__ = __mul__ = __and__ = __invert__ = _refuse
    shape = dtype = size = dim = property(_refuse)


def make_mask(
    *,
    config: Any,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | MaskRequest | None = None,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    **others: Any,
) -> Any:
    if isinstance(attention_mask, MaskRequest):
        return attention_mask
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
    return MaskRequest(arguments)
