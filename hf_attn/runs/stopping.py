"""A model that is tuned on chats must learn to end its turn, and `generate` must stop there."""

import shlex
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedTokenizerBase

from hf_attn.packing.sample import Columns
from hf_attn.runs.settings import RunSettings
from hf_attn.runs.tokenizer import end_of_turn

# Rows that pretraining never saw stay near zero or near each other. As a share of a typical row's
# length, `<|im_end|>` lies 0.015 from another row in SmolLM2-135M, and 0.145 in its Instruct model.
UNTRAINED = 0.05


def stops_of(generation: GenerationConfig) -> list[int]:
    stops: int | list[int] | None = generation.eos_token_id
    return stops if isinstance(stops, list) else [] if stops is None else [stops]


def stop_at(token: int | None, generation: GenerationConfig) -> None:
    if token is not None and token not in stops_of(generation):
        generation.eos_token_id = [token, *stops_of(generation)]


def end_of_turn_id(tokenizer: PreTrainedTokenizerBase, run: RunSettings) -> int | None:
    added: dict[str, int] = tokenizer.get_added_vocab()
    return added.get(end_of_turn(tokenizer, run) or "")


def learn_to_stop(
    model: Any, tokenizer: PreTrainedTokenizerBase, run: RunSettings, rows: Iterable[Columns]
) -> None:
    """If the rows teach an end-of-turn token, stop there, and warn if it cannot be learnt."""
    tag = end_of_turn(tokenizer, run)
    labels = (row[name] for row in rows for name in row if name.endswith("labels"))
    targets = ([int(token) for token in each if token >= 0] for each in labels)
    if tag is None or not any(tag in tokenizer.decode(each) for each in targets):
        return
    fix = f"Add --add_tokens {shlex.quote(tag)}."
    if (token := end_of_turn_id(tokenizer, run)) is None:
        warnings.warn(
            f"hf_attn: replies end with {tag}, which is not a token of this tokenizer, so "
            f"generation will not stop there. {fix}",
            stacklevel=1,
        )
        return
    stop_at(token, model.generation_config)
    layers = (model.get_output_embeddings(), model.get_input_embeddings())
    if any(_is_frozen(layer, token) and _is_untrained(layer.weight, token) for layer in layers):
        warnings.warn(
            f"hf_attn: the embedding of {tag}, which ends each reply, looks untrained, and LoRA "
            f"leaves it frozen, so the model may never learn to stop. {fix}",
            stacklevel=1,
        )


def _is_frozen(layer: nn.Module, token: int) -> bool:
    if (rows := getattr(layer, "token_adapter", None)) is not None:  # peft trains only these.
        return token not in rows.token_indices["default"]
    return not any(weight.requires_grad for weight in layer.parameters())


@torch.no_grad()
def _is_untrained(weight: Tensor, token: int) -> bool:
    weight = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
    lengths = weight.norm(dim=1).float()
    distances = torch.cat([(rows - weight[token]).norm(dim=1) for rows in weight.split(4096)])
    distances[token] = lengths[token]  # from zero, as it is no distance from itself
    return bool(distances.min() <= UNTRAINED * lengths.median())
