"""Direct preference optimisation (Rafailov et al., 2023), behind the `dpo` recipe."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer

from hf_attn.errors import InputError
from hf_attn.packing.sample import Row
from hf_attn.patches.logprobs import sequence_logprobs
from hf_attn.patches.sharing import silence
from hf_attn.training.batches import MicroBatch
from hf_attn.training.objective import Loss, Objective

SIDES = ("chosen", "rejected")


@dataclass(kw_only=True)
class DPO(Objective):
    """For a PEFT model and the rows of `load_pairs`. Without its adapter, it is the reference."""

    samples_per_row = 2
    beta: float = 0.1

    def split_row(self, row: Row, where: str) -> list[Row]:
        return [{key: row[f"{side}_{key}"] for key in ("input_ids", "labels")} for side in SIDES]

    def check(self, trainer: Trainer) -> None:
        if trainer.args.neftune_noise_alpha or trainer.args.label_smoothing_factor:
            raise InputError("dpo takes neither neftune_noise_alpha nor label_smoothing_factor")
        silence(trainer.model)  # or the model would differ from its reference by chance

    def loss_count(self, samples: int, targets: int) -> int:
        return samples // 2

    def loss(self, trainer: Trainer, model: nn.Module, batch: MicroBatch) -> Loss:
        with torch.no_grad(), trainer.model.disable_adapter():
            reference = sequence_logprobs(trainer.model, batch.inputs)
        rewards = self.beta * (sequence_logprobs(model, batch.inputs) - reference)
        margins = rewards[0::2] - rewards[1::2]  # chosen minus rejected; none in an idle forward
        sums = {"reward_accuracy": (margins > 0).sum(), "reward_margin": margins.sum()}
        return Loss(-F.logsigmoid(margins).sum() / max(len(margins), 1), sums)
