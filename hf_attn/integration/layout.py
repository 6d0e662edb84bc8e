"""What travels with one forward pass, under one keyword.

A caller may pass a `ForwardRequest` as `hf_attn_context`. The entry reads the call, and puts a
`BatchLayout` in its place, which reaches every layer.
"""

from collections.abc import Callable, Hashable, Mapping
from inspect import get_annotations
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from typing_extensions import Self, dataclass_transform

from hf_attn.attention.boundaries import BUILD_BEFOREHAND
from hf_attn.attention.slices import Slices
from hf_attn.packing.prefix_tree import PrefixTree
from hf_attn.packing.repacking import Repacking
from hf_attn.parallel.carry import Carry
from hf_attn.parallel.metadata import DPMetadata
from hf_attn.parallel.remote import RemoteKeys

NAME = "hf_attn"  # as `attn_implementation` takes it
CONTEXT = "hf_attn_context"  # the keyword
Arguments = dict[str, Any]  # a model's arguments, by name
Call = tuple[tuple[object, ...], Arguments]  # as a pre-hook takes and returns them
Memo = dict[Hashable, Any]
T = TypeVar("T")


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Frozen:
    """A stand-in for a frozen dataclass, which FSDP would copy, with all that it holds."""

    FIELDS: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        cls.FIELDS = tuple(get_annotations(cls))

    def __init__(self, **fields: object) -> None:
        for name, value in fields.items():
            if name not in self.FIELDS:
                raise TypeError(f"{type(self).__name__} has no field {name}")
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is frozen: use replace({name}=...)")

    def replace(self, **changes: object) -> Self:
        return type(self)(**{**{name: getattr(self, name) for name in self.FIELDS}, **changes})


class KnownTargets:
    """The flattened positions that predict a label. Finding them later would wait for the GPU."""

    def __init__(self, labels: Tensor, positions: Tensor) -> None:
        self.positions, self._labels = positions, labels
        self._version = None if labels.is_inference() else labels._version

    def are_of(self, labels: Tensor) -> bool:
        """False if the labels have been replaced or changed, or do not record their changes."""
        recorded = labels is self._labels and self._version is not None
        return recorded and self._version == labels._version


class OuterInputs(NamedTuple):
    """What a composite or a `PeftModel` was called with, and may not pass on to its backbone."""

    mask: Tensor | None = None
    ids: Tensor | None = None  # only if equal ids mean equal embeddings
    has_media: bool = False
    keep_rows: bool = False  # An adapter treats each row in its own way.


class ForwardRequest(Frozen):
    """What the callers of a backbone ask of one forward pass.

    Attributes:
        dp_metadata: What all ranks hold in this step.
        remote: The source of keys that other ranks or earlier passes have computed.
        idle_tower: Applied to a composite's embeddings, on a rank that must run the vision tower
            without an image.
        targets: The positions that need logits.
        last_layer: The decoder's last layer, if its output is read only at `targets`.
        score: The fused loss. It gets the last hidden states, and, if shared tokens stand there
            only once, the index of each position's token.
        tree: The collator's prefix tree, once it has been taken out of `position_ids`.
    """

    dp_metadata: DPMetadata | None = None
    remote: RemoteKeys | None = None
    idle_tower: Callable[[Tensor], Tensor] | None = None
    targets: KnownTargets | None = None
    last_layer: nn.Module | None = None
    score: Callable[[Tensor, Tensor | None], None] | None = None
    tree: PrefixTree | None = None
    outer: OuterInputs = OuterInputs()


class BatchLayout(Frozen):
    """Where the samples lie in the tokens that a backbone runs on, as the entry has read it.

    Attributes:
        memo: What the first layer works out, for the others.
        shape: The rows, and the new tokens in each. None with a paged cache, where each layer's
            call brings its own lengths.
        slices: The samples. None if each row is one sample without padding.
        unread_mask: A padding mask beside a `SeqInfo`, which compiled code cannot read.
        has_past: Whether the cache holds earlier tokens, or may.
        repacking: The way between the caller's batch and these tokens, if the patch has packed it.
        returns_tuple: Whether the caller of a repacked batch wants a tuple back.
        router_filler: The tokens at the row's end that the router's logits must leave out.
        image_attention: By a layer's window, what lets the tokens of an image see each other there.
    """

    request: ForwardRequest
    memo: Memo
    shape: tuple[int, int] | None = None
    slices: Slices | None = None
    unread_mask: Tensor | None = None
    has_past: bool = False
    repacking: Repacking | None = None
    returns_tuple: bool = False
    router_filler: int = 0
    image_attention: dict[int | None, Callable[..., Tensor]] | None = None

    @property
    def is_packed(self) -> bool:
        """Whether the samples are anything other than the rows."""
        if self.slices is None or self.shape is None:
            return False
        return self.slices.is_packed(*self.shape)

    @property
    def shares_prefixes(self) -> bool:
        return self.repacking is not None and self.repacking.path is not None

    @property
    def carry(self) -> Carry | None:
        """The earlier passes that these tokens continue, or the later ones that they serve."""
        return self.request.remote if isinstance(self.request.remote, Carry) else None


def request_in(arguments: Mapping[str, Any]) -> ForwardRequest:
    """The request among a model's arguments, or an empty one."""
    given = arguments.get(CONTEXT)
    if isinstance(given, BatchLayout):
        return given.request
    return given if isinstance(given, ForwardRequest) else ForwardRequest()


def layout_in(arguments: Mapping[str, Any]) -> BatchLayout | None:
    """The layout among a layer's arguments. None if the call did not come through the entry."""
    given = arguments.get(CONTEXT)
    return given if isinstance(given, BatchLayout) else None


@torch.compiler.disable(reason=BUILD_BEFOREHAND)
def once(memo: Memo, key: Hashable, work: Callable[..., T], *given: object) -> T:
    """`work(*given)`, which reads tensors on the host, done by the first layer for all of them."""
    if key not in memo:
        memo[key] = work(*given)
    result: T = memo[key]
    return result
