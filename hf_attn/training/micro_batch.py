"""`MicroBatch`: a planned pass with its tensors, and with the way to the keys that it lacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from hf_attn.attention.boundaries import Ints
from hf_attn.integration.layout import CONTEXT, ForwardRequest, KnownTargets
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.collator import (
    ModelInputs,
    collate,
    collate_branches,
    collate_chunk,
    collate_pieces,
    filler_sample,
    images_in_row,
    media_inputs,
)
from hf_attn.packing.prefix_tree import PrefixTree
from hf_attn.packing.sample import Sample
from hf_attn.parallel.carry import Carry, Chunk
from hf_attn.parallel.exchange import KeyExchange
from hf_attn.parallel.metadata import DPMetadata
from hf_attn.parallel.ranks import Ranks
from hf_attn.parallel.remote import RemoteKeys
from hf_attn.planning.cost import Budget
from hf_attn.planning.passes import (
    EarlierPasses,
    GlobalBatch,
    OtherRanks,
    Pass,
    Piece,
    Purpose,
    Rules,
)
from hf_attn.training.image_feed import ImageFeed

IDLE_TOKENS = 2  # what a rank without samples runs, to keep in step with the others


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """What one rank runs in one forward.

    Attributes:
        plan: The pass.
        inputs: The model's arguments.
        samples: Each of the pass's pieces, as a sample. Empty if the pass is idle.
        previous: In a pass that continues earlier ones, the token before each of the row's.
        remote: Its attention, if that involves other ranks or passes.
        frees: The chunks that no later pass needs.
        idle_tower: Runs the vision tower for the images that other ranks have.
    """

    plan: Pass
    inputs: ModelInputs
    samples: list[Sample]
    previous: Ints | None = None
    remote: RemoteKeys | None = None
    frees: Sequence[Chunk] = ()
    idle_tower: Callable[[Tensor], Tensor] | None = None

    @property
    def tokens(self) -> int:
        """Those that it computes: a shared token counts once."""
        return int(self.inputs["input_ids"].numel())

    @property
    def targets(self) -> int:
        return sum(sample.targets for sample in self.samples)

    def cost(self, budget: Budget) -> float:
        """As the planner reckons it. Each token attends to those before it in its sample."""
        given = self.inputs["position_ids"]
        if isinstance(given, PrefixTree):
            positions = given.positions[given.source]
        else:
            positions = given[0].flatten().numpy()
        images = budget.cost_of_images(images_in_row(self.samples, self.inputs).values())
        return float((budget.cost(positions + 1) - budget.cost(positions)).sum()) + images

    def on_device(self, device: torch.device, metadata: DPMetadata) -> "MicroBatch":
        """Ready for the model. Its targets are found here, where that waits for no device."""
        targets = (self.inputs["labels"][0, 1:] != IGNORE_INDEX).nonzero().squeeze(1)
        # Only CUDA promises to have read the host's memory by the time that the call returns.
        inputs, targets = send_to_device(
            (self.inputs, targets), device, non_blocking=device.type == "cuda"
        )
        request = ForwardRequest(
            dp_metadata=metadata,
            remote=self.remote,
            idle_tower=self.idle_tower,
            targets=KnownTargets(inputs.get("shift_labels", inputs["labels"]), targets),
        )
        return replace(self, inputs={**inputs, "use_cache": False, CONTEXT: request})


def collate_pass(
    batch: GlobalBatch,
    plan: Pass,
    rules: Rules,
    keep_columns: Sequence[str] = (),
    images: ImageFeed | None = None,
) -> MicroBatch:
    """The pass's tensors, on the host. Without `images` it has no pixels, and is only counted."""
    samples = batch.samples_in([plan])
    if not samples:  # The filler has a target, so that its loss is finite, and it counts for 0.
        filler = filler_sample(IDLE_TOKENS, 0, 0, keep_columns)
        return MicroBatch(plan=plan, inputs=collate([filler], filler=IDLE_TOKENS), samples=[])
    if plan.past is None:
        shares = rules.share_prefixes and all(sample.can_share for sample in samples)
        samples = list(map(images.positioned, samples)) if images else samples
        inputs = collate(samples, share_prefixes=shares)
        inputs |= media_inputs(samples, inputs, images.decode) if images else {}
        return MicroBatch(plan=plan, inputs=inputs, samples=samples)
    pairs = list(zip(samples, plan.pieces, strict=True))
    pieces = [sample.piece(piece.start, piece.stop or len(sample)) for sample, piece in pairs]
    if isinstance(plan.past, OtherRanks):
        return MicroBatch(plan=plan, inputs=collate_pieces(pieces), samples=pieces)
    # In a row that came packed, a piece that begins with the second sample continues nothing.
    depths = [piece.start * (piece.start < sample.segment_lengths[0]) for sample, piece in pairs]
    inputs, previous = (collate_branches if plan.chunk is None else collate_chunk)(pieces, depths)
    return MicroBatch(plan=plan, inputs=inputs, samples=pieces, previous=previous)


