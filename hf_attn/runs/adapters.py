"""Giving a model a new LoRA adapter, or one that was saved."""

import re
from dataclasses import fields
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, load_peft_weights
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel

from hf_attn.errors import InputError, as_input_error
from hf_attn.models.parts import model_parts
from hf_attn.runs import recipes
from hf_attn.runs.settings import RunSettings

UNREADABLE = (OSError, ValueError, TypeError, KeyError, SafetensorError)
OWN_FLAGS = {  # settings of LoraConfig that must not be given twice
    "r": "lora_rank",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "modules_to_save": "lora_modules_to_save",
}


def lora_config(run: RunSettings) -> LoraConfig:
    """What the flags ask for, whatever the model."""
    known = [setting.name for setting in fields(LoraConfig)]
    for name in run.lora_config or ():
        if name in OWN_FLAGS:
            raise InputError(f"{name} has a flag of its own: use --{OWN_FLAGS[name]}")
        if name not in known:
            hint = recipes.suggestion(name, known, "It takes the fields of peft's LoraConfig.")
            raise InputError(f"--lora_config has a stray key {name!r}. {hint}")
    names = run.lora_target_modules or ["all-linear"]
    given: dict[str, Any] = {
        "r": run.lora_rank,
        "lora_alpha": run.lora_alpha or run.lora_rank,
        "lora_dropout": run.lora_dropout,
        "target_modules": "all-linear" if names == ["all-linear"] else names,
        "modules_to_save": run.lora_modules_to_save and list(run.lora_modules_to_save),
        "task_type": "CAUSAL_LM",
    }
    with as_input_error("--lora_config", ValueError, TypeError, ImportError):
        return LoraConfig(**given | (run.lora_config or {}))


def with_new_adapter(model: PreTrainedModel, run: RunSettings, tokens: list[int]) -> PeftModel:
    """`tokens` are those whose embeddings are trained too."""
    config, decoder = lora_config(run), model_parts(model)[1]
    paths = {module: path for path, module in model.named_modules()}
    for flag in ("lora_target_modules", "lora_modules_to_save"):
        for name in set(getattr(run, flag) or ()) - {"all-linear"}:
            # peft would pass over a name that matches nothing.
            if not any(_is_called(path, name) for path in paths.values()):
                known = sorted({path.split(".")[-1] for path in paths.values()} - {""})
                listed = ", ".join(each for each in known if not each.isdigit())
                hint = recipes.suggestion(name, known, f"It has {listed}.")
                raise InputError(f"--{flag}: the model has no {name}. {hint}")
    if decoder.config is not model.config and not config.exclude_modules:
        kept = (re.escape(paths[part]) for part in (decoder, model.get_output_embeddings()))
        config.exclude_modules = rf"(?!({'|'.join(kept)})(\.|$)).*"  # such as a vision tower
    if tokens:
        config.trainable_token_indices = _token_rows(model, paths, run, tokens) or None
    with as_input_error(
        "peft cannot make this adapter", ValueError, TypeError, NotImplementedError
    ):
        adapted: Any = get_peft_model(model, config)
    return adapted  # type: ignore[no-any-return]


def with_saved_adapter(model: Any, name: str, *, trainable: bool) -> PeftModel:
    if (rows := _rows_needed(model, name)) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(rows, mean_resizing=False)  # The adapter has their values.
    problem = f"the adapter {name} does not fit {model.name_or_path}"
    with as_input_error(problem, RuntimeError, *UNREADABLE):  # RuntimeError is for other shapes.
        adapted = PeftModel.from_pretrained(model, name, is_trainable=trainable, torch_device="cpu")
    adapted.peft_config["default"].base_model_name_or_path = model.name_or_path
    return adapted


def saved_config(name: str) -> PeftConfig:
    with as_input_error(f"cannot read the adapter {name}", *UNREADABLE):
        config: PeftConfig = PeftConfig.from_pretrained(name)
    if config.is_prompt_learning:
        raise InputError(f"{name} holds a learnt prompt. Give an adapter of weights, such as LoRA.")
    return config


def trained_tokens(name: str) -> set[int]:
    """The tokens whose embeddings a saved adapter trains."""
    rows = getattr(saved_config(name), "trainable_token_indices", None) or []
    return set().union(*rows.values()) if isinstance(rows, dict) else set(rows)


def _rows_needed(model: PreTrainedModel, name: str) -> int:
    """How many embeddings the model had when the adapter was trained, if that shows."""
    embedding = model.get_input_embeddings()
    path = next(path for path, module in model.named_modules() if module is embedding)
    whole = re.compile(rf".*\.{re.escape(path)}(\.token_adapter)?(\.base_layer)?\.weight")
    with as_input_error(f"cannot read the adapter {name}", *UNREADABLE):
        weights = load_peft_weights(name, device="cpu")
    sizes = [len(weight) for key, weight in weights.items() if whole.fullmatch(key)]
    return max([*sizes, max(trained_tokens(name), default=-1) + 1])


def _token_rows(
    model: PreTrainedModel, paths: dict[nn.Module, str], run: RunSettings, tokens: list[int]
) -> dict[str, list[int]]:
    """The layers in which the tokens' rows are trained, unless the whole layer is."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    whole = [
        layer
        for layer in (embedding, head)
        if any(_is_called(paths[layer], name) for name in run.lora_modules_to_save or ())
    ]
    if embedding.weight is not head.weight:
        return {paths[layer]: tokens for layer in (embedding, head) if layer not in whole}
    if len(whole) == 1:
        raise InputError(
            "this model ties its embeddings to its head, so with --add_tokens, "
            f"--lora_modules_to_save needs both {paths[embedding]} and {paths[head]}, or neither"
        )
    return {} if whole else {paths[embedding]: tokens}  # peft gives a tied head the same rows.


def _is_called(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")
