"""`AttentionConfig`: what one layer's attention computes."""

import math
from dataclasses import dataclass, fields
from numbers import Integral

import torch
from torch import Tensor

from hf_attn.errors import InputError

BACKEND_NAMES = ("flash_dense", "flash_varlen", "torch_varlen", "xformers", "flex", "sdpa")


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The settings of one attention layer.

    Queries align with the end of their sample's keys. Two queries on five keys:

        causal       sliding_window=3     chunk_size=2
        x x x x .    . x x x .            . . x x .
        x x x x x    . . x x x            . . . . x

    >>> import torch, hf_attn
    >>> q = k = torch.zeros(1, 1, 4, 1)  # All scores are equal, so attention takes a plain mean.
    >>> v = torch.tensor([0.0, 2.0, 4.0, 6.0]).view(1, 1, 4, 1)
    >>> hf_attn.run_attention(q, k, v, config=AttentionConfig(sliding_window=2)).flatten().tolist()
    [0.0, 1.0, 3.0, 5.0]

    Attributes:
        backend: "auto", or the name of the one backend to use.
        causal: Whether a query sees only the keys up to itself.
        sliding_window: Query i sees key j only if `|i - j| < sliding_window`.
        chunk_size: A query sees only its own chunk, counted from the start of its sample.
        scale: Multiplies the scores. `None` is `head_dim ** -0.5`.
        softcap: Scores become `softcap * tanh(scores / softcap)`.
        dropout: The share of attention weights to drop. Pass 0 outside training.
    """

    backend: str = "auto"
    causal: bool = True
    sliding_window: int | None = None
    chunk_size: int | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.backend != "auto" and self.backend not in BACKEND_NAMES:
            raise InputError(
                f"unknown backend {self.backend!r}: use auto or one of {BACKEND_NAMES}"
            )
        for name, size in (
            ("sliding_window", self.sliding_window),
            ("chunk_size", self.chunk_size),
        ):
            if size is not None and (
                isinstance(size, bool) or not isinstance(size, Integral) or size < 1
            ):
                raise InputError(f"{name} must be a positive integer, or None for none, got {size}")
        if self.scale is not None and not -math.inf < self.scale < math.inf:
            raise InputError(f"scale must be finite, got {self.scale}")
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise InputError(f"softcap must be positive, or None for no cap, got {self.softcap}")
        if not 0 <= self.dropout < 1:
            raise InputError(f"dropout must be at least 0 and below 1, got {self.dropout}")


@dataclass(frozen=True, kw_only=True)
class SeededConfig(AttentionConfig):
    """The config of one call with dropout, whose seed lets backward draw the same mask."""

    seed: int


def seeded(config: AttentionConfig) -> AttentionConfig:
    """The config with a new seed for its dropout, if it has any."""
    if not config.dropout:
        return config
    settings = {field.name: getattr(config, field.name) for field in fields(AttentionConfig)}
    return SeededConfig(**settings, seed=int(torch.randint(2**62, (), device="cpu")))


def visible(config: AttentionConfig, query: Tensor, key: Tensor) -> Tensor:
    """Whether the queries see the keys, given their broadcastable positions in one sample."""
    distance = query - key
    seen = distance >= 0 if config.causal else torch.ones_like(distance, dtype=torch.bool)
    if config.sliding_window is not None:
        seen &= distance.abs() < config.sliding_window
    if config.chunk_size is not None:
        seen &= query // config.chunk_size == key // config.chunk_size
    return seen
