"""What a user chooses about packing, and the limits that a model and a device add."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from transformers import PreTrainedConfig

from hf_attn.errors import InputError
from hf_attn.packing.sample import checked_keep_columns

OVERLONG = ("error", "truncate", "drop", "split")
CPU_TOKENS = 1024  # Larger forwards are no faster on a CPU, and need more memory.


@dataclass(frozen=True, kw_only=True)
class PackingOptions:
    """See `PackedTrainingArguments`. Without a seed, the samples keep their order."""

    tokens_per_step: int | None = None
    samples_per_step: int | None = None
    max_tokens: int | None = None
    max_length: int | None = None
    overlong: str = "error"
    share_prefixes: bool = False
    context_parallel: bool = False
    group_column: str | None = None
    keep_columns: Sequence[str] | None = None
    seed: int | None = 42

    def __post_init__(self) -> None:
        checked_keep_columns(self.keep_columns)
        least = {"tokens_per_step": 1, "samples_per_step": 1, "max_tokens": 1, "max_length": 2}
        for name, lowest in least.items():
            value = getattr(self, name)
            whole = isinstance(value, Integral) and not isinstance(value, bool)
            if value is not None and not (whole and value >= lowest):
                raise InputError(f"{name} must be an integer, {lowest} or more, got {value!r}")
        if self.overlong not in OVERLONG:
            raise InputError(
                f"overlong must be one of {', '.join(OVERLONG)}, got {self.overlong!r}"
            )


def context_length(config: PreTrainedConfig) -> int | None:
    return getattr(config, "max_position_embeddings", None)


def attention_cost(config: PreTrainedConfig) -> float:
    """The `a` for which a sample of n tokens costs as much as n + a * n**2 tokens of products."""
    width, inner = _widths(config)
    heads = getattr(config, "num_attention_heads", 1)
    queries = heads * (getattr(config, "head_dim", None) or width // heads)
    keys = queries * (getattr(config, "num_key_value_heads", None) or heads) / heads
    return float(queries / (width * (2 * queries + 2 * keys + 3 * inner)))


def cpu_max_tokens(longest: int, *, share_prefixes: bool) -> int:
    """A prompt is shared only within a forward, which must then hold its other answers too."""
    return 2 * max(CPU_TOKENS, longest) if share_prefixes else CPU_TOKENS


def _widths(config: PreTrainedConfig) -> tuple[int, int]:
    """Of the hidden state, and of the MLPs that one token passes in a layer."""
    inner = getattr(config, "moe_intermediate_size", None) or getattr(
        config, "intermediate_size", None
    )
    inner = inner if isinstance(inner, int) else 4 * config.hidden_size
    return config.hidden_size, inner * (getattr(config, "num_experts_per_tok", None) or 1)
