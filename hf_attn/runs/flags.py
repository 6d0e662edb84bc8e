"""Reading a command's settings: our defaults, under a recipe's, under the command line's."""

import argparse
import glob
import json
import os
from collections.abc import Callable, Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

from transformers import HfArgumentParser, TrainingArguments

from hf_attn.errors import InputError
from hf_attn.runs import recipes
from hf_attn.runs.data import Sources
from hf_attn.runs.settings import DEFAULTS, RunSettings, Values
from hf_attn.training import checkpoints
from hf_attn.training.arguments import PackedTrainingArguments

PATHS = ("model", "adapter", "chat_template", "output_dir", *recipes.SOURCES)
# These belong to one launch, and the token is a secret.
NEVER_SAVED = ("overwrite", "resume_from_checkpoint", "local_rank", "hub_token")


class FlagParser(HfArgumentParser):
    """A flag for each field of `RunSettings` and `PackedTrainingArguments`, or `only` some."""

    def __init__(self, command: str, only: Collection[str] | None = None) -> None:
        self.only = only
        self.flags: dict[str, argparse.Action] = {}
        classes: Any = (RunSettings, PackedTrainingArguments)
        super().__init__(
            classes,
            prog=f"hf-attn {command}",
            usage=f"hf-attn {command} {'' if only else '[RECIPE] '}[flags]",
            allow_abbrev=False,
            add_help=False,
        )
        self.set_defaults(**DEFAULTS)
        super().add_argument("-h", "--help", action="help", help="Show the common flags.")
        super().add_argument("--help_all", "--help-all", action="help", help="Show this list.")

    def add_argument(self, *names: str, **options: Any) -> Any:
        name = options.get("dest", names[0].removeprefix("--"))
        if self.only is not None and name not in self.only:
            return None
        if options.get("nargs") == "+":
            options["action"] = "extend"  # so that repeats add up
        if get_origin(options.get("type")) is dict:
            options["type"] = _mapping
        elif options.get("type") == get_args(Sources)[0]:
            options["type"] = _source
        action = super().add_argument(*names, **options)
        self.flags.setdefault(name, action)
        return action

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def defaults(self) -> Values:
        return vars(self.parse_args([]))

    def read(self, argv: list[str], *required: str) -> Values:
        """The value of every flag. `argv` may start with a recipe."""
        recipe = argv[0] if argv and not argv[0].startswith("-") and self.only is None else None
        given = self._given(argv[1:] if recipe else argv)
        values = self.defaults() | (self._from_recipe(recipe) if recipe else {}) | given
        if recipe and "output_dir" not in given:
            values["output_dir"] = _own_folder(Path(recipe), values)
        for name in required:
            present = values[name] or (name == "model" and values["adapter"])
            if not present or present == [""]:
                hint = "" if self.only else ". For a first run, try: hf-attn train quickstart"
                raise InputError(f"--{name} is required{hint}")
        if values["learning_rate"] is None:
            values["learning_rate"] = 2e-4 if values.get("lora_rank") else 2e-5
        return _with_paths(values, os.path.expanduser)

    def worth_saving(self, values: Values) -> Values:
        """All our own settings. Of Trainer's, which vary by version, those that were changed."""
        stock = {setting.name for setting in fields(TrainingArguments)} - DEFAULTS.keys()
        defaults = self.defaults()
        return {
            name: value[0] if name in recipes.SOURCES and len(value or ()) == 1 else value
            for name, value in _with_paths(values, _absolute).items()
            if name not in NEVER_SAVED and (name not in stock or value != defaults[name])
        }

    def _from_recipe(self, name: str) -> Values:
        argv = recipes.as_flags(name, self.flags)
        try:
            return self._given(argv)
        except InputError as error:
            raise InputError(f"recipe {name}: {error}") from None

    def _given(self, argv: list[str]) -> Values:
        unset = argparse.Namespace(**dict.fromkeys(self.defaults()))
        parsed, unknown = self.parse_known_args(argv, unset)
        if unknown and not unknown[0].startswith("-"):
            raise InputError(f"{unknown[0]!r} belongs to no flag. See {self.prog} --help.")
        if unknown:
            known = [f"--{name}" for name in self.flags]
            hint = recipes.suggestion(unknown[0].partition("=")[0], known, recipes.ALL_FLAGS)
            raise InputError(f"unknown flag {unknown[0]}. {hint}")
        return {name: value for name, value in vars(parsed).items() if value is not None}


def _own_folder(recipe: Path, values: Values) -> str | None:
    """Saved settings name the folder that they were written in, which may since have moved."""
    stated, folder = values["output_dir"], recipe.parent
    in_a_run = recipe.name == "settings.yaml" and recipes.saved_in(recipe) is not None
    if not in_a_run or (stated and Path(stated).resolve() == folder.resolve()):
        return stated if stated is None else str(stated)
    resume = values["resume_from_checkpoint"]
    if resume and (resume.lower() in checkpoints.LAST or _lies_in(Path(resume), folder)):
        return str(folder)
    if values["overwrite"] and checkpoints.numbered(folder):
        raise InputError(
            f"{recipe} lies in one run's folder, but names another, {stated}. Say with "
            "--output_dir which one to overwrite."
        )
    return stated if stated is None else str(stated)


def _lies_in(path: Path, folder: Path) -> bool:
    return folder.resolve() in (path.resolve(), path.resolve().parent)


def _mapping(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f'expected JSON such as {{"name": true}}, got {text}')
    return value


def _source(text: str) -> str | dict[str, object]:
    return _mapping(text) if text.startswith("{") and not os.path.exists(text) else text


def _with_paths(values: Values, change: Callable[[str], str]) -> Values:
    def changed(value: object) -> object:
        if isinstance(value, list):
            return list(map(changed, value))
        if isinstance(value, dict):
            return {key: changed(x) if key == "path" else x for key, x in value.items()}
        return change(value) if isinstance(value, str) and value else value

    return {name: changed(value) if name in PATHS else value for name, value in values.items()}


def _absolute(name: str) -> str:
    """The same files from any folder. A name on the Hub stays as it is."""
    if os.path.exists(name):
        return str(Path(name).absolute())
    return os.path.join(glob.escape(os.getcwd()), name) if glob.glob(name, recursive=True) else name
