"""Stopping a run at a NaN or an infinity, before it reaches the weights or a checkpoint."""

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hf_attn.parallel.ranks import from_all
from hf_attn.training.batches import MicroBatch
from hf_attn.training.rows import listed

NAMED_ROWS = 32
LOWEST_SCALE = 2.0**-8  # Gradients that overflow fp16 even at this loss scale will never fit it.
ADVICE = "Lower learning_rate, use bf16 in place of fp16, or look at the data."


class NonFiniteError(FloatingPointError):
    """A step's loss, gradient or updated weights held a NaN or an infinity, on some rank."""


def check_step(
    number: int,
    losses: list[tuple[MicroBatch, Tensor]],
    gradient_norm: Tensor,
    accelerator: Accelerator,
) -> None:
    """Every rank calls this before the update. It is the step's only wait for the device."""
    if isinstance(gradient_norm, DTensor):
        gradient_norm = gradient_norm.full_tensor()
    means = torch.stack([mean for _, mean in losses])
    flags = torch.stack([means.sum(), gradient_norm.to(means)]).isfinite().logical_not().float()
    bad_loss, bad_gradient = accelerator.reduce(flags, "sum").tolist()
    if not bad_loss and not bad_gradient:
        return
    scaler = accelerator.scaler
    if not bad_loss and scaler is not None and scaler.get_scale() > LOWEST_SCALE:
        return  # The scaler skips this step, and lowers its scale.
    own = [
        sample.where
        for (batch, _), finite in zip(losses, means.isfinite().tolist(), strict=True)
        if not (bad_loss and finite)
        for sample in batch.samples
    ]
    rows = list(dict.fromkeys(row for rank in from_all(own) for row in rank))
    raise NonFiniteError(
        f"the {'loss' if bad_loss else 'gradient'} of step {number} is NaN or infinite, so "
        f"training stopped before its update. It comes from: {listed(rows, NAMED_ROWS)}. {ADVICE}"
    )


def check_weights(number: int, model: nn.Module, accelerator: Accelerator) -> None:
    """Every rank calls this before weights are saved. A finite gradient can still overflow them."""
    bad = torch.zeros((), device=accelerator.device)
    for weight in model.parameters():
        if weight.requires_grad:
            local = weight.to_local() if isinstance(weight, DTensor) else weight
            bad += local.isfinite().all().logical_not().to(bad)
    if accelerator.reduce(bad, "sum").item():
        raise NonFiniteError(
            f"the update of step {number} made weights NaN or infinite, so training stopped "
            f"without saving them. {ADVICE}"
        )
