"""`plan_step`: an optimizer step as a list of passes for each rank."""

from collections import deque
from dataclasses import replace
from itertools import count

import numpy as np

from hf_attn.attention.boundaries import Bools, Ints
from hf_attn.planning.cost import Budget
from hf_attn.planning.long_samples import Round, Span, slice_step
from hf_attn.planning.packs import split_step
from hf_attn.planning.passes import (
    GlobalBatch,
    OtherRanks,
    Pass,
    Piece,
    Purpose,
    Rules,
    StepPlan,
    pack_of,
)
from hf_attn.planning.trees import Forest, plan_long_example, plan_trees

WORTH_SHARING = 1 / 8  # An example that shares this much of itself is not cut over the ranks.


def plan_step(batch: GlobalBatch, budget: Budget, rules: Rules) -> StepPlan:
    """Every rank's passes, in the order in which they run.

    All ranks get equally many, with the same purposes in the same order, as FSDP needs.

    >>> batch = GlobalBatch(lengths=np.array([5, 4, 3, 6]), fetch=None)
    >>> plan = plan_step(batch, Budget(ranks=2, max_tokens=8), Rules())
    >>> [[one.examples for one in passes] for passes in plan]
    [[(3,), (2,)], [(0,), (1,)]]
    """
    indices = np.arange(len(batch.lengths))
    plan: StepPlan = [[] for _ in range(budget.ranks)]
    if rules.context_parallel:
        may_cut = _may_cut_over_ranks(batch, budget, rules)
        if rounds := _plan_slices(batch, indices[may_cut], budget, rules):
            plan, indices = rounds, indices[~may_cut]
    if len(indices):
        samples = (sample for index in indices.tolist() for sample in batch.fetch(index))
        shares = rules.share_prefixes and all(sample.can_share for sample in samples)
        plan = _joined(plan, (plan_trees if shares else _plan_packs)(batch, indices, budget, rules))
    loss = _with_idle_passes(plan if rules.backward else _forward_only(plan, Purpose.LOSS))
    if rules.reference:
        return _joined(_with_idle_passes(_forward_only(plan, Purpose.REFERENCE)), loss)
    if rules.router_loss:  # A loss pass that runs first counts for itself, before its backward.
        later = [passes[1:] for passes in plan] if loss[0][0].purpose is Purpose.LOSS else plan
        return _joined(_with_idle_passes(_forward_only(later, Purpose.ROUTING)), loss)
    return loss


def _plan_packs(batch: GlobalBatch, indices: Ints, budget: Budget, rules: Rules) -> StepPlan:
    """Without sharing. An example that is too long has a forward to itself, or is cut."""
    chunk_numbers = count()

    def passes(examples: list[int]) -> list[Pass]:
        if rules.chunk_samples and batch.lengths[examples[0]] > budget.max_tokens:
            return plan_long_example(batch, examples[0], budget.max_tokens, chunk_numbers)
        return [pack_of(examples, rules.sides)]

    images = np.zeros(len(indices))
    for place, index in enumerate(indices.tolist() if budget.tower else ()):
        images[place] = budget.cost_of_images(x for side in batch.fetch(index) for x in side.images)
    return [
        [one for forward in forwards if forward for one in passes(indices[forward].tolist())]
        for forwards in split_step(batch.lengths[indices], budget, images)
    ]


def _may_cut_over_ranks(batch: GlobalBatch, budget: Budget, rules: Rules) -> Bools:
    """Slices share nothing, so an example with much to share stays whole unless it is too long."""
    may_cut = np.ones(len(batch.lengths), bool)
    if rules.share_prefixes:
        forest = Forest(batch, np.arange(len(may_cut)), rules)
        unshared = forest.lengths - np.maximum(forest.shared, np.append(forest.shared[1:], 0))
        shares_little = unshared > (1 - WORTH_SHARING) * batch.lengths[forest.indices]
        may_cut[forest.indices] = shares_little | (forest.lengths > budget.max_tokens)
    return may_cut


def _plan_slices(batch: GlobalBatch, indices: Ints, budget: Budget, rules: Rules) -> StepPlan:
    """Empty if no example is worth cutting over the ranks."""
    rounds = slice_step(batch.lengths[indices], budget) if len(indices) else None
    passes = [_round_passes(batch, indices, spans, rules) for spans in rounds or ()]
    return [list(of_rank) for of_rank in zip(*passes, strict=True)]


def _round_passes(batch: GlobalBatch, indices: Ints, forwards: Round, rules: Rules) -> list[Pass]:
    """Each rank's pass in one round. A cut example counts for the rank with its first token."""
    whole: list[list[int]] = [[] for _ in forwards]
    cut: list[list[Span]] = [[] for _ in forwards]
    for rank, spans in enumerate(forwards):
        for span in spans:
            span = span._replace(sample=int(indices[span.sample]))
            if span.stop - span.start == batch.lengths[span.sample]:
                whole[rank].append(span.sample)
            else:
                cut[rank].append(span)
    packs = [pack_of(examples, rules.sides) for examples in whole]
    if not any(cut):
        return packs
    owners = tuple(tuple(span.sample for span in spans if not span.start) for spans in cut)
    place = {index: place for place, index in enumerate(x for own in owners for x in own)}
    in_order = (sorted(spans, key=lambda x: (place[x.sample], x.start)) for spans in cut)
    slices = tuple(tuple(x for span in spans for x in _pieces(batch, span)) for spans in in_order)
    past = OtherRanks(slices=slices, owners=owners)
    return [
        Pass(pieces=pack.pieces + own, examples=pack.examples + owned, past=past)
        for pack, own, owned in zip(packs, slices, owners, strict=True)
    ]


def _pieces(batch: GlobalBatch, span: Span) -> list[Piece]:
    """A span counts an example's sides as one run of tokens, so it may reach into both."""
    pieces, offset = [], 0
    for side, sample in enumerate(batch.fetch(span.sample)):
        start, stop = max(span.start - offset, 0), min(span.stop - offset, len(sample))
        if start < stop:
            pieces.append(Piece(span.sample, side, start, stop))
        offset += len(sample)
    return pieces


def _forward_only(plan: StepPlan, purpose: Purpose) -> StepPlan:
    """Without a backward, a chunk runs once: in the place of its preview."""
    return [
        [
            replace(one, purpose=purpose)
            for one in passes
            if one.chunk is None or one.purpose is Purpose.PREVIEW
        ]
        for passes in plan
    ]


def _with_idle_passes(plan: StepPlan) -> StepPlan:
    """The same passes, with an idle one wherever a rank must wait for the others."""
    queues = [deque(passes) for passes in plan]
    result: StepPlan = [[] for _ in plan]
    while purposes := {queue[0].purpose for queue in queues if queue}:
        purpose = Purpose.PREVIEW if Purpose.PREVIEW in purposes else purposes.pop()
        for queue, passes in zip(queues, result, strict=True):
            is_due = queue and queue[0].purpose is purpose
            passes.append(queue.popleft() if is_due else Pass(purpose=purpose))
    return result


def _joined(first: StepPlan, second: StepPlan) -> StepPlan:
    return [before + after for before, after in zip(first, second, strict=True)]
