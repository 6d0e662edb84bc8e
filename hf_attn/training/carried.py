"""Prefix trees larger than a forward: from the planner's trunks to this rank's forwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn

from hf_attn.attention.seq_info import SeqInfo
from hf_attn.integration.forward_context import CONTEXT
from hf_attn.packing.carrying import ForwardGroup
from hf_attn.packing.collator import ModelInputs
from hf_attn.packing.prefix_tree import PrefixTree
from hf_attn.packing.sample import Sample
from hf_attn.packing.slice_collator import collate_slices, slice_of
from hf_attn.parallel.carry import Branches, Trunk
from hf_attn.training.batches import GlobalBatch, MicroBatch


def carried_micro_batches(
    batch: GlobalBatch,
    plan: list[list[ForwardGroup]],
    rank: int,
    of_whole: Callable[[list[int]], MicroBatch],
) -> list[MicroBatch]:
    """This rank's forwards, from every rank's groups. `of_whole` makes one without a trunk.

    DDP and FSDP need the same calls of the model on all ranks. So a rank idles through the others'
    forwards, and through their previews too.
    """
    own: list[MicroBatch] = []
    for group in plan[rank]:
        own += with_trunk(batch, group) if group.carried else map(of_whole, group.forwards)
    count, previews = 0, set()
    for groups in plan:
        forwards = 0
        for group in groups:
            if group.carried:
                previews.add(forwards)
            forwards += len(group.forwards) + bool(group.carried)
        count = max(count, forwards)
    own += [of_whole([]) for _ in range(count - len(own))]
    return [
        replace(x, preview=x.preview or of_whole([])) if number in previews else x
        for number, x in enumerate(own)
    ]


@contextmanager
def carrying(batch: MicroBatch, model: nn.Module, accelerator: Accelerator) -> Iterator[None]:
    """Around a forward and its backward. `batch` is on the device."""
    if (preview := batch.preview) is not None:
        trunk = preview.remote
        names = ("input_ids", "position_ids", "seq_info", "use_cache", CONTEXT)
        inputs = {name: preview.inputs[name] for name in names}
        recording = trunk.previewing(model) if isinstance(trunk, Trunk) else nullcontext()
        with recording, torch.no_grad(), accelerator.autocast():
            model(**inputs, logits_to_keep=1)
    trunk, device_type = batch.remote, accelerator.device.type
    with trunk.replaying(device_type) if isinstance(trunk, Trunk) else nullcontext():
        yield


def with_trunk(batch: GlobalBatch, group: ForwardGroup) -> list[MicroBatch]:
    """The forwards of the branches, and last the trunk's, which the first of them previews."""
    # Each copy of a prefix has its own targets. Of those with none, one stands for its twins.
    prefixes: list[Sample] = []
    twins: dict[bytes, int] = {}
    number_of: dict[int, int] = {}
    for index, cut in group.carried.items():
        prefix = slice_of(batch.fetch(index)[0], 0, cut)
        key = prefix.ids.tobytes() + prefix.positions.tobytes()
        if prefix.targets or key not in twins:
            twins[key] = len(prefixes)
            prefixes.append(prefix)
        number_of[index] = twins[key]
    trunk, inputs = Trunk(), collate_slices(prefixes, share_prefixes=True)
    tree: PrefixTree = inputs["position_ids"]
    last_tokens = tree.path[tree.sample_lengths.cumsum() - 1]

    forwards = []
    for indices in group.forwards:
        samples = [batch.fetch(index)[0] for index in indices]
        cuts = [group.carried.get(index, 0) for index in indices]
        slices = [slice_of(x, cut, len(x)) for x, cut in zip(samples, cuts, strict=True)]
        roots = [last_tokens[number_of[x]] if x in number_of else -1 for x in indices]
        own, seq_info = _collate_branches(slices, roots, tree)
        branches = Branches(trunk, seq_info)
        forwards.append(_micro_batch(batch, indices, slices, own, branches))
    last = _micro_batch(batch, [], prefixes, inputs, trunk)
    return [replace(forwards[0], preview=last), *forwards[1:], last]


def _collate_branches(
    slices: list[Sample], roots: list[int], trunk: PrefixTree
) -> tuple[ModelInputs, SeqInfo]:
    """Slices as a prefix tree, and that tree joined to the trunk, whose `roots` they follow."""
    inputs = collate_slices(slices)
    ids, lengths = inputs["input_ids"][0].numpy().copy(), np.array(inputs["seq_info"].lengths)
    # A packed row's later segments start anew.
    counts = np.array([len(piece.segment_lengths) for piece in slices])
    segment_roots = np.full(len(lengths), -1)
    segment_roots[counts.cumsum() - counts] = roots
    # Slices that look alike are the same only if they leave the trunk at the same token.
    starts = lengths.cumsum() - lengths
    ids[starts] = np.unique(segment_roots * 2**32 + ids[starts], return_inverse=True)[1]
    tree = PrefixTree(ids, inputs["position_ids"][0].numpy(), lengths)
    inputs |= {"input_ids": inputs["input_ids"][:, tree.source], "position_ids": tree}
    first_tokens = tree.source[tree.lengths.cumsum() - tree.lengths]
    in_trunk = segment_roots[starts.searchsorted(first_tokens, side="right") - 1]
    parents = np.where(tree.parents < 0, in_trunk, tree.parents + len(trunk.source))
    return inputs, SeqInfo._of_tree(
        np.concatenate([0 * trunk.lengths, tree.lengths]),
        np.concatenate([trunk.lengths, tree.lengths]),
        np.concatenate([trunk.parents, parents]),
    )


def _micro_batch(
    batch: GlobalBatch,
    indices: list[int],
    slices: list[Sample],
    inputs: ModelInputs,
    remote: Trunk | Branches,
) -> MicroBatch:
    return MicroBatch(
        inputs=inputs,
        samples=[batch.fetch(index)[0] for index in indices],
        global_batch=batch,
        example_indices=indices,
        loss_count=sum(piece.targets for piece in slices),
        remote=remote,
    )
