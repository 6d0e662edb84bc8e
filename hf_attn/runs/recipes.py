"""Recipes: YAML files of flags. A run's saved settings are one too."""

import argparse
import difflib
import json
from collections.abc import Iterable
from enum import Enum
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from hf_attn.errors import InputError

FORMAT = 1  # of saved settings


def built_in() -> dict[str, Any]:
    files = sorted(resources.files("hf_attn.recipes").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".yaml"): file for file in files if file.name.endswith(".yaml")}


def nearest(name: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]


def as_flags(name: str, parser: argparse.ArgumentParser) -> list[str]:
    """A recipe as flags, so that its values are converted and checked as theirs are."""
    known, flags = vars(parser.parse_args([])), []
    for key, value in _read(name).items():
        if key not in known:
            raise InputError(
                f"recipe {name} has a stray key {key!r}. Did you mean {nearest(str(key), known)}?"
            )
        if value is False and isinstance(known[key], str):
            value = "no"  # which YAML reads as a boolean
        if key == "columns" and isinstance(value, dict):
            value = [f"{ours}={theirs}" for ours, theirs in value.items()]
        if isinstance(value, list):
            flags += [f"--{key}", *map(str, value)] if value else []
        elif value is not None:
            text = json.dumps(value, default=str) if isinstance(value, dict) else value
            flags.append(f"--{key}={text}")
    return flags


def write(file: Path, values: dict[str, Any]) -> None:
    plain = {
        key: value.value if isinstance(value, Enum) else value for key, value in values.items()
    }
    for key in ("model", "chat_template", "output_dir"):
        if plain[key] and Path(plain[key]).exists():
            plain[key] = str(Path(plain[key]).absolute())
    plain["data"] = [str(Path(x).absolute()) if Path(x).exists() else x for x in plain["data"]]
    text = yaml.safe_dump({"format": FORMAT, **plain}, sort_keys=False, allow_unicode=True)
    file.write_text(
        f"# The settings of this run. `hf-attn train` takes this file.\n{text}", "utf-8"
    )


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [str(key.value) for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{twice[0]} is set twice. Keep one.")
        return super().construct_mapping(node, deep)


def _read(name: str) -> dict[Any, Any]:
    file = Path(name) if Path(name).is_file() else built_in().get(name)
    if file is None:
        raise InputError(f"no recipe {name!r}: give a YAML file, or one of {', '.join(built_in())}")
    try:
        recipe = yaml.load(file.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"recipe {name} is not valid YAML in UTF-8: {error}") from error
    if not isinstance(recipe, dict):
        raise InputError(f"recipe {name} must be lines of `flag: value`")
    if (version := recipe.pop("format", FORMAT)) != FORMAT:
        raise InputError(
            f"recipe {name} has format {version}, but hf_attn reads format {FORMAT}. Upgrade it."
        )
    return recipe
