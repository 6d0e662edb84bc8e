"""`Slices`: the one form in which boundaries reach attention.

A packed sample, a padded row, a chunk and a prompt on top of a cache are all the same thing here:
a run of queries, and the run of keys that they see. Padding is gathered away and a chunk is one
more slice, so no backend knows of either.
"""

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention.attention_config import AttentionConfig, visible
from hf_attn.attention.boundaries import Bools, Ints, positions_within, upload, varying
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.errors import InputError


class Slices:
    """Runs of queries, the run of keys that each sees, and where they lie in a batch's rows.

    Attributes:
        seq_info: The number of queries and keys in each slice, without padding.
        q_index, kv_index: Where those lie in the flattened rows. None if they fill the rows.
        has_gaps: Whether there is padding inside a slice, which windows and chunks must count.
    """

    def __init__(
        self,
        seq_info: SeqInfo,
        q_places: Ints | None = None,
        kv_places: Ints | None = None,
        *,
        evicted: Ints | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`evicted` counts each slice's earlier keys that a sliding cache has let go."""
        self.seq_info = seq_info if device is None else seq_info.to(device, non_blocking=True)
        self.q_index, self.kv_index = (
            None if places is None else varying(upload(places, self.seq_info.cu_seqlens_q.device))
            for places in (q_places, kv_places)
        )
        self._q_places, self._kv_places, self._evicted = q_places, kv_places, evicted
        self._widest_gapped = 0 if kv_places is None else _widest_gapped(kv_places, seq_info)
        self.has_gaps = self._widest_gapped > 0

    @classmethod
    def of_rows(
        cls,
        q_real: Bools,
        kv_real: Bools,
        seq_info: SeqInfo | None,
        device: torch.device,
        evicted: Ints | None = None,
    ) -> "Slices":
        """From the real queries [B, T] and keys [B, S].

        Without `seq_info` each row is a slice. With it, segments may count the padding or skip it.
        """
        filler = 0 if seq_info is None else seq_info.segments.filler
        if seq_info is None:
            lengths, kv_lengths = q_real.sum(axis=1), kv_real.sum(axis=1)
        elif seq_info.segments.totals == (q_real.sum(), kv_real.sum()):
            lengths, kv_lengths = _lengths(seq_info)
        else:
            check_totals(seq_info, q_real.size, kv_real.size)
            lengths = _count_within(q_real, seq_info.lengths)
            kv_lengths = _count_within(kv_real, seq_info.kv_lengths)
        places = (None if real.all() else np.flatnonzero(real) for real in (q_real, kv_real))
        real = SeqInfo(tuple(lengths.tolist()), tuple(kv_lengths.tolist()), filler)
        return cls(real, *places, evicted=evicted, device=device)

    def is_packed(self, rows: int, width: int) -> bool:
        """Whether the samples are anything other than the rows. A filler is no sample.

        Without padding it reads only summaries, so that a compiled graph suits any packing.
        """
        info = self.seq_info
        count = (
            info.cu_seqlens_q.shape[0] - 1
            if info.segments.is_regular
            else sum(map(bool, info.lengths))
        )
        if info.segments.filler:
            return count > 2
        if self._q_places is None:
            return count != rows or info.segments.longest[0] != width
        by_row = np.bincount(self._q_places // width)
        lengths: list[int] = by_row[by_row > 0].tolist()
        return lengths != [length for length in info.lengths if length]

    def needs_dense_mask(self, config: AttentionConfig) -> bool:
        """Whether closing up the padding in a slice would move a window's or a chunk's edge."""
        sizes = [size for size in (config.sliding_window, config.chunk_size) if size is not None]
        return self.has_gaps and bool(sizes) and self._widest_gapped > min(sizes)

    def depends_on_places(self, config: AttentionConfig) -> bool:
        """Whether the gathered tokens and `seq_info` may not say all that attention needs."""
        local = config.sliding_window is not None or config.chunk_size is not None
        return local and (self.has_gaps or self._evicted is not None)

    def suits_kernels(self, config: AttentionConfig, device: torch.device) -> bool:
        """Whether any kernel can run these slices as they are."""
        whole = self.seq_info.segments.is_regular and config.chunk_size is None
        return whole and self.seq_info.cu_seqlens_q.device == device

    def for_kernels(self, config: AttentionConfig, device: torch.device) -> "Slices":
        """The same attention in slices that any kernel can run. All layers share the result.

        None of them is empty, each query sees a key, and each chunk is a slice of its own. A tree
        stays as it is, since `tree_parts.plan` sees to all that.
        """
        if self.seq_info.segments.is_tree or self.suits_kernels(config, device):
            return self
        key = (config.causal, config.sliding_window, config.chunk_size, device)
        return self.seq_info.segments.cached(key, lambda: self._narrowed(config, device))

    def same_slice(self, q: Tensor, k: Tensor) -> Tensor:
        """[B, 1, T, S]: whether a query of q [B, T, ...] and a key of k are in one slice."""
        lengths, kv_lengths = _lengths(self.seq_info)
        numbers = np.arange(len(lengths))
        query, key = self._spread(numbers.repeat(lengths), numbers.repeat(kv_lengths), q, k)
        return (query == key) & (query >= 0)

    def dense_mask(self, config: AttentionConfig, q: Tensor, k: Tensor) -> Tensor:
        """[B, 1, T, S]: what each query sees, with distances that count padding as eager does."""
        (lengths, kv_lengths), (_, kv_places) = _lengths(self.seq_info), self.places()
        first_key = np.arange(len(kv_places)) - positions_within(kv_lengths)
        place = kv_places - kv_places[first_key] + self._evicted_before(kv_lengths)
        own_key = np.repeat(kv_lengths.cumsum() - lengths, lengths) + positions_within(lengths)
        return visible(config, *self._spread(place[own_key], place, q, k)) & self.same_slice(q, k)

    def _narrowed(self, config: AttentionConfig, device: torch.device) -> "Slices":
        (lengths, kv_lengths), (q_places, kv_places) = _lengths(self.seq_info), self.places()
        # Queries align with the end of the keys, so surplus ones at the start may see nothing.
        if config.causal or config.chunk_size is not None:
            seeing = np.minimum(lengths, kv_lengths)
        elif config.sliding_window is not None:
            seeing = np.minimum(lengths, kv_lengths + config.sliding_window - 1) * (kv_lengths > 0)
        else:
            seeing = lengths * (kv_lengths > 0)
        q_kept, lengths = _are_last(seeing, lengths), seeing

        if config.chunk_size is not None:
            place = positions_within(kv_lengths)
            at_edge = (place + self._evicted_before(kv_lengths)) % config.chunk_size == 0
            chunks = np.diff(np.flatnonzero(at_edge | (place == 0)), append=len(place))
            lengths, kv_lengths = _count_within(_are_last(lengths, kv_lengths), chunks), chunks
        used = lengths > 0
        kv_kept = used.repeat(kv_lengths)
        return Slices(
            SeqInfo(tuple(lengths[used].tolist()), tuple(kv_lengths[used].tolist())),
            self._q_places if q_kept.all() else q_places[q_kept],
            self._kv_places if kv_kept.all() else kv_places[kv_kept],
            device=device,
        )

    def places(self) -> tuple[Ints, Ints]:
        """`q_index` and `kv_index` on the host, also where the slices fill the rows."""
        queries, keys = self.seq_info.segments.totals
        return (
            np.arange(queries) if self._q_places is None else self._q_places,
            np.arange(keys) if self._kv_places is None else self._kv_places,
        )

    def _evicted_before(self, kv_lengths: Ints) -> Ints | int:
        return 0 if self._evicted is None else self._evicted.repeat(kv_lengths)

    def _spread(self, of_q: Ints, of_keys: Ints, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """A value for each query as [B, 1, T, 1] and each key as [B, 1, 1, S]; -1 at padding."""
        query, key = np.full(q.shape[:2], -1), np.full(k.shape[:2], -1)
        q_places, kv_places = self.places()
        query.flat[q_places], key.flat[kv_places] = of_q, of_keys
        return upload(query, q.device)[:, None, :, None], upload(key, q.device)[:, None, None, :]


def seq_info_of(slices: Slices | None) -> SeqInfo | None:
    return None if slices is None else slices.seq_info


def check_totals(seq_info: SeqInfo, queries: int, keys: int) -> None:
    """Refuse boundaries that cover another number of tokens than the input has."""
    covered = seq_info.segments.totals
    if covered != (queries, keys):
        raise InputError(
            f"the sample boundaries cover {covered[0]} queries and {covered[1]} keys, but the "
            f"input has {queries} queries and {keys} keys. Build them from the same batch, and "
            "give kv_lengths when keys are cached."
        )


def _widest_gapped(kv_places: Ints, seq_info: SeqInfo) -> int:
    """The width in its row of the widest slice that has padding between its keys, or 0."""
    lengths = np.array([length for length in seq_info.kv_lengths if length], dtype=np.int64)
    ends = lengths.cumsum()
    widths = kv_places[ends - 1] - kv_places[ends - lengths] + 1
    return int(widths[widths > lengths].max(initial=0))


def _are_last(counts: Ints, lengths: Ints) -> Bools:
    """For each token, whether it is among the last `counts` of its run."""
    return positions_within(lengths) >= np.repeat(lengths - counts, lengths)


def _count_within(flags: Bools, lengths: Ints | tuple[int, ...]) -> Ints:
    running = np.concatenate([[0], flags.ravel().cumsum()])
    counts: Ints = np.diff(running[np.cumsum([0, *lengths])])
    return counts


def _lengths(seq_info: SeqInfo) -> tuple[Ints, Ints]:
    return np.array(seq_info.lengths, np.int64), np.array(seq_info.kv_lengths, np.int64)
