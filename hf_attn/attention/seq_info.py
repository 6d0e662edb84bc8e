"""`SeqInfo`: where the samples of a pack begin and end. `ForwardMode`: if they start anew."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from enum import Enum
from functools import lru_cache
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from hf_attn.attention import boundaries
from hf_attn.attention.boundaries import SharedByLayers, preview, varying
from hf_attn.errors import InputError

INT32_MAX = 2**31 - 1


class Segments(SharedByLayers):
    """The internal side of a `SeqInfo`: what is known of its segments, besides their lengths.

    All of it is on the host, so the copies of a `SeqInfo` on several devices share one. Compiled
    code reads only the first six attributes: the lengths would tie a graph to one packing.

    Attributes:
        totals: The number of queries, and of keys.
        longest: The most queries, and the most keys, that one segment has. Marked as varying.
        is_square: Whether each segment has as many keys as queries.
        is_regular: Whether each segment has queries, and at least as many keys.
        is_tree: Whether segments share prefixes. See `tree_seq_info`.
        host_table: Rows of the lengths, the key lengths and any parents, each after a 0.
        parents: For each segment of a tree, the key that it continues, or -1. Else empty.
        path_lengths: Each segment's keys, with those of its ancestors in a tree.
        filler: The last segment's length if it is only there to round the pack up, else 0.
        sample_lengths: The lengths of the samples as the collator got them, the empty ones too.
    """

    def __init__(
        self,
        lengths: tuple[int, ...],
        kv_lengths: tuple[int, ...],
        filler: int,
        sample_lengths: tuple[int, ...] | None,
        parents: tuple[int, ...] | None,
    ) -> None:
        super().__init__()
        self.parents = parents or ()
        self.path_lengths = kv_lengths if parents is None else _path_lengths(kv_lengths, parents)
        self.filler = filler
        self.sample_lengths = lengths if sample_lengths is None else sample_lengths

        self.totals = sum(lengths), sum(kv_lengths)
        queries, keys = max((0, *lengths)), max((0, *self.path_lengths))
        self.longest: tuple[Any, Any] = queries, keys
        if not torch.compiler.is_compiling():
            self.longest = DynamicInt(queries), DynamicInt(keys)
        self.is_square = lengths == kv_lengths
        self.is_regular = all(0 < q <= k for q, k in zip(lengths, kv_lengths, strict=True))
        self.is_tree = parents is not None
        rows = [lengths, kv_lengths] if parents is None else [lengths, kv_lengths, parents]
        table = [(0, *row) for row in rows]  # A size of 1 would get a compiled graph of its own.
        self.host_table = varying(torch.tensor(table, dtype=torch.int32, device="cpu"))


def _path_lengths(kv_lengths: tuple[int, ...], parents: tuple[int, ...]) -> tuple[int, ...]:
    """The number of keys from the root to each segment's end."""
    starts = [0, *accumulate(kv_lengths)]
    paths: list[int] = []
    for (start, stop), parent in zip(pairwise(starts), parents, strict=True):
        if not -1 <= parent < start:
            raise InputError(f"the segment at key {start} needs an earlier parent, got {parent}")
        above = bisect_right(starts, parent) - 1
        depth = 0 if parent < 0 else paths[above] - (starts[above + 1] - 1 - parent)
        paths.append(depth + stop - start)
    return tuple(paths)


