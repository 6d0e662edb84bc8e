"""`context_parallel`: from the planner's rounds to the forwards that this rank runs."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
from torch import nn

from hf_attn.attention.mode import ForwardMode
from hf_attn.errors import InputError, UnsupportedError
from hf_attn.models.capabilities import Capabilities
from hf_attn.packing.sample import Sample
from hf_attn.packing.slice_collator import collate_slices, slice_of
from hf_attn.packing.slicing import Round, Span
from hf_attn.parallel.exchange import KeyExchange
from hf_attn.parallel.metadata import DPMetadata, Work
from hf_attn.parallel.ranks import Ranks, from_all
from hf_attn.training.batches import IDLE_TOKENS, Example, GlobalBatch, MicroBatch
from hf_attn.training.objective import Objective


def check_model(can: Capabilities) -> None:
    if can.why_not_slice:
        raise UnsupportedError(
            f"this model's samples cannot be cut over the ranks, as {can.why_not_slice}. Switch "
            "context_parallel off."
        )


def check_checkpointing(model: nn.Module) -> None:
    """A layer that is computed again exchanges its keys again, so all ranks must do so alike."""
    layers = tuple(
        name for name, x in model.named_modules() if vars(x).get("gradient_checkpointing")
    )
    if len(set(from_all(layers))) > 1:
        raise InputError(
            "context_parallel needs all ranks to checkpoint the same layers. Enable gradient "
            "checkpointing on every rank, or on none."
        )


def round_micro_batch(
    batch: GlobalBatch,
    forwards: Round,
    ranks: Ranks,
    objective: Objective,
    of_whole: Callable[[list[int]], MicroBatch],
) -> MicroBatch:
    """This rank's forward in a round. `of_whole` makes one of whole examples, or an idle one.

    A sliced example counts for the rank that has its first token. That rank gets its sums from
    `sequence_logprobs`, after those of its whole examples.
    """
    is_whole = [[x.stop - x.start == batch.lengths[x.sample] for x in spans] for spans in forwards]
    cut = [
        [span for span, whole in zip(spans, flags, strict=True) if not whole]
        for spans, flags in zip(forwards, is_whole, strict=True)
    ]
    whole = [span.sample for span in forwards[ranks.index] if span not in cut[ranks.index]]
    if not any(cut):
        return of_whole(whole)
    reported = [[span.sample for span in spans if not span.start] for spans in cut]
    place = {index: place for place, index in enumerate(x for own in reported for x in own)}
    cut = [sorted(spans, key=lambda span: (place[span.sample], span.start)) for spans in cut]
    exchange = _key_exchange(batch, cut, reported, whole, ranks)
    if not forwards[ranks.index]:
        return replace(of_whole([]), remote=exchange)
    spans = [Span(index, 0, batch.lengths[index]) for index in whole] + cut[ranks.index]
    slices = [x for span in spans for x in _slices(batch.fetch(span.sample), span)]
    indices = whole + reported[ranks.index]
    samples = [sample for index in indices for sample in batch.fetch(index)]
    targets = sum(piece.targets for piece in slices)
    return MicroBatch(
        inputs=collate_slices(slices),
        samples=samples,
        global_batch=batch,
        example_indices=indices,
        slices=slices,
        loss_count=objective.loss_count(len(samples), targets),
        remote=exchange,
    )


def _slices(example: Example, span: Span) -> list[Sample]:
    """The planner sees an example as one run of tokens, so a span may cover two samples."""
    slices, offset = [], 0
    for sample in example:
        start, stop = max(span.start - offset, 0), min(span.stop - offset, len(sample))
        if start < stop:
            slices.append(slice_of(sample, start, stop))
        offset += len(sample)
    return slices


def _key_exchange(
    batch: GlobalBatch, cut: Round, reported: list[list[int]], whole: list[int], ranks: Ranks
) -> KeyExchange:
    """To attention, each side of a pair, and each segment of a packed row, is a sample."""

    def segments(indices: list[int]) -> list[int]:
        samples = (sample for index in indices for sample in batch.fetch(index))
        return [length for sample in samples for length in sample.segment_lengths.tolist()]

    order = [index for own in reported for index in own]
    offsets = dict(zip(order, np.cumsum([0, *batch.lengths[order]]).tolist(), strict=False))
    origins = np.cumsum([0, *segments(order)])[:-1]
    starts, work = [], []
    for spans in cut:
        lengths = []
        for index, start, stop in spans:
            start, stop = offsets[index] + start, offsets[index] + stop
            inside = origins[origins.searchsorted(start, "right") : origins.searchsorted(stop)]
            for low, high in pairwise([start, *inside.tolist(), stop]):
                starts.append(low)
                lengths.append(high - low)
        work.append(Work(lengths, 0, 0, 0, 0, ForwardMode.EXTEND))
    return KeyExchange(
        DPMetadata(work, ranks.index, ranks.exchange_group()),
        starts=np.array(starts),
        origins=origins,
        reported=[len(segments(own)) for own in reported],
        whole=segments(whole),
        filler=0 if whole or cut[ranks.index] else IDLE_TOKENS,
    )
