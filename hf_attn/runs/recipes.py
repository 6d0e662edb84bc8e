"""Recipes: YAML files of flags. The settings that a run saves are a recipe too.

YAML would read `1.10`, `010` and `2026_12_25` as numbers, and `1e-6` as text. So a value is handed
to its flag as the text that was written, and only the values inside a mapping are typed here.
"""

import argparse
import difflib
import glob
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from transformers.hf_argparser import string_to_bool

from hf_attn.errors import InputError, as_input_error

SETTINGS, RESUME = "settings.yaml", "--resume_from_checkpoint last"
FORMAT = 1  # of saved settings
HEADER = "# The settings of this run. `hf-attn train` takes this file.\n"
ALL_FLAGS = "--help_all lists every flag. See also docs/cli.md#keys-of-other-tools."
SOURCES = ("data", "eval_data")
PATHS = ("model", "adapter", "chat_template", "output_dir", *SOURCES)
# These belong to one launch, and the token is a secret.
NEVER_SAVED = (
    "overwrite",
    "resume_from_checkpoint",
    "local_rank",
    "hub_token",
    "trust_remote_code",
)
# What the settings of earlier releases mean by leaving these out. All later ones state them.
EARLIER_DEFAULTS = {"keep_copies_together": False, "quantise_experts": False}
MAX_SIZE, MAX_DEPTH = 2**20, 32
TOO_LARGE = (
    f"is beyond the limit of {MAX_SIZE:,} characters and {MAX_DEPTH} levels, with its aliases "
    "written out"
)
TEXT_KEYS = ("path", "split", "columns")  # of a source, whose names may look like numbers
NUMBER = re.compile(r"[-+]?((0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)(\.\d*)?|\.\d+)([eE][-+]?\d+)?$")
# Text that is copied from a page brings these. YAML takes them for part of a key or of a value.
ODD_SPACE = "[\xa0\u2000-\u200b\u202f\u3000]"
MISPLACED_SPACE = re.compile(
    rf"""[ -]*{ODD_SPACE}|[^#'"]*([:,[{{] *{ODD_SPACE}|{ODD_SPACE} *([:#]|$))"""
)
BOOLEANS = yaml.SafeLoader.bool_values
OTHER_TOOLS = {  # our setting, and its keys in Axolotl, LLaMA-Factory and TRL
    "model": "base_model model_name_or_path",
    "revision": "revision_of_model model_revision",
    "adapter": "lora_model_dir adapter_name_or_path",
    "data": "datasets dataset dataset_name dataset_dir pretraining_dataset",
    "data_weights": "interleave_probs",
    "eval_data": "test_datasets eval_dataset dataset_test_split",
    "split": "dataset_train_split",
    "columns": "field_messages field_instruction field_output dataset_text_field",
    "holdout": "val_set_size val_size",
    "chat_template": "template chat_template_jinja chat_template_path",
    "add_tokens": "tokens special_tokens add_special_tokens",
    "train_on": "train_on_inputs train_on_prompt mask_history roles_to_train assistant_only_loss "
    "completion_only_loss",
    "max_length": "sequence_len cutoff_len max_seq_length",
    "overlong": "excess_length_strategy truncation_mode",
    "lora_rank": "lora_r finetuning_type use_peft",
    "lora_target_modules": "lora_target lora_target_linear",
    "lora_modules_to_save": "additional_target",
    "lora_config": "peft_use_dora peft_use_rslora use_dora use_rslora",
    "load_in_4bit": "quantization_bit",
    "tokens_per_step": "micro_batch_size",
    "num_train_epochs": "num_epochs",
    "learning_rate": "lr",
    "lr_scheduler_type": "lr_scheduler",
    "optim": "optimizer",
    "warmup_steps": "warmup_ratio",
    "objective": "rl stage pref_loss",
    "dpo_beta": "rl_beta pref_beta beta",
    "dpo_loss": "loss_type",
    "dpo_sft_weight": "rpo_alpha pref_ftx",
    "early_stopping_patience": "early_stopping_steps",
    "overwrite": "overwrite_output_dir",
    "shard": "fsdp_version",
    "context_parallel": "context_parallel_size sequence_parallel_degree",
}
NOT_NEEDED = (
    "sample_packing eval_sample_packing pad_to_sequence_len flash_attention packing neat_packing "
    "flash_attn padding_free attn_implementation plot_loss"
).split()


