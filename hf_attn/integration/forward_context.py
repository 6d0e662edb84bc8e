"""`ForwardContext`: everything that hf_attn knows about one forward pass."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from hf_attn.attention.boundaries import BUILD_BEFOREHAND, preview
from hf_attn.attention.mode import ForwardMode
from hf_attn.attention.slices import Slices
from hf_attn.packing.prefix_tree import PrefixTree
from hf_attn.packing.repacking import Repacking
from hf_attn.parallel.metadata import DPMetadata
from hf_attn.parallel.remote import RemoteKeys

NAME = "hf_attn"  # as `attn_implementation` takes it
CONTEXT = "hf_attn_context"  # the one keyword that carries our state through a model
Arguments = dict[str, Any]  # a model's arguments, by name
T = TypeVar("T")


class ForwardContext:
    """One forward pass, seen the same way whether it came packed, padded or on top of a cache.

    The entry makes it, and it travels with the call to every layer. `observe` collects them.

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
        block_tables: [samples, blocks], where each sample's keys lie, if the cache sent them so.
        gather_ids: The positions, in the flattened rows, that the fused loss computes logits for.
        dp_metadata: What all ranks hold in this step, if a `PackedLoader` made the batch.
        memo: What the first layer worked out, for the others.
    """

    # What callers ask for. They pass a context under `CONTEXT`, and each stage copies it.
    dp_metadata: DPMetadata | None = None
    gather_ids: Tensor | None = None
    _gathered_from: tuple[Tensor, int] | None = None  # the labels of gather_ids, and their version
    _remote: RemoteKeys | None = None
    # Gets a composite's embeddings, on a rank that must run the vision tower without an image.
    _idle_tower: Callable[[Tensor], Tensor] | None = None
    # Gets the last hidden states, and, if shared tokens stand there once, each position's token.
    _score: Callable[[Tensor, Tensor | None], None] | None = None

    # What the models around the backbone saw, and may not pass on.
    _keep_rows: bool = False  # An adapter treats each row in its own way.
    _outer_mask: Tensor | None = None
    _outer_ids: Tensor | None = None
    _has_media: bool = False

    # What the entry read.
    block_tables: Tensor | None = None
    _tree: PrefixTree | None = None
    _shape: tuple[int, int] | None = None  # the rows, and the new tokens in each
    _slices: Slices | None = None  # None if each row is one sample without padding
    _unread_mask: Tensor | None = None  # padding beside a SeqInfo, which compiled code cannot read
    _has_past: bool = False  # Its cache holds earlier tokens, or may.
    _repacking: Repacking | None = None
    _restore: Arguments | None = None  # the caller's options that the exit must honour
    _reached_attention: bool = False
    _samples: tuple[tuple[int, int], ...] = ()  # new and total tokens; counted only for `observe`

    def __init__(
        self, *, dp_metadata: DPMetadata | None = None, remote: RemoteKeys | None = None
    ) -> None:
        self.dp_metadata, self._remote = dp_metadata, remote
        self.memo: dict[Hashable, Any] = {}

    def _know_targets(self, labels: Tensor, positions: Tensor) -> None:
        """Note the positions that predict one of `labels`, so that the loss need not wait."""
        if not labels.is_inference():  # which does not record its changes
            self.gather_ids, self._gathered_from = positions, (labels, labels._version)

    def _knows_targets_of(self, labels: Tensor) -> bool:
        """False if the labels have been replaced or changed since."""
        known = self._gathered_from
        return known is not None and known[0] is labels and known[1] == labels._version

    @property
    def _is_packed(self) -> bool:
        if self._slices is None or self._shape is None:
            return False
        return self._slices.is_packed(*self._shape)

    @property
    def query_lengths(self) -> tuple[int, ...]:
        """Each sample's real tokens in this forward pass."""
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
        shares = self._repacking is not None and self._repacking.path is not None
        return 0 if shares else sum(new == 1 < total for new, total in self._samples)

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


def continued(arguments: Mapping[str, Any]) -> ForwardContext:
    """A new context with what the callers have put in theirs. A batch may be run twice."""
    given: ForwardContext | None = arguments.get(CONTEXT)
    if given is None:
        return ForwardContext()
    context = ForwardContext(dp_metadata=given.dp_metadata, remote=given._remote)
    context.gather_ids, context._gathered_from = given.gather_ids, given._gathered_from
    context._score, context._tree = given._score, given._tree
    context._idle_tower = given._idle_tower
    context._keep_rows, context._has_media = given._keep_rows, given._has_media
    context._outer_mask, context._outer_ids = given._outer_mask, given._outer_ids
    return context


@torch.compiler.disable(reason=BUILD_BEFOREHAND)
def once(memo: dict[Hashable, Any], key: Hashable, work: Callable[..., T], *given: object) -> T:
    """`work(*given)`, which reads tensors on the host, done by the first layer for all of them."""
    if key not in memo:
        memo[key] = work(*given)
    result: T = memo[key]
    return result
