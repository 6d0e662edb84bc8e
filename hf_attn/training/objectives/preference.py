"""The preference objectives. Their losses are those of TRL's trainers."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from hf_attn.errors import InputError
from hf_attn.training.objectives.pairs import PairObjective, Pairs
from hf_attn.training.objectives.reference import Reference


@dataclass(kw_only=True, eq=False)
class DPO(PairObjective):
    """Direct preference optimisation (Rafailov et al., 2023).

    Attributes:
        beta: How strongly the model is held to the reference.
        loss_type: "sigmoid", or "ipo" (Azar et al., 2023).
        label_smoothing: The share of pairs that are taken to be ranked wrongly: TRL's "robust".
        precompute: The reference is the model as training starts, with any adapter that it has.
    """

    beta: float = 0.1
    loss_type: str = "sigmoid"
    label_smoothing: float = 0.0
    sft_weight: float = 0.0
    precompute: bool = False

    def __post_init__(self) -> None:
        _check_positive("dpo_beta", self.beta)
        if self.loss_type not in ("sigmoid", "ipo"):
            raise InputError(f"dpo_loss must be sigmoid or ipo, got {self.loss_type!r}")
        if not 0 <= self.label_smoothing < 0.5:
            raise InputError(
                f"dpo_label_smoothing must be from 0 to below 0.5, got {self.label_smoothing}"
            )
        if self.label_smoothing and self.loss_type == "ipo":
            raise InputError("the ipo loss has no label smoothing: unset it, or use sigmoid")
        if not 0 <= self.sft_weight < math.inf:
            raise InputError(f"dpo_sft_weight must be 0 or more, got {self.sft_weight}")
        self.reference = Reference(is_precomputed=self.precompute)

    def pair_losses(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        ratios = pairs.logprobs - pairs.reference
        margins = self.beta * _lead(ratios)
        if self.loss_type == "ipo":
            return (_lead(ratios / pairs.targets) - 1 / (2 * self.beta)).square(), margins
        right, wrong, flipped = (
            -F.logsigmoid(margins),
            -F.logsigmoid(-margins),
            self.label_smoothing,
        )
        return ((1 - flipped) * right - flipped * wrong) / (1 - 2 * flipped), margins


@dataclass(kw_only=True, eq=False)
class SimPO(PairObjective):
    """Simple preference optimisation (Meng et al., 2024), which needs no reference.

    Attributes:
        beta: An answer's reward is this times its mean log-probability.
        gamma: The margin that the chosen answer should win by.
    """

    beta: float = 2.0
    gamma: float = 0.5

    def __post_init__(self) -> None:
        _check_positive("simpo_beta", self.beta)
        if not 0 <= self.gamma < math.inf:
            raise InputError(f"simpo_gamma must be 0 or more, got {self.gamma}")

    def pair_losses(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        margins = self.beta * _lead(pairs.logprobs / pairs.targets)
        return -F.logsigmoid(margins - self.gamma), margins


@dataclass(kw_only=True, eq=False)
class ORPO(PairObjective):
    """Odds ratio preference optimisation (Hong et al., 2024): the usual loss, and a penalty.

    Attributes:
        beta: The weight of the penalty, which is on the odds of the rejected answer.
    """

    sft_weight = 1.0

    beta: float = 0.1

    def __post_init__(self) -> None:
        _check_positive("orpo_beta", self.beta)

    def pair_losses(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        means = pairs.logprobs / pairs.targets
        certain = -1e-7  # An answer that is known by heart would have infinite odds.
        log_odds = means - (-means.clamp(max=certain).expm1()).log()
        return -self.beta * F.logsigmoid(_lead(log_odds)), self.beta * _lead(means)


def _lead(values: Tensor) -> Tensor:
    """Of the chosen answer over the rejected one."""
    return values[:, 0] - values[:, 1]


def _check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise InputError(f"{name} must be positive, got {value}")