class SeqInfo:
    """Immutable segment boundaries. Segment i has `lengths[i]` queries and `kv_lengths[i]` keys.

    Segments run over the rows of a batch laid end to end. Build one with a `from_*` method:

    >>> SeqInfo.from_position_ids(torch.tensor([[0, 1, 0, 1], [0, 1, 2, 0]])).cu_seqlens_q.tolist()
    [0, 2, 4, 7, 8]
    """

    # Neither a tuple nor a dataclass: Trainer and FSDP take those apart and rebuild them.
    lengths: tuple[int, ...]
    kv_lengths: tuple[int, ...]
    cu_seqlens_q: Tensor  # int32 [segments + 1], for the kernels
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    segments: Segments  # not part of the public interface

    def __init__(
        self,
        lengths: tuple[int, ...],
        kv_lengths: tuple[int, ...],
        filler: int = 0,
        sample_lengths: tuple[int, ...] | None = None,
        parents: tuple[int, ...] | None = None,
    ) -> None:
        sums = [[0, *accumulate(lengths)], [0, *accumulate(kv_lengths)]]
        host = torch.tensor(sums, dtype=torch.int32, device="cpu")
        segments = Segments(lengths, kv_lengths, filler, sample_lengths, parents)
        vars(self).update(
            lengths=lengths,
            kv_lengths=kv_lengths,
            # Two tensors even when equal: flash-attn 2 does not compile when given one twice.
            cu_seqlens_q=varying(host[0].clone()),
            cu_seqlens_k=varying(host[1].clone()),
            max_seqlen_q=max((0, *lengths)),
            max_seqlen_k=max((0, *segments.path_lengths)),
            segments=segments,
        )

    @classmethod
    def from_lengths(
        cls, lengths: Iterable[int] | Tensor, kv_lengths: Iterable[int] | Tensor | None = None
    ) -> "SeqInfo":
        """From each segment's query count, and its key count where that differs."""
        queries = _checked(lengths, "lengths")
        keys = queries if kv_lengths is None else _checked(kv_lengths, "kv_lengths")
        if len(queries) != len(keys):
            raise InputError(
                f"each segment needs a query and a key length, got {len(queries)} lengths "
                f"{preview(queries)} and {len(keys)} kv_lengths {preview(keys)}"
            )
        return cls(queries, keys)._on_device_of(lengths)

    @classmethod
    def from_position_ids(cls, position_ids: Tensor) -> "SeqInfo":
        """A segment starts with each row, and wherever a position is not the previous one plus 1.

        Positions with three axes, [3, B, T], start a segment where all axes are back at 0.
        """
        positions = boundaries.read_positions(position_ids)
        lengths = boundaries.segment_lengths(np.ones_like(positions[0]), positions)
        return cls.from_lengths(lengths)._on_device_of(position_ids)

    @classmethod
    def from_attention_mask(cls, attention_mask: Tensor) -> "SeqInfo":
        """The real tokens of each row, without the padding. `[1, 1, 2, 2, 0]` is two segments."""
        rows = boundaries.read_mask(attention_mask)
        lengths = [n for row in rows for n in boundaries.segment_lengths(row[None]).tolist() or [0]]
        return cls.from_lengths(lengths)._on_device_of(attention_mask)

    @classmethod
    def from_cu_seqlens(cls, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None = None) -> "SeqInfo":
        """From cumulative lengths, as flash-attn takes them: `[0, 3, 5]` is lengths 3 and 2."""
        queries = _differences(cu_seqlens_q, "cu_seqlens_q")
        same = cu_seqlens_k is None or cu_seqlens_k is cu_seqlens_q
        keys = None if same else _differences(cu_seqlens_k, "cu_seqlens_k")
        return cls.from_lengths(queries, keys)._on_device_of(cu_seqlens_q)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "SeqInfo":
        """The same boundaries, with the cumulative lengths on `device`."""
        if self.cu_seqlens_q.device == torch.device(device):
            return self
        # Only CUDA copies out of the host's tensors at once. Elsewhere they might be freed first.
        non_blocking = non_blocking and torch.device(device).type == "cuda"
        return self._with_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "SeqInfo":
        """The same boundaries in page-locked memory. A `DataLoader` calls this."""
        return self._with_tensors(lambda tensor: tensor.pin_memory())

    def _with_tensors(self, move: Callable[[Tensor], Tensor]) -> "SeqInfo":
        moved = object.__new__(SeqInfo)
        vars(moved).update(
            vars(self),
            cu_seqlens_q=varying(move(self.cu_seqlens_q)),
            cu_seqlens_k=varying(move(self.cu_seqlens_k)),
        )
        return moved

    def _on_device_of(self, source: object) -> "SeqInfo":
        return self.to(source.device) if isinstance(source, Tensor) else self

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"SeqInfo is immutable: build a new one instead of setting {name}")

    def __reduce__(self) -> tuple[object, ...]:
        segments = self.segments
        parents = segments.parents if segments.is_tree else None
        internal = segments.filler, segments.sample_lengths, parents
        return SeqInfo, (self.lengths, self.kv_lengths, *internal)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SeqInfo):
            return NotImplemented
        ours = self.lengths, self.kv_lengths, self.segments.parents
        return ours == (other.lengths, other.kv_lengths, other.segments.parents)

    def __hash__(self) -> int:
        return hash((self.lengths, self.kv_lengths))

    def __repr__(self) -> str:
        keys = "" if self.segments.is_square else f", kv_lengths={preview(self.kv_lengths)}"
        return f"SeqInfo(lengths={preview(self.lengths)}{keys})"


