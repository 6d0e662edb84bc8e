"""Direct preference optimisation (Rafailov et al., 2023), behind the `dpo` recipe."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file, save_file
from torch import Tensor, nn
from transformers import Trainer

from hf_attn.attention.boundaries import upload
from hf_attn.errors import InputError
from hf_attn.packing.sample import Columns, Row, Sample
from hf_attn.parallel.ranks import from_all
from hf_attn.patches.logprobs import sequence_logprobs
from hf_attn.training.batches import MicroBatch
from hf_attn.training.objective import Loss, Objective

SIDES = ("chosen", "rejected")
LOSS_TYPES = ("sigmoid", "ipo")
REFERENCE_FILE = "reference_logprobs.safetensors"


@dataclass(kw_only=True, eq=False)
class DPO(Objective):
    """Preference training on the rows of `load_pairs`. Its losses are those of TRL's `DPOTrainer`.

    The reference is a PEFT model without its adapter. For any other model, and with `precompute`,
    it is the model as training starts, whose log-probabilities are computed once and saved with
    each checkpoint.

    Attributes:
        beta: How strongly the model is held to the reference.
        loss_type: "sigmoid", or "ipo" (Azar et al., 2023).
        label_smoothing: The share of pairs that are taken to be ranked wrongly: TRL's "robust".
        sft_weight: The weight of an added loss, the mean over the step's chosen targets.
    """

    samples_per_row = 2

    beta: float = 0.1
    loss_type: str = "sigmoid"
    label_smoothing: float = 0.0
    sft_weight: float = 0.0
    precompute: bool = False
    _reference: dict[int, float] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.loss_type not in LOSS_TYPES:
            raise InputError(f"dpo's loss must be sigmoid or ipo, got {self.loss_type!r}")
        if not 0 < self.beta < np.inf:
            raise InputError(f"dpo's beta must be positive, got {self.beta}")
        if not 0 <= self.label_smoothing < 0.5:
            raise InputError(
                f"dpo's label smoothing must be from 0 to below 0.5, got {self.label_smoothing}"
            )
        if self.label_smoothing and self.loss_type == "ipo":
            raise InputError("the ipo loss has no label smoothing: unset it, or use sigmoid")
        if not 0 <= self.sft_weight < np.inf:
            raise InputError(f"dpo's SFT weight must be 0 or more, got {self.sft_weight}")

    def split_row(self, row: Row, where: str) -> list[Columns]:
        names = [f"{side}_{key}" for side in SIDES for key in ("input_ids", "labels")]
        if not isinstance(row, Mapping) or not set(names) <= row.keys():
            raise InputError(f"{where} is no preference pair, which has {', '.join(names)}")
        return [{key: row[f"{side}_{key}"] for key in ("input_ids", "labels")} for side in SIDES]

    def loss_count(self, samples: int, targets: int) -> int:
        return samples // 2

    def prepare(self, trainer: Trainer) -> None:
        if trainer.args.neftune_noise_alpha:
            raise InputError("dpo takes no neftune_noise_alpha")
        assert trainer.model is not None
        _switch_noise_off(trainer.model)  # or the model would differ from its reference by chance
        self.precompute |= not hasattr(trainer.model, "disable_adapter")

    @property
    def reads_beforehand(self) -> bool:
        return self.precompute

    def before_first_update(self, model: nn.Module, batches: Iterable[MicroBatch]) -> None:
        own: dict[int, float] = {}
        for batch in batches:
            logprobs = sequence_logprobs(model, batch.inputs).tolist()
            own.update(zip(map(_key, batch.samples), logprobs, strict=True))
        for found in from_all(own):
            self._reference.update(found)

    def save(self, folder: Path) -> None:
        if self.precompute:
            keys, values = (np.array(list(x)) for x in (self._reference, self._reference.values()))
            save_file(
                {"keys": keys, "logprobs": values.astype(np.float32)}, folder / REFERENCE_FILE
            )

    def load(self, folder: Path) -> None:
        if self.precompute != (folder / REFERENCE_FILE).exists():
            was = "the model without its adapter" if self.precompute else "its starting weights"
            raise InputError(
                f"cannot resume: the reference of {folder} was {was}, or its {REFERENCE_FILE} was "
                "moved. Resume with the run's own settings, or start a new run from its weights."
            )
        if self.precompute:
            saved = load_file(folder / REFERENCE_FILE)
            self._reference.update(
                zip(saved["keys"].tolist(), saved["logprobs"].tolist(), strict=True)
            )

    def loss(self, trainer: Trainer, model: nn.Module, batch: MicroBatch) -> Loss:
        reference = self._reference_logprobs(trainer.model, batch)
        logprobs = sequence_logprobs(model, batch.inputs)  # chosen, rejected, chosen, ...
        targets = upload(np.array([x.targets for x in batch.samples], np.float32), logprobs.device)
        ratios = logprobs - reference.to(logprobs.device)
        margins = self.beta * (ratios[0::2] - ratios[1::2])
        if self.loss_type == "ipo":
            per_token = ratios / targets
            total = (per_token[0::2] - per_token[1::2] - 1 / (2 * self.beta)).square().sum()
        else:
            right, wrong = -F.logsigmoid(margins).sum(), -F.logsigmoid(-margins).sum()
            flipped = self.label_smoothing
            total = ((1 - flipped) * right - flipped * wrong) / (1 - 2 * flipped)
        sums = {"reward_accuracy": (margins > 0).sum(), "reward_margin": margins.sum()}
        if self.sft_weight:
            sums |= {"chosen_loss": -logprobs[0::2].sum(), "chosen_targets": targets[0::2].sum()}
        if self.sft_weight and model.training:
            step = batch.global_batch
            chosen = [step.fetch(index)[0].targets for index in range(len(step.lengths))]
            total = total + self.sft_weight * sums["chosen_loss"] * len(chosen) / sum(chosen)
        return Loss(total / max(batch.loss_count, 1), sums)

    def report(self, means: dict[str, float]) -> dict[str, float]:
        """In evaluation, the SFT term is a mean over all chosen targets, and not step by step."""
        if self.sft_weight:
            means["sft_loss"] = means.pop("chosen_loss") / means.pop("chosen_targets")
            if "loss" in means:
                means["loss"] += self.sft_weight * means["sft_loss"]
        return means

    def _reference_logprobs(self, model: Any, batch: MicroBatch) -> Tensor:
        if not self.precompute:
            with torch.no_grad(), model.disable_adapter():
                return sequence_logprobs(model, batch.inputs)
        found = [self._reference.get(_key(sample)) for sample in batch.samples]
        if None in found:
            raise InputError(
                f"{batch.samples[found.index(None)].where} was not in the data when training "
                "started, and the reference's weights have been trained since. Give it in "
                "train_dataset or eval_dataset from the start, or start a new run."
            )
        return upload(np.array(found, np.float32), batch.inputs["labels"].device)


def _key(sample: Sample) -> int:
    """By content, so that any subset or order of the data finds its log-probabilities."""
    digest = hashlib.blake2b(sample.ids.tobytes() + sample.labels.tobytes(), digest_size=8)
    return int.from_bytes(digest.digest(), "little", signed=True)


def _switch_noise_off(model: nn.Module) -> None:
    """Set dropout and router jitter to 0, for good."""
    for module in model.modules():
        settings = vars(module).keys() & {"attention_dropout", "jitter_noise"}
        for name in ["p"] if isinstance(module, nn.Dropout) else settings:
            setattr(module, name, 0.0)
