"""The registered mask function. It builds no mask: it notes what the model has asked for.

transformers describes a mask as closures nested in closures. Those that say only "causal", "a
window" or "chunks" are read into a `Rule`, which kernels can run.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedConfig, masking_utils

from hf_attn.errors import UnsupportedError
from hf_attn.integration.layout import Arguments, BatchLayout, Memo
from hf_attn.models.capabilities import reads_its_mask

Captured = dict[str, Any]  # the variables that a function closes over, by name
MaskFunction = Callable[..., Any]
BLOCKS = "blockwise_overlay"  # what lets the tokens of an image see each other


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Which keys of its own sample a query sees, in `AttentionConfig`'s terms."""

    causal: bool = False
    sliding_window: int | None = None
    chunk_size: int | None = None


class ImageOverlay(NamedTuple):
    """A causal mask in which the tokens of an image also see each other.

    Attributes:
        numbers: [B, T], each token's image, or -1.
        whole_images: Whether they do so even beyond the window.
    """

    numbers: Tensor
    window: int | None
    whole_images: bool


class LayoutCarrier:
    """An `attention_mask` that takes the layout to layers that pass no keywords on."""

    ndim = 4  # so that transformers takes it for a finished mask, and hands it to `make_mask`

    def __init__(self, layout: BatchLayout, padding: Tensor | None, width: int) -> None:
        self.layout, self.padding = layout, padding
        self.shape = (width,) if padding is None else padding.shape


class LazyMask:
    """A mask that has not been built. It travels to the layers in place of the tensor.

    Attributes:
        padding: [B, all tokens so far], False at the padding. None if the caller gave no mask.
        decoding: Whether each row adds one token to cached ones.
        layout: The batch's layout, if it came by a `LayoutCarrier`.
        memo: What the first layer with this mask works out, for the others.
    """

    ndim = 4  # `generate` hands it back as a mask, and asks this to see that it is finished

    def __init__(self, arguments: Arguments, layout: BatchLayout | None) -> None:
        for name in ("q_offset", "kv_offset"):
            if isinstance(arguments[name], Tensor):  # which a cache may advance in place
                arguments[name] = arguments[name].clone()
        self.arguments, self.layout = arguments, layout
        self.config: PreTrainedConfig = arguments["config"]
        self.function: MaskFunction = arguments["mask_function"]
        self.padding: Tensor | None = arguments["attention_mask"]
        self.decoding: bool = arguments["q_length"] == 1 and arguments["kv_length"] > 1
        # Made here, so that compiled decoding sees one fixed shape and not the growing 2-D mask.
        self.decode_mask = masking_utils.sdpa_mask(**arguments) if self.decoding else None
        self.memo: Memo = {}
        self._traced = torch.compiler.is_compiling()
        self._rule = None if self._traced else _read_rule(_terms(self.function))

    def rule(self, *, has_media: bool = False) -> Rule | None:
        """Which keys a query sees. None if the mask says more than a `Rule` can, or may."""
        if not self._traced:
            return self._rule
        if has_media and self.config.model_type.startswith("gemma"):
            return None
        return self._rule_without_closures()

    def image_overlay(self) -> ImageOverlay | None:
        """None unless images are all that keeps this mask from being a `Rule`."""
        terms = [] if self._traced else list(_terms(self.function))
        makers = [maker for maker, _ in terms]
        rule = _read_rule(term for term in terms if term[0] != BLOCKS)
        if makers.count(BLOCKS) != 1 or rule is None or not rule.causal or rule.chunk_size:
            return None
        place = makers.index(BLOCKS)
        whole_images = "sliding_window_overlay" not in makers[place:]
        numbers = terms[place][1]["block_sequence_ids"]
        return ImageOverlay(numbers, rule.sliding_window, whole_images)

    def dense(self) -> Tensor:
        """The boolean mask [B, 1, T, S] that stock SDPA would get."""
        no_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        mask: Any = masking_utils.sdpa_mask(**{**self.arguments, **no_skip})
        return mask  # type: ignore[no-any-return]

    def _rule_without_closures(self) -> Rule | None:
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

    def contiguous(self) -> "LazyMask":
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
    attention_mask: Tensor | LazyMask | LayoutCarrier | None = None,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    **others: Any,
) -> Tensor | LazyMask | None:
    if isinstance(attention_mask, LazyMask):
        return attention_mask
    layout = None
    if isinstance(carrier := attention_mask, LayoutCarrier):
        layout = carrier.layout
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
    return LazyMask(arguments, layout)


def lazy_masks_in(mask: object) -> list[LazyMask]:
    """Those in a mask that `generate` or a composite model has made for its backbone."""
    masks = mask.values() if isinstance(mask, dict) else [mask]
    return [each for each in masks if isinstance(each, LazyMask)]


def _read_rule(terms: Iterable[tuple[str, Captured]]) -> Rule | None:
    """The rule that a mask's terms state, or None if they say more than a `Rule` can."""
    rule = Rule()
    for maker, held in terms:
        if maker == "causal_mask_function":
            rule = replace(rule, causal=True)
        elif maker == "sliding_window_overlay":
            rule = replace(rule, sliding_window=held["sliding_window"])
        elif maker == "sliding_window_bidirectional_overlay":  # its bound is inclusive
            rule = replace(rule, sliding_window=held["sliding_window"] + 1)
        elif maker == "chunked_overlay":
            rule = replace(rule, chunk_size=held["chunk_size"])
        # transformers' packing overlay is left out: the entry finds the same boundaries.
        elif maker not in ("bidirectional_mask_function", "packed_sequence_mask_function"):
            return None
    return rule


def _terms(function: MaskFunction) -> Iterator[tuple[str, Captured]]:
    """The functions that must all hold, each as its maker's name and the values it closed over.

    `BLOCKS` is the exception: it is an alternative to the terms before it.
    """
    maker, held = _opened(function)
    if maker == "and_masks":
        for part in held["mask_functions"]:
            yield from _terms(part)
    elif maker == "remap_positions_for_packed_sequence":
        yield from _terms(held["mask_function"])
    elif maker == "or_masks" and all(_opened(x)[0] == BLOCKS for x in held["mask_functions"][1:]):
        yield from _terms(held["mask_functions"][0])
        overlays = map(_opened, held["mask_functions"][1:])
        yield from (x for x in overlays if (x[1]["block_sequence_ids"] >= 0).any())
    else:
        yield maker, held


def _opened(function: MaskFunction) -> tuple[str, Captured]:
    code = getattr(function, "__code__", None)
    if code is None or code.co_filename != masking_utils.and_masks.__code__.co_filename:
        return "a model's own function", {}
    values = (cell.cell_contents for cell in function.__closure__ or ())
    return function.__qualname__.split(".")[0], dict(zip(code.co_freevars, values, strict=True))
