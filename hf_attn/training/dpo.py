"""Direct preference optimisation (Rafailov et al., 2023), behind the `dpo` recipe."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from hf_attn.errors import InputError
from hf_attn.patches.logprobs import sequence_logprobs
from hf_attn.patches.sharing import silence
from hf_attn.training.trainer import PackedTrainer


class PairTrainer(PackedTrainer):
    """For a PEFT model and the rows of `load_pairs`. Without its adapter, it is the reference."""

    _purpose: ClassVar[dict[str, bool]] = {"pairs": True}

    def __init__(self, *others: Any, beta: float, **named: Any) -> None:
        super().__init__(*others, **named)
        self.beta = beta
        if self.args.neftune_noise_alpha or self.args.label_smoothing_factor:
            raise InputError("dpo takes neither neftune_noise_alpha nor label_smoothing_factor")
        silence(self.model)  # or the model would differ from its reference by chance
        self._sums = torch.zeros(3, device=self.args.device)  # pairs, those ranked right, margins

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, *_: Any, **__: Any
    ) -> Any:
        with torch.no_grad(), self.model.disable_adapter():
            reference = sequence_logprobs(self.model, inputs)
        rewards = self.beta * (sequence_logprobs(model, inputs) - reference)
        margins = rewards[0::2] - rewards[1::2]  # chosen minus rejected; none in an idle forward
        if model.training:
            counted = torch.stack([torch.ones_like(margins), margins > 0, margins.detach()])
            self._sums += counted.sum(dim=1)
        loss = -F.logsigmoid(margins).sum() / max(len(margins), 1)
        return (loss, None) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            pairs, right, margin = self.accelerator.reduce(self._sums).tolist()
            logs |= {"reward_accuracy": right / pairs, "reward_margin": margin / pairs}
            self._sums.zero_()
        super().log(logs, start_time)
