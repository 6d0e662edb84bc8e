"""Context parallelism: in each layer, a rank fetches the keys and values that its slices see.

Tokens are named by their place in the round's sliced samples, laid end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.boundaries import Ints, positions_within, upload
from hf_attn.attention.dispatch import AttentionContext
from hf_attn.attention.first_order import first_order_only
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.parallel.metadata import Counts, Group, ReduceScatter
from hf_attn.parallel.remote import RemoteKeys, attend_to, summing_dtype

Ranges = tuple[Ints, Ints]  # starts and stops


class KeyExchange(RemoteKeys):
    """One rank's part in a round with sliced samples. Every rank must run that round.

    The rank's row holds its whole samples, and then its slices in the order of their tokens.

    Args:
        group: The ranks, as a process group.
        slices: The tokens of each rank's slices.
        origins: Where each sliced sample starts.
        reported: For each rank in turn, how many of these samples it gets from `sum_slices`.
        whole: The lengths of this rank's whole samples.
        filler: The tokens that an idle rank runs instead.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        *,
        slices: Sequence[Sequence[range]],
        origins: Ints,
        reported: Counts,
        whole: Sequence[int],
        filler: int = 0,
    ) -> None:
        self._group, self._rank = group, dist.get_rank(group)
        self._reported, self._whole = reported, len(whole)
        holders = np.repeat(np.arange(len(slices)), [len(own) for own in slices])
        starts = np.array([run.start for own in slices for run in own])
        lengths = np.array([len(run) for own in slices for run in own])
        samples = origins.searchsorted(starts, side="right") - 1
        self._samples = samples[holders == self._rank]
        # Whole samples are slices that no other rank sees. They get the places below 0.
        local = np.array([filler] if filler else whole, dtype=np.int64)
        below, at = local.cumsum() - local - local.sum(), holders.searchsorted(self._rank)
        self._holders = np.insert(holders, at, np.full_like(local, self._rank))
        self._origins = np.insert(origins[samples], at, below)
        self._starts = np.insert(starts, at, below)
        self._stops = self._starts + np.insert(lengths, at, local)
        self._routes: dict[tuple[int | None, int | None, torch.device], _KeyRoute] = {}

    def _attend(
        self,
        module: nn.Module,
        q: Tensor,
        own: Tensor,
        config: AttentionConfig,
        context: AttentionContext,
    ) -> Tensor:
        kind = config.sliding_window, config.chunk_size, q.device
        if kind not in self._routes:
            self._routes[kind] = self._route(config, q.device)
        route = self._routes[kind]
        context = AttentionContext(seq_info=route.seq_info, sinks=context.sinks)
        fetch_again = partial(route.fetch, own.detach())
        return attend_to(q, _Fetch.apply(own, route), fetch_again, config, context)

    def sum_slices(self, sums: Tensor) -> Tensor:
        """This rank's whole samples, and then its share of the sliced ones. All ranks call it."""
        samples, counts = upload(self._samples, sums.device), self._reported
        sliced = sums[len(sums) - len(samples) :]
        partial_sums = sums.new_zeros(sum(counts)).index_add(0, samples, sliced)
        own = ReduceScatter.apply(partial_sums, counts, max(counts), self._group)
        return torch.cat([sums[: self._whole], own])

    def _route(self, config: AttentionConfig, device: torch.device) -> "_KeyRoute":
        starts, stops, holders = self._starts, self._stops, self._holders
        mine = holders == self._rank
        first = self._origins + _first_key(starts - self._origins, config)
        # A rank fetches a token once, even if two of its slices see it.
        follows = np.diff(holders, prepend=-1) == 0
        needed = np.where(follows, np.maximum(first, np.roll(stops, 1)), first)
        outgoing, sent = self._overlaps((needed, stops), (starts[mine], stops[mine]))
        incoming, received = self._overlaps((starts, stops), (needed[mine], stops[mine]))
        order = incoming.argsort(kind="stable")
        seen = order[incoming[order].searchsorted(_places(first[mine], stops[mine]))]
        own = _places(starts[mine], stops[mine])
        seq_info = SeqInfo.from_lengths((stops - starts)[mine], (stops - first)[mine])
        return _KeyRoute(
            group=self._group,
            tokens=len(own),
            outgoing=upload(own.searchsorted(outgoing), device),
            sent=sent,
            received=received,
            seen=upload(seen, device),
            seq_info=seq_info.to(device, non_blocking=True),
        )

    def _overlaps(self, theirs: Ranges, mine: Ranges) -> tuple[Ints, Counts]:
        """The tokens of each rank's ranges that lie in this rank's, and how many they are."""
        starts = np.maximum(theirs[0][:, None], mine[0])
        stops = np.maximum(starts, np.minimum(theirs[1][:, None], mine[1]))
        counts = np.bincount(self._holders, (stops - starts).sum(axis=1), len(self._reported))
        return _places(starts.ravel(), stops.ravel()), tuple(map(int, counts))


def _first_key(positions: Ints, config: AttentionConfig) -> Ints:
    """Where in its sample the keys of a slice must begin, given its first query's position."""
    if config.chunk_size is not None:  # Chunks are counted from the first key that is given.
        return positions - positions % config.chunk_size
    if config.sliding_window is not None:
        return (positions - config.sliding_window + 1).clip(min=0)
    return np.zeros_like(positions)


@dataclass(frozen=True, kw_only=True)
class _KeyRoute:
    """The exchange for one kind of layer. A rank sends to itself as it does to the others."""

    group: Group
    tokens: int  # in this rank's row
    outgoing: Tensor  # those to send, rank after rank
    sent: Counts
    received: Counts
    seen: Tensor  # of the received, the keys of each segment in turn
    seq_info: SeqInfo

    def fetch(self, own: Tensor) -> Tensor:
        outgoing = own.index_select(0, self.outgoing)
        incoming = self._all_to_all(outgoing, self.sent, self.received)
        return incoming.index_select(0, self.seen)

    def give_back(self, grad: Tensor) -> Tensor:
        incoming = _sum_rows(grad, self.seen, sum(self.received))
        outgoing = self._all_to_all(incoming, self.received, self.sent)
        return _sum_rows(outgoing, self.outgoing, self.tokens)

    def _all_to_all(self, rows: Tensor, sent: Counts, received: Counts) -> Tensor:
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows, list(received), list(sent), group=self.group)
        return arrived


class _Fetch(torch.autograd.Function):
    """The result holds the rank's own states too. So a backward always comes through here, also
    on a rank that needs nothing from the others and that they would otherwise wait for.
    """

    @staticmethod
    def forward(ctx: Any, own: Tensor, route: _KeyRoute) -> Tensor:
        ctx.route = route
        return route.fetch(own)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.route.give_back(grad), None


def _places(starts: Ints, stops: Ints) -> Ints:
    return np.repeat(starts, stops - starts) + positions_within(stops - starts)


def _sum_rows(rows: Tensor, index: Tensor, count: int) -> Tensor:
    total = rows.new_zeros(count, *rows.shape[1:], dtype=summing_dtype(rows))
    return total.index_add_(0, index, rows.to(total.dtype)).to(rows.dtype)
