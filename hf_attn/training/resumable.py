"""The part of `PackedTrainer` that lets any layout of a model be saved and resumed."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from hf_attn.errors import InputError
from hf_attn.training import checkpoints, sharded
from hf_attn.training.loader import SavedState

OPTIMIZER, SCHEDULER = "optimizer.pt", "scheduler.pt"


class ResumableTrainer(Trainer):
    """Trainer has no public hook for these. Where it does well alone, they leave it to it."""

    model: Any

    def _build_accelerator_args(self, **kwargs: object) -> dict[str, Any]:
        arguments = super()._build_accelerator_args(**kwargs)
        if getattr(self.model, "is_distributed_loading_by_transformers", False):
            # It would only steer accelerate's data loader, and accelerate refuses it on CPUs.
            arguments.pop("parallelism_config", None)
        return arguments

    def _begin_checkpoint(self, folder: Path, state: SavedState) -> None:
        files = [] if self.is_fsdp_enabled else ["*model*.safetensors"]
        if not self.args.save_only_model:
            files += ["optimizer*" if self.is_fsdp_enabled else OPTIMIZER, SCHEDULER]
        if self.args.should_save:
            names = sharded.optimized_names(self.model, self.optimizer)
            split = sharded.is_sharded(self.model) and not self.is_fsdp_enabled
            checkpoints.begin(
                folder, {**state, "files": files, "sharded": split, "optimized": names}
            )

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.is_fsdp_enabled or not sharded.is_sharded(self.model):
            return super()._save_optimizer_and_scheduler(output_dir)
        state = sharded.whole_optimizer_state(self.optimizer, keep=self.args.should_save)
        if self.args.should_save and self.lr_scheduler is not None:
            torch.save(state, Path(output_dir) / OPTIMIZER)
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir) / SCHEDULER)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        folder = Path(str(checkpoint))
        if not (folder / SCHEDULER).exists():
            warnings.warn(
                f"hf_attn: {folder} was saved with save_only_model, so the optimizer and the "
                "schedule start anew, and the result differs from an unbroken run's.",
                stacklevel=1,
            )
            return None
        if self.is_fsdp_enabled == (folder / OPTIMIZER).exists():
            raise InputError(
                f"cannot resume: {folder} was saved {'without' if self.is_fsdp_enabled else 'with'}"
                " accelerate's FSDP, whose optimizer files differ. Launch as you did then."
            )
        state = checkpoints.read_state(folder)
        if self.is_fsdp_enabled or not (
            state and (state["sharded"] or sharded.is_sharded(self.model))
        ):
            return super()._load_optimizer_and_scheduler(checkpoint)
        sharded.load_optimizer_state(
            self.model, self.optimizer, folder / OPTIMIZER, state["optimized"]
        )
        sharded.load_scheduler_state(self.lr_scheduler, self.optimizer, folder / SCHEDULER)

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: nn.Module | None = None
    ) -> None:
        if not self._load_converted(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        if not self._load_converted(str(self.state.best_model_checkpoint)):
            super()._load_best_model()

    def _load_converted(self, checkpoint: str) -> bool:
        for module in self.model.modules():
            if hasattr(module, "reshard"):  # An evaluation leaves some weights gathered.
                module.reshard()
        if self.is_fsdp_enabled or not sharded.needs_conversion(self.model, Path(checkpoint)):
            return False
        sharded.load_weights(self.model, Path(checkpoint))
        return True