def with_carries(micro_batches: list[MicroBatch]) -> list[MicroBatch]:
    """Link each pass to the chunks that it continues, and say when each chunk can be freed."""
    chunks: dict[int | None, Chunk] = {}
    last_use: dict[Chunk, int] = {}
    carries: dict[int, Carry] = {}
    for number, micro_batch in enumerate(micro_batches):
        plan = micro_batch.plan
        if not isinstance(plan.past, EarlierPasses) or plan.past == EarlierPasses(parent=None):
            continue
        parent, own = chunks.get(plan.past.parent), chunks.get(plan.chunk)
        is_replay = own is not None and own.will_replay
        if plan.chunk is not None and not is_replay:
            will_replay = plan.purpose is Purpose.PREVIEW
            own = chunks[plan.chunk] = Chunk(
                parent=parent, start=plan.pieces[0].start, will_replay=will_replay
            )
        assert micro_batch.previous is not None
        carries[number] = Carry(micro_batch.previous, parent, own, is_replay=is_replay)
        last_use |= dict.fromkeys([*carries[number].path, *filter(None, [own])], number)
    frees: dict[int, list[Chunk]] = {}
    for chunk, number in last_use.items():
        frees.setdefault(number, []).append(chunk)
    return [
        replace(micro_batch, remote=carries[n], frees=frees.get(n, ()))
        if n in carries
        else micro_batch
        for n, micro_batch in enumerate(micro_batches)
    ]


def with_key_exchange(micro_batch: MicroBatch, batch: GlobalBatch, ranks: Ranks) -> MicroBatch:
    """Link a pass to the other ranks' slices of its samples, if there are any."""
    plan, past = micro_batch.plan, micro_batch.plan.past
    if not isinstance(past, OtherRanks):
        return micro_batch

    def segments(examples: Sequence[int]) -> list[int]:
        """To attention, each side of a pair, and each segment of a packed row, is a sample."""
        samples = (sample for index in examples for sample in batch.fetch(index))
        return [length for sample in samples for length in sample.segment_lengths.tolist()]

    sliced = [index for own in past.owners for index in own]
    offsets = dict(zip(sliced, np.cumsum([0, *batch.lengths[sliced]]).tolist(), strict=False))
    origins = np.cumsum([0, *segments(sliced)])[:-1]

    def places(piece: Piece) -> list[range]:
        offset = offsets[piece.example] + sum(map(len, batch.fetch(piece.example)[: piece.side]))
        start, stop = offset + piece.start, offset + (piece.stop or 0)
        inside = origins[origins.searchsorted(start, "right") : origins.searchsorted(stop)]
        return [range(*ends) for ends in pairwise([start, *inside.tolist(), stop])]

    exchange = KeyExchange(
        ranks.exchange_group(),
        slices=[[run for piece in own for run in places(piece)] for own in past.slices],
        origins=origins,
        reported=tuple(len(segments(own)) for own in past.owners),
        whole=segments([index for index in plan.examples if index not in offsets]),
        filler=0 if plan.pieces else IDLE_TOKENS,
    )
    return replace(micro_batch, remote=exchange)
