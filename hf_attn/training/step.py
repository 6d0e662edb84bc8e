"""`Step`: this rank's passes in one optimizer step, and the loop that runs them."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import nn

from hf_attn.packing.collator import ModelInputs
from hf_attn.parallel.carry import Carry
from hf_attn.parallel.gradients import synchronising
from hf_attn.parallel.metadata import DPMetadata, Work
from hf_attn.planning.passes import GlobalBatch, Purpose
from hf_attn.training.expert_parallel import ExpertLoad
from hf_attn.training.micro_batch import MicroBatch
from hf_attn.training.objectives.base import Objective, targets_or_one
from hf_attn.training.router_loss import RouterLoss


@dataclass(kw_only=True)
class Step:
    """This rank's share of one optimizer step. Only `metadata` and `accumulate` are public.

    Attributes:
        metadata: What all ranks hold.
        work: The same, with what the logs need besides.
        batch: The step's examples.
        running: The micro-batch that runs now, or ran last.
        router_loss, expert_load: What a mixture of experts needs, or None.
    """

    metadata: DPMetadata
    work: list[Work]
    batch: GlobalBatch
    micro_batches: list[MicroBatch]
    objective: Objective
    accelerator: Accelerator
    running: MicroBatch
    router_loss: RouterLoss | None
    expert_load: ExpertLoad | None

    @property
    def stop_requested(self) -> bool:
        """Whether any rank has asked to stop after this step."""
        return any(own.stop_requested for own in self.work)

    @property
    def loss_count(self) -> int:
        """How many targets, or pairs, the step's loss is a mean over, on all ranks."""
        return self.objective.loss_count(len(self.batch.lengths), sum(self.metadata.targets))

    @property
    def loss_scale(self) -> float:
        """The factor for a sum of losses. It undoes the averaging of the ranks' gradients."""
        return len(self.work) / self.loss_count

    def accumulate(self, model: nn.Module) -> Iterator[tuple[ModelInputs, float]]:
        """Each batch, and the weight of its mean loss. Gradients are synchronised after the last.

        `model` is the one that is called, as `accelerator.prepare` returned it.
        """
        for batch in self.loss_passes(model):
            count = self.objective.loss_count(len(batch.plan.examples), targets_or_one(batch))
            yield batch.inputs, self.loss_scale * count

    def loss_passes(self, model: nn.Module) -> Generator[MicroBatch, None, None]:
        """Run the previews, and yield each other pass for the caller's forward and backward."""
        device = self.accelerator.device
        with self.objective.in_step(model, self.batch):
            for on_host in self.micro_batches:
                self.running, batch = on_host, on_host.on_device(device, self.metadata)
                with ExitStack() as around:
                    if self.router_loss is not None:
                        around.enter_context(self.router_loss.running(batch))
                    if self.expert_load is not None:
                        around.enter_context(self.expert_load.counting(batch))
                    if isinstance(batch.remote, Carry):
                        around.enter_context(batch.remote.running(model, device.type))
                    if batch.plan.purpose is not Purpose.LOSS:
                        with torch.no_grad(), self.accelerator.autocast():
                            self.objective.preview(model, batch)
                    elif torch.is_grad_enabled():
                        is_last = on_host is self.micro_batches[-1]
                        with synchronising(model, self.accelerator, is_last=is_last):
                            yield batch
                    else:
                        yield batch
                for chunk in batch.frees:
                    chunk.saved.clear()
        if self.expert_load is not None:
            self.expert_load.gather(self.metadata, device)
