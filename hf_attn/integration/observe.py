"""`observe`: seeing how each forward pass was read."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hf_attn.attention.boundaries import Ints, preview, to_host
from hf_attn.attention.seq_info import ForwardMode
from hf_attn.errors import InputError
from hf_attn.integration import reading
from hf_attn.integration.entry import attach, state_of
from hf_attn.integration.layout import NAME, Arguments, BatchLayout, Memo, layout_in
from hf_attn.integration.mask_function import LayoutCarrier
from hf_attn.models.parts import text_backbones
from hf_attn.parallel.metadata import DPMetadata


@dataclass(frozen=True, kw_only=True, eq=False)
class ForwardContext:
    """One forward pass, seen the same way whether it came packed, padded or on top of a cache.

    >>> import hf_attn
    >>> from transformers import AutoModel, LlamaConfig
    >>> config = LlamaConfig(num_hidden_layers=1, hidden_size=64, vocab_size=9)
    >>> model = AutoModel.from_config(config, attn_implementation="hf_attn")
    >>> ids, mask = torch.tensor([[5, 6, 7], [8, 5, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    >>> with hf_attn.observe(model) as forwards:
    ...     _ = model(ids, mask)
    >>> forwards[0].num_samples, forwards[0].num_real_tokens
    (2, 5)

    Attributes:
        query_lengths: Each sample's real tokens in this forward pass.
        seq_lengths: Each sample's real tokens so far, the cached ones included.
        num_decodes: The samples that add one token to cached ones.
        block_tables: [samples, blocks], where each sample's keys lie, if the cache sent them so.
        gather_ids: The positions, in the flattened rows, that the fused loss computes logits for.
        dp_metadata: What all ranks hold in this step, if a `PackedLoader` made the batch.
        memo: What the first layer worked out, for the others.
    """

    query_lengths: tuple[int, ...]
    seq_lengths: tuple[int, ...]
    num_decodes: int
    block_tables: Tensor | None
    gather_ids: Tensor | None
    dp_metadata: DPMetadata | None
    memo: Memo

    @property
    def num_samples(self) -> int:
        return len(self.query_lengths)

    @property
    def num_prefills(self) -> int:
        return self.num_samples - self.num_decodes

    @property
    def num_decode_tokens(self) -> int:
        return self.num_decodes

    @property
    def num_real_tokens(self) -> int:
        return sum(self.query_lengths)

    @property
    def mode(self) -> ForwardMode:
        if self.num_decodes:
            return ForwardMode.MIXED if self.num_prefills else ForwardMode.DECODE
        return ForwardMode.EXTEND if self.num_prefills else ForwardMode.IDLE

    def __repr__(self) -> str:
        paged = "" if self.block_tables is None else ", with block tables"
        return (
            f"ForwardContext({self.mode.name}: {self.num_prefills} prefills and "
            f"{self.num_decodes} decodes, {self.num_real_tokens} real tokens of which "
            f"{self.num_decode_tokens} decoded, query_lengths={preview(self.query_lengths)}, "
            f"seq_lengths={preview(self.seq_lengths)}{paged})"
        )


@contextmanager
def observe(model: nn.Module) -> Iterator[list[ForwardContext]]:
    """Collect one `ForwardContext` for each forward pass of `model`, to see how it was understood.

    >>> from transformers import AutoModel, LlamaConfig
    >>> config = LlamaConfig(num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    >>> model = AutoModel.from_config(config, attn_implementation="hf_attn")
    >>> with observe(model) as forwards:
    ...     _ = model(torch.tensor([[5, 6, 7, 8, 9]]), position_ids=torch.tensor([[0, 1, 2, 0, 1]]))
    >>> forwards[0].query_lengths
    (3, 2)
    """
    backbones = text_backbones(model)
    if not any(module.config._attn_implementation == NAME for module in backbones):
        raise InputError(
            'nothing to observe: patch the model, or load it with attn_implementation="hf_attn"'
        )
    attach(model)
    forwards: list[ForwardContext] = []

    def collect(backbone: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> None:
        if (layout := layout_in(kwargs)) is not None and not torch.compiler.is_compiling():
            forwards.append(context_of(layout, state_of(backbone).by_name(args, kwargs)))

    with ExitStack() as handles:
        for module in backbones:
            handles.enter_context(module.register_forward_pre_hook(collect, with_kwargs=True))
        yield forwards


def context_of(layout: BatchLayout, arguments: Arguments) -> ForwardContext:
    """The public view of a backbone's call, after the entry."""
    new, total = _token_counts(layout, arguments)
    new, total, request = new[new > 0], total[: len(new)][new > 0], layout.request
    return ForwardContext(
        query_lengths=tuple(new.tolist()),
        seq_lengths=tuple(total.tolist()),
        num_decodes=0 if layout.shares_prefixes else int(((new == 1) & (total > 1)).sum()),
        block_tables=arguments.get("block_table"),
        gather_ids=None if request.targets is None else request.targets.positions,
        dp_metadata=request.dp_metadata,
        memo=layout.memo,
    )


def _token_counts(layout: BatchLayout, arguments: Arguments) -> tuple[Ints, Ints]:
    """Each sample's new and total tokens. The entry does not count, as decoding would wait."""
    if reading.is_paged(arguments):
        keys = arguments["cu_seq_lens_k"]
        by_kind = keys.values() if isinstance(keys, dict) else [keys]
        total = np.max([np.diff(to_host(sums)) for sums in by_kind], axis=0)
        return np.diff(to_host(arguments["cu_seq_lens_q"]))[: len(total)], total
    if layout.shape is None:
        return np.zeros(0, int), np.zeros(0, int)
    info = None if layout.slices is None else layout.slices.seq_info
    if info is not None and not (layout.has_past and info.segments.is_square):
        samples = len(info.lengths) - bool(info.segments.filler)
        return np.array(info.lengths[:samples]), np.array(info.segments.path_lengths[:samples])
    (rows, width), cache = layout.shape, reading.cache_of(arguments)
    past = 0 if cache is None else int(cache.get_seq_length())
    given = arguments.get("attention_mask")
    mask = given.padding if isinstance(given, LayoutCarrier) else reading.padding_mask(arguments)
    mask = mask if mask is not None and mask.ndim == 2 else None
    real = reading.sample_numbers(mask, rows, past + width) > 0
    return real[:, past:].sum(axis=1), real.sum(axis=1)
