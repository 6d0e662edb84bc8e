"""What a finished run has to report."""

from dataclasses import dataclass
from pathlib import Path

from hf_attn.runs.settings import RunSettings


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Tokens, speed and memory are this launch's, without the steps before a resumption."""

    folder: Path
    run: RunSettings
    steps: int
    measured: int  # the number of samples that the losses are measured on
    loss_before: float | None
    loss_after: float
    loss_by_source: dict[str, float]  # after training
    computed_tokens: int
    padded_tokens: int | None  # that shuffled batches of `batch_size` would have computed
    batch_size: int
    tokens_per_second: float | None
    peak_memory_gib: float | None

    @property
    def is_held_out(self) -> bool:
        return bool(self.run.holdout or self.run.eval_data)

    def describe_losses(self) -> str:
        kind = "held-out" if self.is_held_out else "training"
        before = "" if self.loss_before is None else f"{self.loss_before:.4f} before, "
        return f"loss on {self.measured} {kind} samples: {before}{self.loss_after:.4f} after"