def built_in() -> dict[str, Path]:
    files = sorted(Path(str(resources.files("hf_attn.recipes"))).glob("*.yaml"))
    return {file.stem: file for file in files}


def suggestion(name: str, known: Iterable[str], otherwise: str) -> str:
    """A question about the closest known name, if one is close.

    >>> suggestion("sed", ["seed"], "See the list."), suggestion("cut", ["seed"], "See the list.")
    ('Did you mean seed?', 'See the list.')
    """
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.7)
    return f"Did you mean {close[0]}?" if close else otherwise


def as_flags(name: str, flags: Mapping[str, argparse.Action]) -> list[str]:
    """The command line that a recipe stands for, given each setting's flag."""
    file = Path(name) if Path(name).is_file() else built_in().get(name)
    if file is None:
        raise InputError(f"no recipe {name!r}: give a YAML file, or one of {', '.join(built_in())}")
    if file.stat().st_size > MAX_SIZE:
        raise InputError(f"recipe {name} {TOO_LARGE}")
    with as_input_error(f"recipe {name} is not valid YAML in UTF-8", yaml.YAMLError, OSError):
        _check_spaces(name, content := file.read_bytes())
        with as_input_error(f"recipe {name} {TOO_LARGE}", RecursionError):
            root = yaml.compose(content, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"recipe {name} must be lines of `flag: value`")
        _check_size(name, root)
        nodes = _entries(root)
        if "format" in nodes and (version := _value(nodes.pop("format"))) != FORMAT:
            raise InputError(
                f"recipe {name} has format {version}, but hf_attn reads format {FORMAT}. "
                "Upgrade it."
            )
        if stray := [key for key in nodes if key not in flags]:
            hints = "".join(f"\n  {key!r}. {_hint(key, flags)}".rstrip() for key in stray)
            raise InputError(f"recipe {name} has stray keys:{hints}\n{ALL_FLAGS}")
        if "trust_remote_code" in nodes and _value(nodes["trust_remote_code"]):
            raise InputError(
                f"recipe {name} sets trust_remote_code, which a file may not do. Remove that line, "
                "and give --trust_remote_code on the command line."
            )
        texts = {key: _texts(node, flags[key]) for key, node in nodes.items()}
    for key, several in texts.items():
        if len(several) > 1 and flags[key].nargs != "+":
            raise InputError(f"recipe {name} gives a list for {key}, which takes one value")
    return [f"--{key}={text}" for key, several in texts.items() for text in several]


