"""`DPMetadata`: what every data-parallel rank holds in one step, and collectives of that size."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hf_attn.attention.seq_info import ForwardMode
from hf_attn.errors import InputError
from hf_attn.parallel.ranks import Ranks

Counts = tuple[int, ...]
Group = dist.ProcessGroup | None  # None is all processes
Gradients = tuple[Tensor, None, None, None]
MODES = list(ForwardMode)


class Splits(NamedTuple):
    even: bool  # every device has the same count, which suits a plain reduce-scatter
    pad_to: int  # the count that each rank must have for that
    per_device: Counts  # without padding, rank by rank


class Work(NamedTuple):
    """One rank's part of a step."""

    lengths: Sequence[int]  # of its samples, and of its slices of samples
    samples: int
    targets: int
    mode: ForwardMode
    computed: int = 0  # the tokens that are left once shared prefixes are merged
    cost: int = 0  # as the planner reckons it
    memory: int = 0  # its peak so far, in bytes
    stop_requested: bool = False  # All ranks must then stop after the same step.


class DPMetadata:
    """Every rank's counts, in rank order. A tensor-parallel group counts as one rank.

    Each step of a `PackedLoader` has one. Here there is a single rank:

    >>> import hf_attn
    >>> from accelerate import Accelerator
    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> config = LlamaConfig(num_hidden_layers=1, hidden_size=64, vocab_size=9)
    >>> model, samples = hf_attn.patch(LlamaForCausalLM(config)), [[5, 6, 7], [8, 5]]
    >>> (step,) = hf_attn.PackedLoader(samples, model, Accelerator(), tokens_per_step=8)
    >>> step.metadata.samples, step.metadata.tokens, step.metadata.targets
    ((2,), (5,), (3,))

    Attributes:
        rank: This rank's place.
        seq_lengths: The lengths of each rank's samples. With `context_parallel`, each slice of a
            sample has its own entry, and the sample counts in `samples` on one rank only.
        tokens, targets, samples, modes: Each rank's counts, and its `ForwardMode`.
    """

    # Not a dataclass: FSDP copies those among a model's inputs, and a process group cannot be.
    def __init__(self, work: Sequence[Work], rank: int = 0, group: Group = None) -> None:
        self.rank, self._group = rank, group
        self.seq_lengths = tuple(tuple(own.lengths) for own in work)
        self.tokens = tuple(map(sum, self.seq_lengths))
        self.samples = tuple(own.samples for own in work)
        self.targets = tuple(own.targets for own in work)
        self.modes = tuple(own.mode for own in work)
        self._counts = self.tokens
        self._expert_tokens: Tensor | None = None

    @property
    def expert_tokens(self) -> tuple[int, ...] | None:
        """The tokens that each rank's experts received, summed over the experts and layers.

        It is None until the step has run, and if nothing counted them. With expert parallelism or
        a router loss they are always counted. Reading it waits for the device.
        """
        return None if self._expert_tokens is None else tuple(self._expert_tokens.tolist())

    def record_expert_tokens(self, counts: Tensor) -> None:
        """For the step that has counted them."""
        self._expert_tokens = counts

    @property
    def local_count(self) -> int:
        """This rank's rows in a collective: its tokens, unless `sized` says otherwise."""
        return self._counts[self.rank]

    @property
    def local_offset(self) -> int:
        """Where this rank's rows start among those of all ranks."""
        return sum(self._counts[: self.rank])

    @property
    def max_count(self) -> int:
        return max(self._counts)

    @property
    def all_extend(self) -> bool:
        return all(mode is ForwardMode.EXTEND for mode in self.modes)

    @property
    def all_decode_or_idle(self) -> bool:
        return all(mode in (ForwardMode.DECODE, ForwardMode.IDLE) for mode in self.modes)

    def splits(self, tp_size: int = 1) -> Splits:
        """How the rows divide when each rank spreads its own over `tp_size` devices.

        Counts of 4 and 3, with `tp_size=2`: `even=False, pad_to=4, per_device=(2, 2, 2, 1)`.
        """
        if tp_size < 1:
            raise InputError(f"tp_size must be 1 or more, got {tp_size}")
        per_device = tuple(
            len(range(device, count, tp_size))
            for count in self._counts
            for device in range(tp_size)
        )
        return Splits(len(set(per_device)) == 1, max(per_device) * tp_size, per_device)

    @contextmanager
    def sized(self, counts: Sequence[int]) -> Iterator[None]:
        """Size the collectives for other rows than tokens: `with dp.sized(dp.samples): ...`."""
        if len(counts) != len(self.tokens) or min(counts) < 0:
            raise InputError(f"give a count for each of {len(self.tokens)} ranks, got {counts}")
        previous, self._counts = self._counts, tuple(counts)
        try:
            yield
        finally:
            self._counts = previous

    def all_gather(self, rows: Tensor) -> Tensor:
        """From this rank's rows to those of all ranks. Differentiable."""
        return self._run(AllGather, rows, self.local_count)

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        """From the rows of all ranks to this rank's, summed over the ranks. Differentiable."""
        return self._run(ReduceScatter, rows, sum(self._counts))

    def _run(
        self, collective: type[torch.autograd.Function], rows: Tensor, expected: int
    ) -> Tensor:
        if len(rows) != expected:
            raise InputError(
                f"expected {expected} rows on rank {self.rank}, got {len(rows)}. For rows that are "
                "not tokens, use `with metadata.sized(counts)`."
            )
        if len(self._counts) == 1 or not self.max_count:
            return rows
        result: Tensor = collective.apply(rows, self._counts, self.splits().pad_to, self._group)
        return result

    def __repr__(self) -> str:
        return (
            f"DPMetadata(rank={self.rank}, tokens={self.tokens}, targets={self.targets}, "
            f"samples={self.samples})"
        )


def gather_one_each(own: Tensor, metadata: DPMetadata) -> Tensor:
    """Every rank's tensor, stacked."""
    with metadata.sized([1] * len(metadata.tokens)):
        return metadata.all_gather(own[None])


def gather_work(own: Work, capacity: int, ranks: Ranks, device: torch.device) -> list[Work]:
    """Every rank's work, in one collective. No rank has more than `capacity` lengths."""
    if ranks.count * ranks.tp_size == 1:
        return [own]
    counts = [own.samples, own.targets, MODES.index(own.mode), own.computed, own.cost, own.memory]
    lengths = [len(own.lengths), *own.lengths, *[0] * (capacity - len(own.lengths))]
    row = torch.tensor([own.stop_requested, *counts, *lengths], device=device)
    table = row.new_empty(dist.get_world_size(), len(row))
    dist.all_gather(list(table), row)
    rows = table.tolist()
    stop, rows = any(row[0] for row in rows), rows[:: ranks.tp_size]
    return [
        Work(lengths[:count], samples, targets, MODES[mode], computed, cost, memory, stop)
        for _, samples, targets, mode, computed, cost, memory, count, *lengths in rows
    ]


class AllGather(torch.autograd.Function):
    """Along dimension 0, for unequal counts. It and `ReduceScatter` are each other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Counts, width: int, group: Group) -> Tensor:
        """`width` is the count that every rank pads to."""
        ctx.arguments = counts, width, group
        gathered = rows.new_empty(len(counts) * width, *rows.shape[1:])
        dist.all_gather(list(gathered.chunk(len(counts))), _padded(rows, width), group)
        if min(counts) == width:
            return gathered
        parts = zip(gathered.chunk(len(counts)), counts, strict=True)
        return torch.cat([part[:count] for part, count in parts])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return ReduceScatter.apply(grad, *ctx.arguments), None, None, None


class ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Counts, width: int, group: Group) -> Tensor:
        ctx.arguments = counts, width, group
        own = rows.new_empty(width, *rows.shape[1:])
        dist.reduce_scatter(own, [_padded(x, width) for x in rows.split(counts)], group=group)
        return own[: counts[dist.get_rank(group)]].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return AllGather.apply(grad, *ctx.arguments), None, None, None


def _padded(rows: Tensor, width: int) -> Tensor:
    if len(rows) == width:
        return rows.contiguous()
    return torch.cat([rows, rows.new_zeros(width - len(rows), *rows.shape[1:])])
