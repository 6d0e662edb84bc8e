"""The model and the samples that the benchmarks run on."""

import copy
import random
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = "hidden_size intermediate_size num_attention_heads num_key_value_heads".split()
SHAPES = {  # those sizes, the layers and the vocabulary
    "smollm2-135m": (576, 1536, 9, 3, 30, 49152),
    "llama-1b": (2048, 8192, 32, 8, 16, 128256),
}
Row = dict[str, Any]  # one tokenised sample


@dataclass(kw_only=True)
class Setup:
    """The flags of `hf-attn bench`. It can be sent to another process, which loads anew."""

    model: str = SMOLLM
    data: str | None = None
    group_column: str | None = None
    device: torch.device = torch.device("cpu")
    samples: int = 32
    batch_size: int = 8
    max_length: int = 2048
    max_tokens: int | None = None
    rounds: int = 3
    scale: float = 1.0
    memory: bool = True
    lora_targets: dict[str, Any] = field(default_factory=lambda: {"target_modules": "all-linear"})

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "base"}

    def scaled(self, size: int) -> int:
        """A generated size, times `--scale`."""
        return max(1, round(size * self.scale))

    @property
    def source(self) -> str:
        return Path(self.data).stem if self.data else "generated chats"

    @property
    def dtype(self) -> torch.dtype:
        if self.device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16

    @property
    def tolerance(self) -> float:
        """How far the losses and gradient norms of two contenders may differ, as a share."""
        return 1e-3 if self.dtype == torch.float32 else 5e-2

    @cached_property
    def config(self) -> Any:
        if self.model not in SHAPES:
            try:
                return AutoConfig.from_pretrained(self.model)
            except OSError:
                if self.model != SMOLLM:
                    raise
        sizes = SHAPES.get(self.model, SHAPES["smollm2-135m"])
        settings: Any = dict(zip([*SIZES, "num_hidden_layers", "vocab_size"], sizes, strict=True))
        return LlamaConfig(**settings, tie_word_embeddings=True, max_position_embeddings=8192)

    @cached_property
    def base(self) -> Any:
        """The frozen model, which all contenders share."""
        if self.model not in SHAPES:
            try:
                model: Any = AutoModelForCausalLM.from_pretrained(self.model, dtype=self.dtype)
                return model.to(self.device).requires_grad_(False)
            except OSError:
                warnings.warn(f"{self.model} has no weights here: using random ones", stacklevel=1)
        return self._random_model(self.config)

    def _random_model(self, config: PreTrainedConfig) -> Any:
        torch.manual_seed(0)
        with self.device:
            return AutoModelForCausalLM.from_config(config, dtype=self.dtype).requires_grad_(False)

    def using(self, model: Any, **changes: Any) -> "Setup":
        """A copy with this base. No other process could load it, so its memory is not measured."""
        other = replace(self, memory=False, **changes)
        other.config, other.base = model.config, model.to(self.device).requires_grad_(False)
        return other

    def thinned(self, layers: int, model_type: str = "llama", **changes: float) -> "Setup":
        """With a random model of this one's widths, a few layers and their share of its tokens."""
        sizes = {name: getattr(self.config, name) for name in SIZES} | changes
        heads = sizes["num_attention_heads"]
        head_dim = sizes["hidden_size"] // heads
        share = min(1, layers / self.config.num_hidden_layers)
        sizes |= {"num_hidden_layers": layers, "head_dim": head_dim, "pad_token_id": None}
        sizes |= {"vocab_size": int(share * self.config.vocab_size)}
        for part in ("key", "value"):  # of a hybrid's recurrent layers
            sizes |= {f"linear_num_{part}_heads": heads, f"linear_{part}_head_dim": head_dim}
        config = AutoConfig.for_model(model_type, **sizes, max_position_embeddings=2**20)
        return self.using(self._random_model(config))

    def with_lora(self, attention: str = "sdpa") -> Any:
        """A model of its own, with the same adapter each time, over the same frozen weights."""
        from peft import LoraConfig, get_peft_model

        model = copy.deepcopy(self.base, {id(x): x for x in self.base.parameters()})
        model.set_attn_implementation(attention)
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(r=16, lora_alpha=16, **self.lora_targets))

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return AutoTokenizer.from_pretrained(SMOLLM if self.model in SHAPES else self.model)

    @cached_property
    def rows(self) -> list[Row]:
        """All of `data` up to `max_length`, or generated chats with a common system prompt."""
        if self.data is None:
            rng = random.Random(0)
            lengths = [min(int(rng.lognormvariate(4.6, 0.7)) + 2, 1400) for _ in range(4096)]
            text = partial(rng.choices, range(3, self.config.vocab_size))
            system = text(k=24)
            rows = [make_row(system + text(k=n // 2), text(k=n - n // 2)) for n in lengths]
        else:
            from hf_attn.data.load import load_samples  # Only a file needs the data libraries.

            kept = [self.group_column] if self.group_column else []
            rows = load_samples(self.data, self.tokenizer, keep_columns=kept).to_list()
        rows = [
            x for x in rows if len(x["labels"]) <= self.max_length and max(x["labels"][1:]) >= 0
        ]
        if not rows:
            raise InputError(f"no sample has a target and at most {self.max_length} tokens")
        return rows

    @cached_property
    def typical_rows(self) -> list[Row]:
        """A draw of `samples` rows that is like all rows in length, padding and targets."""
        rng, column = random.Random(0), self.group_column
        units = [
            list(x) for _, x in groupby(self.rows, lambda x: x[column] if column else object())
        ]
        count = max(1, round(len(units) * min(1, self.samples / len(self.rows))))
        draws = [[x for unit in rng.sample(units, count) for x in unit] for _ in range(500)]
        profiles = np.array([self._profile(draw) for draw in draws])
        best = draws[np.linalg.norm(profiles / profiles.mean(axis=0) - 1, axis=1).argmin()]
        return [{key: x[key] for key in ("input_ids", "labels", column) if key} for x in best]

    def _profile(self, draw: list[Row]) -> list[float]:
        """What a draw costs: its tokens, padded tokens, attention and targets."""
        lengths = np.array(lengths_of(draw))
        longest = [
            lengths[n : n + self.batch_size].max() for n in range(0, len(draw), self.batch_size)
        ]
        ignored = sum(x["labels"].count(IGNORE_INDEX) for x in draw)
        return [lengths.sum(), sum(longest), (lengths**2).sum() ** 0.5, lengths.sum() - ignored]

    def random_text(self, rng: random.Random, length: int) -> list[int]:
        """Token ids, as many as `length` times `--scale`."""
        return rng.choices(range(3, self.config.vocab_size), k=self.scaled(length))


def make_row(prompt: list[int], answer: list[int]) -> Row:
    """A tokenised sample whose targets are the answer."""
    return {"input_ids": prompt + answer, "labels": [IGNORE_INDEX] * len(prompt) + answer}


def lengths_of(samples: list[Row]) -> list[int]:
    return [len(x["input_ids"]) for x in samples]


def padded_batch(samples: list[Row]) -> dict[str, Tensor]:
    ids, labels = ([torch.tensor(x[key]) for x in samples] for key in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, True),
        "labels": pad_sequence(labels, True, IGNORE_INDEX),
        "attention_mask": pad_sequence([torch.ones_like(x) for x in ids], True),
    }
