"""`ForwardContext`, one forward's facts, and `observe`, which collects them."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_attn.attention.boundaries import preview
from hf_attn.attention.mode import ForwardMode
from hf_attn.integration.keywords import OBSERVERS
from hf_attn.parallel.metadata import DPMetadata

Lengths = tuple[tuple[int, ...], tuple[int, ...]]


class ForwardContext:
    """The same view of a forward, whether it came packed, padded or from a cache.

    Attributes:
        block_tables: [samples, blocks], where each sample's keys lie, if the cache sent them so.
        gather_ids: The positions, in the flattened rows, that the fused loss computes logits for.
        dp_metadata: What all ranks hold in this step, if a `PackedLoader` made the batch.
        memo: What the first layer worked out, for the others.
    """

    def __init__(self, count: Callable[[], Lengths], block_tables: Tensor | None = None) -> None:
        self._count = count  # not called unless someone asks: decoding would wait for the device
        self.block_tables = block_tables
        self.gather_ids: Tensor | None = None
        self.dp_metadata: DPMetadata | None = None
        self._shared = False  # What a sample did not compute itself is a prefix, not a cache.
        self.memo: dict[Hashable, Any] = {}

    @cached_property
    def _samples(self) -> list[tuple[int, int]]:
        return [(new, total) for new, total in zip(*self._count(), strict=True) if new]

    @property
    def query_lengths(self) -> tuple[int, ...]:
        """Each sample's real tokens in this forward."""
        return tuple(new for new, _ in self._samples)

    @property
    def seq_lengths(self) -> tuple[int, ...]:
        """Each sample's real tokens so far, the cached ones included."""
        return tuple(total for _, total in self._samples)

    @property
    def num_samples(self) -> int:
        return len(self._samples)

    @property
    def num_decodes(self) -> int:
        """Samples that add one token to cached ones."""
        return 0 if self._shared else sum(new == 1 < total for new, total in self._samples)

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
    """Collect one `ForwardContext` for each forward of `model`, to see how it was understood.

    with hf_attn.observe(model) as forwards:
        model(**batch)
    print(forwards[0].query_lengths)
    """
    backbones = text_backbones(model)
    if not any(module.config._attn_implementation == "hf_attn" for module in backbones):
        raise ValueError(
            'nothing to observe: patch the model, or load it with attn_implementation="hf_attn"'
        )
    forwards: list[ForwardContext] = []

    def announce(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        pending = [forwards]  # Each kind of layer reports. The first one counts.

        def report(context: ForwardContext) -> None:
            if pending:
                pending.pop().append(context)

        return args, {**kwargs, OBSERVERS: (*kwargs.get(OBSERVERS, ()), report)}

    with ExitStack() as hooks:
        for module in backbones:
            hooks.enter_context(module.register_forward_pre_hook(announce, with_kwargs=True))
        yield forwards


def text_backbones(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if _is_text_backbone(module)]


def _is_text_backbone(module: Any) -> bool:
    if not isinstance(module, PreTrainedModel) or not hasattr(module.config, "vocab_size"):
        return False
    return sum(isinstance(inner, PreTrainedModel) for inner in module.modules()) == 1
