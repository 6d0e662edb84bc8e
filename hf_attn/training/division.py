"""How a step's examples are divided over the ranks and their forwards. All ranks plan alike."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import nn

from hf_attn.attention.boundaries import Bools, Ints
from hf_attn.integration.state import patch_options
from hf_attn.models.capabilities import capabilities, has_stock_loss
from hf_attn.models.parts import model_parts
from hf_attn.packing.carrying import ForwardGroup, plan_carry
from hf_attn.packing.planner import Budget, split_sorted_step, split_step
from hf_attn.packing.prefix_tree import common_prefix, sort_by_prefix
from hf_attn.packing.sample import Sample
from hf_attn.packing.slicing import Round, slice_step
from hf_attn.patches.loss import has_known_forward
from hf_attn.training.batches import Example, GlobalBatch, count_targets, count_tokens
from hf_attn.training.objective import Objective, TokenLoss

WORTH_SHARING = 1 / 8  # of its tokens. Slicing, which shares none, leaves such an example alone.


class StepPlan(NamedTuple):
    rounds: list[Round]  # forwards that all ranks run together, since examples are cut over them
    groups: list[list[ForwardGroup]]  # each rank's other forwards

    def most_pieces(self) -> int:
        """At least as many examples and slices as any one rank has."""
        whole = max(sum(len(x) for group in own for x in group.forwards) for own in self.groups)
        return whole + sum(max(map(len, forwards)) for forwards in self.rounds)


@dataclass(kw_only=True)
class Division:
    """The ways in which a step may be divided. None of them changes its result.

    Attributes:
        carry: A prefix may be computed in another forward than its samples' other tokens. That
            takes a loss that sums over tokens, and one call of the model for each batch.
        all_logits: Every sample gets its logits in one piece, and so for each copy of a prefix.
        costly_copies: Each copy of a shared token takes memory anyway, and not only each target.
    """

    budget: Budget
    share_prefixes: bool
    context_parallel: bool = False
    carry: bool = False
    all_logits: bool = False
    costly_copies: bool = False

    def plan(self, batch: GlobalBatch) -> StepPlan:
        indices, rounds = np.arange(len(batch.lengths)), []
        if self.context_parallel and not self.all_logits:
            free = self._free_to_slice(batch)
            if rounds := self._rounds(batch, indices[free]):
                indices = indices[~free]
        if not len(indices):
            return StepPlan(rounds, [[] for _ in range(self.budget.ranks)])
        if self.shares(sample for index in indices.tolist() for sample in batch.fetch(index)):
            return StepPlan(rounds, self._shared(batch, indices))
        forwards = split_step(batch.lengths[indices], self.budget)
        return StepPlan(
            rounds, [_ungrouped([indices[x].tolist() for x in own]) for own in forwards]
        )

    def shares(self, samples: Iterable[Sample]) -> bool:
        """Whether these share their prefixes. Token ids do not tell images apart."""
        return self.share_prefixes and all(sample.is_text for sample in samples)

    def _free_to_slice(self, batch: GlobalBatch) -> Bools:
        """For each example, whether it is too long for a forward, or has little to share."""
        if not self.share_prefixes:
            return np.ones(len(batch.lengths), bool)
        order, distinct, shared = _sorted(batch, np.arange(len(batch.lengths)))
        alone = distinct - np.maximum(shared, np.append(shared[1:], 0))
        free = alone > (1 - WORTH_SHARING) * batch.lengths[order]
        free |= distinct > self.budget.max_tokens
        return np.isin(np.arange(len(order)), order[free])

    def _rounds(self, batch: GlobalBatch, indices: Ints) -> list[Round]:
        rounds = slice_step(batch.lengths[indices], self.budget) if len(indices) else None
        return [
            [[x._replace(sample=int(indices[x.sample])) for x in spans] for spans in forwards]
            for forwards in rounds or []
        ]

    def _shared(self, batch: GlobalBatch, indices: Ints) -> list[list[ForwardGroup]]:
        order, lengths, shared = _sorted(batch, indices)
        count = count_tokens if self.all_logits or self.costly_copies else count_targets
        copies = np.array([count(batch.fetch(index)) for index in order.tolist()])
        samples = (sample for index in order.tolist() for sample in batch.fetch(index))
        is_text = all(len(sample.positions) == 1 and not sample.media for sample in samples)
        carry = self.carry and is_text and not self.all_logits
        plan = [
            plan_carry(runs, lengths, shared, copies, self.budget.max_tokens)
            if carry
            else _ungrouped(runs)
            for runs in split_sorted_step(lengths, shared, self.budget, copies)
        ]
        return [[_renumbered(group, order.tolist()) for group in groups] for groups in plan]


def can_carry(model: nn.Module, objective: Objective) -> bool:
    """For a trainer, which calls the model once a batch.

    A pair's loss is no sum over tokens, and a loss that someone gave the model may not be either.
    """
    root = model_parts(model)[0]
    by_token = isinstance(objective, TokenLoss) or (
        has_known_forward(root) and has_stock_loss(root)
    )
    return by_token and objective.samples_per_row == 1 and not capabilities(model).why_not_slice


def has_costly_copies(model: nn.Module) -> bool:
    """An unfused loss computes logits for each copy, and attention's dropout keeps its keys."""
    decoder = model_parts(model)[1]
    options = patch_options(decoder)
    unfused = capabilities(model).why_not_fuse_loss or (options and not options.fused_loss)
    rates = (getattr(decoder.config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
    return bool(unfused) or any(rates)


def _sorted(batch: GlobalBatch, indices: Ints) -> tuple[Ints, Ints, Ints]:
    """The indices with like examples side by side, their distinct tokens, and what each shares."""
    examples = [batch.fetch(index) for index in indices.tolist()]
    order, shared = sort_by_prefix([_beginning(example[0]) for example in examples])
    return indices[order], np.array([_distinct_tokens(examples[x]) for x in order]), shared


def _beginning(sample: Sample) -> Ints:
    """What another sample must match to share a token: its id and its position, in one number."""
    first = slice(sample.segment_lengths[0])
    return (sample.positions[0, first] << 32) + sample.ids[first]


def _distinct_tokens(example: Example) -> int:
    repeated = (common_prefix(_beginning(a), _beginning(b)) for a, b in pairwise(example))
    return count_tokens(example) - sum(repeated)


def _ungrouped(forwards: list[list[int]]) -> list[ForwardGroup]:
    return [ForwardGroup(forwards=[indices], carried={}) for indices in forwards if indices]


def _renumbered(group: ForwardGroup, indices: list[int]) -> ForwardGroup:
    return ForwardGroup(
        forwards=[[indices[place] for place in forward] for forward in group.forwards],
        carried={indices[place]: tokens for place, tokens in group.carried.items()},
    )
