"""Adapters: a new one from the flags, and one that was saved."""

import math
import re
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from peft import (
    LoraConfig,
    PeftConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
)
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_attn.errors import InputError, as_input_error
from hf_attn.models.parts import model_parts
from hf_attn.runs import lora_targets, recipes
from hf_attn.runs.config import RunConfig

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."  # that peft puts before the model's own names
UNREADABLE = (OSError, ValueError, TypeError, KeyError, SafetensorError)
HAVE_FLAGS = {  # settings of LoraConfig that must not be given twice
    "r": "lora_rank",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "modules_to_save": "lora_modules_to_save",
}


@dataclass(frozen=True, kw_only=True)
class SavedAdapter:
    """An adapter on the disk, ours or another tool's.

    Attributes:
        name: As the user gave it.
        shapes: Those of its weights, by their paths in the model.
    """

    name: str
    folder: Path
    config: PeftConfig
    shapes: dict[str, torch.Size]

    @classmethod
    def read(cls, name: str, folder: Path) -> "SavedAdapter":
        if not (folder / ADAPTER_CONFIG).exists() or not any(folder.glob("adapter_model.*")):
            raise InputError(
                f"cannot read the adapter {name}: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}"
            )
        with as_input_error(f"cannot read the adapter {name}", *UNREADABLE):
            config = PeftConfig.from_pretrained(str(folder))
            weights = load_peft_weights(str(folder), device="cpu")
        if config.is_prompt_learning:
            raise InputError(
                f"{name} holds a learnt prompt. Give an adapter of weights, such as LoRA."
            )
        shapes = {key.removeprefix(KEY_PREFIX): weight.shape for key, weight in weights.items()}
        return cls(name=name, folder=folder, config=config, shapes=shapes)

    @property
    def trained_tokens(self) -> set[int]:
        """The tokens whose embeddings it trains."""
        rows = getattr(self.config, "trainable_token_indices", None) or []
        return set().union(*rows.values()) if isinstance(rows, dict) else set(rows)

    def resize_embeddings(self, model: Any, vocabulary: int) -> None:
        """Give the model as many as it had in training. `vocabulary` is the tokenizer's size."""
        rows = model.get_input_embeddings().weight.shape[0]
        needed = max(rows, max(self.trained_tokens, default=-1) + 1)
        for layer in (model.get_output_embeddings(), model.get_input_embeddings()):
            path = next(path for path, module in model.named_modules() if module is layer)
            for part in ("", ".base_layer", ".token_adapter.base_layer"):
                saved = self.shapes.get(f"{path}{part}.weight", [needed])[0]
                # Only spare rows can have been cut, and new ones need their embeddings.
                if vocabulary <= saved < rows or layer is model.get_input_embeddings():
                    needed = saved
        if needed < min(rows, vocabulary):
            raise InputError(
                f"the adapter {self.name} does not fit {model.name_or_path}: it has {needed} "
                f"embeddings for {vocabulary} tokens. Give the model that it was trained on."
            )
        if needed != rows:
            model.resize_token_embeddings(needed, mean_resizing=False)

    def apply(
        self, model: PreTrainedModel, *, trainable: bool = False, in_place_of_weights: bool = False
    ) -> PeftModel:
        """All of its weights must find their place, and none may be missing.

        Args:
            in_place_of_weights: Its tensors replace the model's, and are not copied into them.
        """
        settings = deepcopy(self.config)
        settings.inference_mode, settings.base_model_name_or_path = not trainable, None
        problem = f"the adapter {self.name} does not fit {model.name_or_path}"
        with as_input_error(problem, *UNREADABLE):
            adapted: Any = get_peft_model(model, settings, low_cpu_mem_usage=in_place_of_weights)
        with as_input_error(
            problem, RuntimeError, *UNREADABLE
        ):  # RuntimeError is for other shapes.
            report = adapted.load_adapter(
                str(self.folder),
                "default",
                is_trainable=trainable,
                torch_device="cpu",
                low_cpu_mem_usage=in_place_of_weights,
                key_mapping=getattr(model, "_checkpoint_conversion_mapping", {}),
                strict_adapter_check="ignore",
            )
        # With resized embeddings, peft saves a second copy of what was trained in them.
        copies = re.compile(r"\.(modules_to_save|token_adapter)\.")
        stray = [key for key in report.unexpected_keys if not copies.search(key)]
        for keys, what in ((report.missing_keys, "lacks"), (stray, "has no place for")):
            if keys:
                raise InputError(
                    f"{problem}: it {what} {len(keys)} weights, such as "
                    f"{keys[0].removeprefix(KEY_PREFIX)}. Give the model that it was trained on."
                )
        return adapted  # type: ignore[no-any-return]


def lora_config(config: RunConfig) -> LoraConfig:
    """What the flags ask for, whatever the model."""
    known = [setting.name for setting in fields(LoraConfig)]
    for name in config.lora_config or ():
        if name in HAVE_FLAGS:
            raise InputError(f"{name} has a flag of its own: use --{HAVE_FLAGS[name]}")
        if name not in known:
            hint = recipes.suggestion(name, known, "It takes the fields of peft's LoraConfig.")
            raise InputError(f"--lora_config has a stray key {name!r}. {hint}")
    names = config.lora_target_modules or ["all-linear"]
    given: dict[str, Any] = {
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha or config.lora_rank,
        "lora_dropout": config.lora_dropout,
        "target_modules": "all-linear" if names == ["all-linear"] else names,
        "modules_to_save": config.lora_modules_to_save and list(config.lora_modules_to_save),
        "task_type": "CAUSAL_LM",
    }
    with as_input_error("--lora_config", ValueError, TypeError, ImportError):
        return LoraConfig(**given | (config.lora_config or {}))


