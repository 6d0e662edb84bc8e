"""`Step`: this rank's share of one optimizer step, and how a global batch is divided into such."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import nn
from torch.distributed.fsdp import FSDPModule

from hf_attn.attention.mode import ForwardMode
from hf_attn.errors import InputError
from hf_attn.integration.forward_context import CONTEXT, ForwardContext
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.collator import ModelInputs, collate, filler_sample
from hf_attn.packing.planner import Budget, split_sorted_step, split_step
from hf_attn.packing.prefix_tree import PrefixTree, common_prefix, sort_by_prefix
from hf_attn.parallel.metadata import DPMetadata, Work, exchange
from hf_attn.parallel.ranks import Ranks
from hf_attn.training.batches import Example, GlobalBatch, MicroBatch, count_tokens
from hf_attn.training.meter import peak_memory
from hf_attn.training.objective import Objective


@dataclass(kw_only=True)
class Step:
    """This rank's forwards in one optimizer step. `metadata` says what all ranks hold."""

    metadata: DPMetadata
    _micro_batches: list[MicroBatch]
    _loss_count: int  # over all ranks
    _accelerator: Accelerator

    def accumulate(self, model: nn.Module) -> Iterator[tuple[ModelInputs, float]]:
        """Each batch, and the weight of its loss. Gradients are synchronised after the last.

        `model` is the one that is called, as `accelerator.prepare` returned it.
        """
        return ((batch.inputs, weight) for batch, weight in self._accumulate(model))

    def _accumulate(self, model: nn.Module) -> Iterator[tuple[MicroBatch, float]]:
        always = self._accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        for batch in self._micro_batches:
            sync = always or batch is self._micro_batches[-1]
            # The ranks' gradients are averaged, and we want their sum.
            weight = len(self.metadata.tokens) * batch.loss_count / self._loss_count
            with nullcontext() if sync else _unsynchronised(model, self._accelerator):
                yield self._on_device(batch), weight

    def _on_device(self, batch: MicroBatch) -> MicroBatch:
        device, context = self._accelerator.device, ForwardContext(dp_metadata=self.metadata)
        targets = (batch.inputs["labels"][0, 1:] != IGNORE_INDEX).nonzero().squeeze(1)
        # Only CUDA promises to have read the host's memory by the time that the call returns.
        inputs, targets = send_to_device(
            (batch.inputs, targets), device, non_blocking=device.type == "cuda"
        )
        context._know_targets(inputs["labels"], targets)
        return replace(batch, inputs={**inputs, "use_cache": False, CONTEXT: context})


@dataclass(kw_only=True)
class StepBuilder:
    """Divides each global batch over the ranks and their forwards, and collates this rank's."""

    accelerator: Accelerator
    ranks: Ranks
    budget: Budget
    objective: Objective
    share_prefixes: bool
    keep_columns: tuple[str, ...]
    sharded: bool  # by FSDP

    def build(self, batch: GlobalBatch, *, stop: bool = False) -> Step:
        """Every rank calls this. If one passes `stop`, all see it in the step's metadata."""
        batch = replace(batch, fetch=cache(batch.fetch))
        plan = plan_forwards(batch, self.budget, share_prefixes=self.share_prefixes)
        own = [self._micro_batch(batch, indices) for indices in plan[self.ranks.index]]
        samples = [sample for micro_batch in own for sample in micro_batch.samples]
        if self.sharded and any(sample.media for sample in samples):
            raise InputError(
                "under FSDP, ranks without an image would not join the vision tower's collectives. "
                "Train on images and videos with DDP."
            )
        busy = [micro_batch.inputs for micro_batch in own if micro_batch.samples]
        work = Work(
            lengths=[len(sample) for sample in samples],
            targets=sum(sample.targets for sample in samples),
            computed=sum(inputs["input_ids"].numel() for inputs in busy),
            cost=round(sum(cost_of(inputs, self.budget) for inputs in busy)),
            memory=peak_memory(self.accelerator.device.type),
            mode=ForwardMode.EXTEND if busy else ForwardMode.IDLE,
            stop=stop,
        )
        most = self.objective.samples_per_row * max(sum(map(len, rank)) for rank in plan)
        metadata = exchange(work, most, self.ranks, self.accelerator.device)
        count = self.objective.loss_count(sum(metadata.samples), sum(metadata.targets))
        return Step(
            metadata=metadata, _micro_batches=own, _loss_count=count, _accelerator=self.accelerator
        )

    def _micro_batch(self, batch: GlobalBatch, indices: list[int]) -> MicroBatch:
        samples = [sample for index in indices for sample in batch.fetch(index)]
        if samples:
            inputs = collate(samples, share_prefixes=self.share_prefixes)
        else:  # An idle forward has a target, so that its loss is finite, and a weight of 0.
            inputs = collate([filler_sample(2, 0, 0, self.keep_columns)], filler=2)
        count = self.objective.loss_count(len(samples), sum(sample.targets for sample in samples))
        return MicroBatch(
            inputs=inputs,
            samples=samples,
            global_batch=batch,
            example_indices=indices,
            loss_count=count,
        )


def plan_forwards(
    batch: GlobalBatch, budget: Budget, *, share_prefixes: bool
) -> list[list[list[int]]]:
    """The indices of the examples in each forward of each rank."""
    if not share_prefixes:
        return split_step(batch.lengths, budget)
    examples = [batch.fetch(index) for index in range(len(batch.lengths))]
    order, shared = sort_by_prefix([example[0].ids for example in examples])
    lengths = np.array([_distinct_tokens(examples[index]) for index in order])
    plan = split_sorted_step(lengths, shared, budget)
    return [[order[run].tolist() if run else [] for run in rank] for rank in plan]


def cost_of(inputs: ModelInputs, budget: Budget) -> float:
    """A forward's cost to the planner. A shared token counts for the first sample that has it."""
    if not isinstance(tree := inputs["position_ids"], PrefixTree):
        return float(budget.cost(np.array(inputs["seq_info"].lengths)).sum())
    return float((budget.cost(tree.kv_lengths) - budget.cost(tree.kv_lengths - tree.lengths)).sum())


def _distinct_tokens(example: Example) -> int:
    return count_tokens(example) - sum(common_prefix(example[0].ids, x.ids) for x in example[1:])


@contextmanager
def _unsynchronised(model: nn.Module, accelerator: Accelerator) -> Iterator[None]:
    # accelerate does not know of a model that transformers has sharded.
    sharded = next((module for module in model.modules() if isinstance(module, FSDPModule)), None)
    accelerator.sync_gradients = False
    try:
        if sharded is not None:
            sharded.set_requires_gradient_sync(False)
        with accelerator.no_sync(model) if sharded is None else nullcontext():
            yield
    finally:
        accelerator.sync_gradients = True
        if sharded is not None:
            sharded.set_requires_gradient_sync(True)