def tree_seq_info(
    lengths: Iterable[int], kv_lengths: Iterable[int], parents: Iterable[int]
) -> SeqInfo:
    """Segments that share prefixes: each also sees the path of keys that ends at its parent.

    `parents` has for each segment the index of a key in an earlier segment, or -1 for none. A
    segment has no more queries than keys of its own, and it may have no queries.
    """
    queries, keys = _checked(lengths, "lengths"), _checked(kv_lengths, "kv_lengths")
    return SeqInfo(queries, keys, parents=tuple(map(int, parents)))


@lru_cache(maxsize=16)
def shared_seq_info(
    device: torch.device,
    lengths: tuple[int, ...],
    kv_lengths: tuple[int, ...],
    parents: tuple[int, ...] | None = None,
) -> SeqInfo:
    """One object for all the layers that ask, so that they share what it has worked out."""
    with torch.inference_mode(False):
        return SeqInfo(lengths, kv_lengths, parents=parents).to(device, non_blocking=True)


def whole_rows(q: Tensor, k: Tensor) -> SeqInfo:
    """The boundaries of q [B, T, ...] and k [B, S, ...], with one sample a row."""
    return shared_seq_info(q.device, (q.shape[1],) * len(q), (k.shape[1],) * len(q))


def predecessors(seq_info: SeqInfo) -> boundaries.Ints:
    """For each token of a pack or a tree, the one before it in its sample, or -1."""
    lengths = np.array(seq_info.lengths)
    parents = np.array(seq_info.segments.parents or [-1] * len(lengths))
    previous = np.arange(lengths.sum()) - 1
    previous[(lengths.cumsum() - lengths)[lengths > 0]] = parents[lengths > 0]
    return previous


def _checked(values: object, name: str) -> tuple[int, ...]:
    if isinstance(values, Tensor | np.ndarray):
        if values.ndim != 1:
            raise InputError(f"{name} must have one dimension, got shape {tuple(values.shape)}")
        values = boundaries.read_integers(values, name).tolist()
    if not isinstance(values, Iterable):
        raise InputError(f"{name} must be a sequence of integers, got {values!r}")
    lengths = []
    for index, value in enumerate(values):
        length = boundaries.to_host(value).tolist() if isinstance(value, Tensor) else value
        if isinstance(length, bool) or not isinstance(length, Integral) or length < 0:
            raise InputError(f"{name} must be integers, 0 or more, got {length!r} at index {index}")
        lengths.append(int(length))
    if sum(lengths) > INT32_MAX:
        raise InputError(
            f"{name} add up to {sum(lengths)}, but kernels count in int32 (at most {INT32_MAX}). "
            "Split the pack."
        )
    return tuple(lengths)


def _differences(values: Any, name: str) -> boundaries.Ints:
    sums = boundaries.read_integers(values, name)
    if sums.ndim != 1:
        raise InputError(f"{name} must have one dimension, got shape {sums.shape}")
    if not len(sums) or sums[0] != 0 or (np.diff(sums) < 0).any():
        raise InputError(f"{name} must start at 0 and never decrease, got {preview(sums)}")
    return np.diff(sums)


class ForwardMode(Enum):
    """Whether the samples of a forward pass start anew, continue from a cache, or both.

    >>> import torch, hf_attn
    >>> from transformers import AutoModelForCausalLM, LlamaConfig
    >>> config = LlamaConfig(num_hidden_layers=1, hidden_size=64, vocab_size=9)
    >>> model = AutoModelForCausalLM.from_config(config, attn_implementation="hf_attn")
    >>> with hf_attn.observe(model) as forwards:
    ...     _ = model.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=2, max_new_tokens=2)
    >>> [forward.mode.name for forward in forwards]
    ['EXTEND', 'DECODE']
    """

    EXTEND = "extend"  # training or prefill: samples bring several tokens, or their first
    DECODE = "decode"  # every sample adds one token to cached ones
    MIXED = "mixed"  # both, as continuous batching sends them
    IDLE = "idle"  # no real token
