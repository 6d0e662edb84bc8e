"""Stopping a run at a NaN or an infinity, before it reaches the weights or a checkpoint."""

from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hf_attn.parallel.ranks import from_all
from hf_attn.training.dataset import Place
from hf_attn.training.rows import list_rows

NAMED_ROWS = 32
MOST_UNCHECKED = 50  # steps, and so the most that a failed run can waste
LOWEST_SCALE = 2.0**-8  # Gradients that overflow fp16 even at this loss scale will never fit it.
ADVICE = "Lower learning_rate, use bf16 in place of fp16, or look at the data."


class NonFiniteError(FloatingPointError):
    """A step's loss, gradient or updated weights held a NaN or an infinity, on some rank."""


class Progress(NamedTuple):
    """Where a run stood before a step's update, apart from its weights and the optimizer's."""

    global_step: int
    epoch: float
    place: Place
    schedule: dict[str, Any]
    rates: list[float]


class PassLoss(NamedTuple):
    """The names of a pass's rows, and its loss."""

    rows: list[str]
    loss: Tensor


class NonFiniteStep(NonFiniteError):
    """A step was refused. The weights are still those of `before`."""

    before: Progress


class FiniteGuard:
    """Keeps a bad step, and all after it, from updating the weights.

    A fused optimizer can skip its update on a flag that stays on the device. The host then looks
    only when it has to wait anyway. In every other case it looks before each update.
    """

    def __init__(self, accelerator: Accelerator, optimizer: torch.optim.Optimizer) -> None:
        self.accelerator, self.optimizer = accelerator, getattr(optimizer, "optimizer", optimizer)
        self.deferred = (
            getattr(self.optimizer, "_step_supports_amp_scaling", False)
            and accelerator.device.type in ("cpu", "cuda")
            and accelerator.scaler is None
            and accelerator.distributed_type == DistributedType.NO
        )
        self.unchecked: list[tuple[Tensor, list[PassLoss], Progress]] = []

    def before_update(
        self, loss: Tensor, gradient_norm: Tensor, passes: list[PassLoss], progress: Progress
    ) -> None:
        """Every rank calls this."""
        if isinstance(gradient_norm, DTensor):
            gradient_norm = gradient_norm.full_tensor()
        values = torch.stack([loss, gradient_norm.to(loss)])
        flags = self.accelerator.reduce(values.isfinite().logical_not().float(), "sum")
        self.unchecked.append((flags, passes, progress))
        if self.deferred and len(self.unchecked) < MOST_UNCHECKED:
            earlier = vars(self.optimizer).get("found_inf", flags[0])
            vars(self.optimizer)["found_inf"] = torch.maximum(earlier, flags.max())
        else:
            self.check()

    def check(self) -> None:
        """Wait for the device, and raise `NonFiniteStep` for the first bad step."""
        unchecked, self.unchecked = self.unchecked, []
        vars(self.optimizer).pop("found_inf", None)
        if not unchecked:
            return
        found = torch.stack([flags for flags, _, _ in unchecked]).tolist()
        for (_, passes, progress), (bad_loss, bad_gradient) in zip(unchecked, found, strict=True):
            if bad_loss or (bad_gradient and not self._scaler_will_skip()):
                raise _error(passes, progress, bad_loss=bool(bad_loss))

    def _scaler_will_skip(self) -> bool:
        scaler = self.accelerator.scaler
        return scaler is not None and scaler.get_scale() > LOWEST_SCALE


def _error(passes: list[PassLoss], before: Progress, *, bad_loss: bool) -> NonFiniteStep:
    suspects = [row for rows, loss in passes if not (bad_loss and loss.isfinite()) for row in rows]
    rows = list(dict.fromkeys(row for of_rank in from_all(suspects) for row in of_rank))
    error = NonFiniteStep(
        f"the {'loss' if bad_loss else 'gradient'} of step {before.global_step + 1} is NaN or "
        "infinite, so training stopped before its update. It comes from: "
        f"{list_rows(rows, NAMED_ROWS)}. {ADVICE}"
    )
    error.before = before
    return error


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