def with_new_adapter(
    model: PreTrainedModel, config: RunConfig, lora: LoraConfig, tokens: Collection[int]
) -> PeftModel:
    """`lora` is what the flags ask for, and `tokens` are those whose embeddings are trained too."""
    decoder = model_parts(model)[1]
    paths = {module: path for path, module in model.named_modules()}
    for flag in ("lora_target_modules", "lora_modules_to_save"):
        for name in set(getattr(config, flag) or ()) - {"all-linear"}:
            # peft would pass over a name that matches nothing.
            if not any(_is_called(path, name) for path in paths.values()):
                known = sorted({path.split(".")[-1] for path in paths.values()} - {""})
                listed = ", ".join(each for each in known if not each.isdigit())
                hint = recipes.suggestion(name, known, f"It has {listed}.")
                raise InputError(f"--{flag}: the model has no {name}. {hint}")
    if config.train_vision:
        lora.exclude_modules = lora.exclude_modules or ".*audio.*"
    elif decoder.config is not model.config and not lora.exclude_modules:
        kept = (re.escape(paths[part]) for part in (decoder, model.get_output_embeddings()))
        lora.exclude_modules = rf"(?!({'|'.join(kept)})(\.|$)).*"  # such as a vision tower
    if tokens:
        lora.trainable_token_indices = _token_rows(model, paths, config, sorted(tokens)) or None
    lora_targets.set_default_targets(model, lora, with_towers=config.train_vision)
    if lora.target_parameters:  # `lora_targets.set_dropout` sets it in the layers themselves.
        lora.lora_dropout = 0.0
    return initialised(model, lora)


def initialised(model: PreTrainedModel, settings: PeftConfig) -> PeftModel:
    """The model with an untrained adapter."""
    settings = deepcopy(settings)
    settings.inference_mode, settings.base_model_name_or_path = False, None
    with as_input_error(
        "peft cannot make this adapter", ValueError, TypeError, NotImplementedError
    ):
        adapted: Any = get_peft_model(model, settings)
    return adapted  # type: ignore[no-any-return]


def has_random_start(settings: PeftConfig) -> bool:
    """Whether making the adapter takes a random part out of the base weights."""
    return str(getattr(settings, "init_lora_weights", "")).startswith("pissa_niter")


def random_start(model: nn.Module) -> dict[str, Tensor]:
    """The matrices of a new adapter that has a random start, for `subtract_start`."""
    if not isinstance(model, PeftModel) or not has_random_start(model.active_peft_config):
        return {}
    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    matrix = re.compile(r".*\.lora_([AB]\.weight|embedding_[AB])")
    return {key: x.to("cpu", copy=True) for key, x in weights.items() if matrix.fullmatch(key)}


def subtract_start(folder: Path, start: dict[str, Tensor]) -> None:
    """Rewrite a saved adapter for the base's own weights, as BA - B₀A₀, of twice the rank."""
    weights = load_file(folder / ADAPTER_WEIGHTS)
    for key, initial in start.items():
        is_a = key.removesuffix(".weight").endswith("A")
        weights[key] = torch.cat([weights[key], initial if is_a else -initial], 0 if is_a else 1)
    save_file(weights, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    lora: Any = LoraConfig.from_pretrained(str(folder))
    growth = math.sqrt(2) if lora.use_rslora else 2  # of alpha, so that the scale stays
    lora.init_lora_weights, lora.r, lora.lora_alpha = True, 2 * lora.r, growth * lora.lora_alpha
    lora.rank_pattern = {key: 2 * rank for key, rank in lora.rank_pattern.items()}
    lora.alpha_pattern = {key: growth * alpha for key, alpha in lora.alpha_pattern.items()}
    lora.save_pretrained(str(folder))


def _token_rows(
    model: PreTrainedModel, paths: dict[nn.Module, str], config: RunConfig, tokens: list[int]
) -> dict[str, list[int]]:
    """The layers in which the tokens' rows are trained, unless the whole layer is."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    named = [*(config.lora_modules_to_save or ()), *(config.lora_target_modules or ())]
    layers = [  # Gemma 4 has a second table, of embeddings for each layer.
        layer
        for layer in model_parts(model)[1].modules()
        if isinstance(layer, nn.Embedding) and layer.num_embeddings == embedding.num_embeddings
    ]
    frozen = [x for x in (*layers, head) if not any(_is_called(paths[x], name) for name in named)]
    if embedding.weight is head.weight:
        if (embedding in frozen) != (head in frozen):
            raise InputError(
                "this model ties its embeddings to its head, so to train the rows of single "
                f"tokens, LoRA's flags must name both {paths[embedding]} and {paths[head]}, or "
                "neither"
            )
        frozen = [layer for layer in frozen if layer is not head]  # peft gives it the same rows.
    return {paths[layer]: tokens for layer in frozen}


def _is_called(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")