def as_settings(flags: Mapping[str, Any]) -> str:
    """The text of a run's saved settings, which find their files from any folder."""
    saved: dict[str, object] = {"format": FORMAT}
    for name, value in with_paths(flags, absolute).items():
        if name not in NEVER_SAVED:
            saved[name] = value[0] if name in SOURCES and len(value or ()) == 1 else value
    return HEADER + yaml.dump(saved, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def saved_in(file: Path) -> dict[str, Any] | None:
    """What `file` holds, if it is the settings that a run saved."""
    try:
        saved = yaml.safe_load(file.read_bytes()) if file.stat().st_size <= MAX_SIZE else None
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return None
    return saved if isinstance(saved, dict) and {"format", "lora_rank"} <= saved.keys() else None


def resume_command(folder: Path) -> str:
    return f"hf-attn train {shlex.quote(str(folder / SETTINGS))} {RESUME}"


def is_from_earlier_release(saved: Mapping[str, object]) -> bool:
    return EARLIER_DEFAULTS.keys().isdisjoint(saved)


def with_paths(flags: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    def changed(value: object) -> object:
        if isinstance(value, list):
            return list(map(changed, value))
        if isinstance(value, dict):
            return {key: changed(x) if key == "path" else x for key, x in value.items()}
        return change(value) if isinstance(value, str) and value else value

    return {name: changed(value) if name in PATHS else value for name, value in flags.items()}


def _hint(key: str, known: Iterable[str]) -> str:
    if key in NOT_NEEDED:
        return "Nothing needs setting for this here."
    return f"Here that is {ours}." if (ours := our_name(key)) else suggestion(key, known, "")


def our_name(key: str) -> str | None:
    """That of a setting which other tools call `key`."""
    return next((ours for ours, theirs in OTHER_TOOLS.items() if key in theirs.split()), None)


def absolute(name: str) -> str:
    """A name on the Hub stays as it is."""
    if os.path.exists(name):
        return str(Path(name).absolute())
    return os.path.join(glob.escape(os.getcwd()), name) if glob.glob(name, recursive=True) else name


def _check_size(name: str, root: yaml.Node) -> None:
    """With its aliases written out, as a few lines of those can stand for terabytes."""
    size, waiting = 0, [(root, 1)]
    while waiting:
        node, depth = waiting.pop()
        if isinstance(node, yaml.ScalarNode):
            size += len(node.value)
        else:
            inner = node.value if isinstance(node, yaml.SequenceNode) else chain(*node.value)
            waiting += [(each, depth + 1) for each in inner]
        size += 1
        if size > MAX_SIZE or depth > MAX_DEPTH:
            raise InputError(f"recipe {name} {TOO_LARGE}")


def _check_spaces(name: str, content: bytes) -> None:
    lines = content.decode(json.detect_encoding(content), "replace").splitlines()
    for number, line in enumerate(lines, start=1):
        if MISPLACED_SPACE.match(line):
            raise InputError(
                f"recipe {name}, line {number}: {line!a} has a non-breaking or invisible space. "
                "Type a plain one."
            )


def _texts(node: yaml.Node, flag: argparse.Action) -> list[str]:
    """The values that follow the flag."""
    if isinstance(node, yaml.SequenceNode):
        values = [_value(item, as_text=isinstance(item, yaml.ScalarNode)) for item in node.value]
        return [x if isinstance(x, str) else json.dumps(x) for x in values if x is not None]
    if isinstance(node, yaml.MappingNode):
        if flag.dest == "columns":
            columns = _value(node, as_text=True)
            return [f"{ours}={theirs}" for ours, theirs in columns.items() if theirs is not None]
        return [json.dumps(_value(node))]
    if (text := _value(node, as_text=True)) is None:
        return []
    if flag.type is string_to_bool:  # which does not know `on` and `off`
        return [str(BOOLEANS.get(text.lower(), text))]
    if "no" in (flag.choices or ()) and BOOLEANS.get(text.lower()) is False:
        return ["no"]
    has_words = flag.nargs == "+" and flag.dest not in SOURCES and not getattr(node, "style", None)
    if has_words and (flag.dest != "columns" or all("=" in word for word in text.split())):
        return list(text.split())
    return [text]


def _value(node: yaml.Node, *, as_text: bool = False) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, as_text=as_text) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        entries = _entries(node).items()
        return {key: _value(item, as_text=as_text or key in TEXT_KEYS) for key, item in entries}
    text = node.value
    if node.tag.endswith(":null"):
        return None
    if as_text or getattr(node, "style", None):  # A style is quotes, or a block.
        return text
    if NUMBER.match(text):
        return float(text) if re.search("[.eE]", text) else int(text)
    return BOOLEANS.get(text.lower(), text)


def _entries(node: yaml.MappingNode) -> dict[str, yaml.Node]:
    keys = [str(key.value) for key, _ in node.value]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise yaml.YAMLError(f"{twice[0]} is set twice. Keep one.")
    merged = yaml.MappingNode(node.tag, list(node.value))
    yaml.SafeLoader("").flatten_mapping(merged)  # which follows `<<: *name`
    return {str(key.value): value for key, value in merged.value}


class _Dumper(yaml.SafeDumper):
    """Quotes the text that would be read back as a number."""


_Dumper.add_multi_representer(Enum, lambda dumper, member: dumper.represent_data(member.value))
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", NUMBER, list("-+.0123456789"))
