"""The settings of `hf-attn train`: our defaults, under a recipe's, under the flags."""

import argparse
import difflib
import json
from dataclasses import dataclass, field, fields
from importlib import resources
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import HfArgumentParser, TrainingArguments

DEFAULTS = {  # where we differ from TrainingArguments
    "num_train_epochs": 1,
    "logging_steps": 10,
    "ddp_find_unused_parameters": False,
    # None is settled once the device and the kind of training are known.
    "learning_rate": None,
    "bf16": None,
    "fp16": None,
}


def _flag(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(kw_only=True)
class RunSettings:
    model: str = _flag("", "A model's name on the Hub, or its folder.")
    data: str = _flag("", "A JSON Lines file of messages, prompt and completion, or text.")
    lora_rank: int = _flag(16, "The rank of LoRA on all linear layers. 0 trains every weight.")
    holdout: int = _flag(0, "Keep this many samples out of training, to measure the loss on.")
    max_samples: int | None = _flag(None, "Use only this many samples, drawn at random.")
    overwrite: bool = _flag(False, "Allow an output_dir that already holds files.")

    def __post_init__(self) -> None:
        for name in ("lora_rank", "holdout", "max_samples"):
            if (getattr(self, name) or 0) < 0:
                raise ValueError(f"--{name} cannot be negative, got {getattr(self, name)}")


def parse(argv: list[str]) -> tuple[RunSettings, TrainingArguments]:
    classes: Any = (RunSettings, TrainingArguments)
    parser = HfArgumentParser(
        classes,
        prog="hf-attn train",
        usage="hf-attn train [RECIPE] --model M --data D --output_dir O [flags]",
        description=f"RECIPE is a YAML file of flags, or one of: {', '.join(_built_in())}.",
    )
    parser.set_defaults(**DEFAULTS)
    if argv and not argv[0].startswith("-"):
        argv = _recipe_flags(argv[0], parser) + argv[1:]
    values = vars(parser.parse_args(argv))
    for name in ("model", "data", "output_dir"):
        if not values[name]:
            raise ValueError(
                f"--{name} is required. For a first run, try: hf-attn train quickstart"
            )
    run = RunSettings(**{setting.name: values.pop(setting.name) for setting in fields(RunSettings)})
    if values["learning_rate"] is None:
        values["learning_rate"] = 2e-4 if run.lora_rank else 2e-5
    values["include_num_input_tokens_seen"] = "all"  # the printed speed needs it
    _settle_device(values)
    return run, TrainingArguments(**values)


def _settle_device(values: dict[str, Any]) -> None:
    # Without use_cpu, several CPU processes would each train a model of their own.
    values["use_cpu"] = values["use_cpu"] or not torch.accelerator.is_available()
    if values["use_cpu"]:
        values["dataloader_pin_memory"] = False
    elif torch.cuda.is_available() and values["bf16"] is None and values["fp16"] is None:
        values["bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"] = True
    values["bf16"], values["fp16"] = bool(values["bf16"]), bool(values["fp16"])


def _built_in() -> dict[str, Any]:
    folder = resources.files("hf_attn.recipes")
    files = (file for file in folder.iterdir() if file.name.endswith(".yaml"))
    return {file.name.removesuffix(".yaml"): file for file in files}


def _recipe_flags(name: str, parser: argparse.ArgumentParser) -> list[str]:
    """A recipe as flags, so that its values are converted and checked as theirs are."""
    file = Path(name) if Path(name).is_file() else _built_in().get(name)
    if file is None:
        raise ValueError(
            f"no recipe {name!r}: give a YAML file, or one of {', '.join(_built_in())}"
        )
    try:
        recipe = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"recipe {name} is not valid YAML: {error}") from error
    if not isinstance(recipe, dict):
        raise ValueError(f"recipe {name} must be lines of `flag: value`")
    known, flags = list(vars(parser.parse_args([]))), []
    for key, value in recipe.items():
        if key not in known:
            nearest = difflib.get_close_matches(str(key), known, n=1, cutoff=0)[0]
            raise ValueError(f"recipe {name} has an unknown key {key!r}. Did you mean {nearest}?")
        if value is False and isinstance(parser.get_default(key), str):
            value = "no"  # which YAML reads as a boolean
        if isinstance(value, list):
            flags += [f"--{key}", *map(str, value)]
        elif value is not None:
            flags.append(f"--{key}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags
