"""`Step`: this rank's share of one optimizer step, and how a global batch is divided into such."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial

from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from hf_attn.attention.mode import ForwardMode
from hf_attn.integration.layout import CONTEXT, ForwardRequest, KnownTargets
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.collator import ModelInputs, collate, filler_sample
from hf_attn.packing.planner import Budget, Costs
from hf_attn.packing.prefix_tree import PrefixTree
from hf_attn.packing.slicing import round_costs
from hf_attn.parallel.metadata import DPMetadata, Work, exchange
from hf_attn.parallel.ranks import Ranks
from hf_attn.training.batches import IDLE_TOKENS, GlobalBatch, MicroBatch
from hf_attn.training.carried import carried_micro_batches, carrying, with_trunk
from hf_attn.training.division import Division
from hf_attn.training.idle_tower import with_idle_calls
from hf_attn.training.meter import peak_memory
from hf_attn.training.objective import Objective
from hf_attn.training.sliced import round_micro_batch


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
            with (
                nullcontext() if sync else _unsynchronised(model, self._accelerator),
                carrying(on_device := self._on_device(batch), model, self._accelerator),
            ):
                yield on_device, weight

    def _on_device(self, batch: MicroBatch) -> MicroBatch:
        device = self._accelerator.device
        targets = (batch.inputs["labels"][0, 1:] != IGNORE_INDEX).nonzero().squeeze(1)
        # Only CUDA promises to have read the host's memory by the time that the call returns.
        inputs, targets = send_to_device(
            (batch.inputs, targets), device, non_blocking=device.type == "cuda"
        )
        context = ForwardRequest(
            dp_metadata=self.metadata,
            remote=batch.remote,
            idle_tower=batch.idle_tower,
            targets=KnownTargets(inputs.get("shift_labels", inputs["labels"]), targets),
        )
        inputs = {**inputs, "use_cache": False, CONTEXT: context}
        return replace(
            batch, inputs=inputs, preview=batch.preview and self._on_device(batch.preview)
        )


@dataclass(kw_only=True)
class StepBuilder:
    """Divides each global batch over the ranks and their forwards, and collates this rank's."""

    accelerator: Accelerator
    ranks: Ranks
    division: Division
    objective: Objective
    keep_columns: tuple[str, ...]
    sharded_tower: PreTrainedModel | None  # the vision tower, if FSDP shards the model

    def build(self, batch: GlobalBatch, *, stop: bool = False) -> Step:
        """Every rank calls this. If one passes `stop`, all see it in the step's metadata."""
        batch = replace(batch, fetch=cache(batch.fetch))
        plan, of_whole = self.division.plan(batch), partial(self._micro_batch, batch)
        own = [
            round_micro_batch(batch, x, self.ranks, self.objective, of_whole) for x in plan.rounds
        ]
        own += carried_micro_batches(batch, plan.groups, self.ranks.index, of_whole)
        pieces = [piece for micro_batch in own for piece in micro_batch.pieces]
        if self.sharded_tower is not None:
            own = with_idle_calls(own, self.sharded_tower, self.accelerator.device)
        busy = [x.inputs for x in own if not x.inputs["seq_info"]._filler]
        work = Work(
            lengths=[len(piece) for piece in pieces],
            samples=sum(len(micro_batch.samples) for micro_batch in own),
            targets=sum(piece.targets for piece in pieces),
            computed=sum(inputs["input_ids"].numel() for inputs in busy),
            cost=round(sum(cost_of(inputs, self.division.budget) for inputs in busy)),
            memory=peak_memory(self.accelerator.device.type),
            mode=ForwardMode.EXTEND if busy else ForwardMode.IDLE,
            stop=stop,
        )
        most = self.objective.samples_per_row * plan.most_pieces()
        metadata = exchange(work, most, self.ranks, self.accelerator.device)
        count = self.objective.loss_count(sum(metadata.samples), sum(metadata.targets))
        return Step(
            metadata=metadata, _micro_batches=own, _loss_count=count, _accelerator=self.accelerator
        )

    def _micro_batch(self, batch: GlobalBatch, indices: list[int]) -> MicroBatch:
        samples = [sample for index in indices for sample in batch.fetch(index)]
        if samples:
            inputs = collate(samples, share_prefixes=self.division.shares(samples))
        else:  # An idle forward has a target, so that its loss is finite, and a weight of 0.
            inputs = collate(
                [filler_sample(IDLE_TOKENS, 0, 0, self.keep_columns)], filler=IDLE_TOKENS
            )
        count = self.objective.loss_count(len(samples), sum(sample.targets for sample in samples))
        return MicroBatch(
            inputs=inputs,
            samples=samples,
            global_batch=batch,
            example_indices=indices,
            loss_count=count,
        )


def forecast(batch: GlobalBatch, division: Division) -> tuple[Costs, int]:
    """What a step would cost each rank, and the tokens that all of them would compute."""
    batch = replace(batch, fetch=cache(batch.fetch))
    plan = division.plan(batch)
    costs = round_costs(plan.rounds, division.budget).sum(axis=0)
    computed = sum(x.stop - x.start for forwards in plan.rounds for own in forwards for x in own)
    for rank, groups in enumerate(plan.groups):
        for group in groups:
            if group.carried:
                forwards = [micro_batch.inputs for micro_batch in with_trunk(batch, group)]
            else:
                samples = [sample for index in group.forwards[0] for sample in batch.fetch(index)]
                forwards = [collate(samples, share_prefixes=division.shares(samples))]
            costs[rank] += sum(cost_of(inputs, division.budget) for inputs in forwards)
            computed += sum(inputs["input_ids"].numel() for inputs in forwards)
    return costs, computed


def cost_of(inputs: ModelInputs, budget: Budget) -> float:
    """A forward's cost to the planner. Each token that it computes attends to those before it."""
    given = inputs["position_ids"]
    if isinstance(given, PrefixTree):
        positions = given.positions[given.source]
    else:
        positions = given[0].flatten().numpy()
    return float((budget.cost(positions + 1) - budget.cost(positions)).sum())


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
