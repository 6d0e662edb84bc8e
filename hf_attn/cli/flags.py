"""From a command line to a `RunConfig`: flags, over a recipe, over what an earlier run saved."""

import argparse
import json
import os
from collections.abc import Collection
from datetime import date
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

from transformers import HfArgumentParser

from hf_attn.errors import InputError
from hf_attn.runs import recipes
from hf_attn.runs.config import DEFAULTS, Flags, RunConfig, is_fixed_on_resume
from hf_attn.runs.data import Sources
from hf_attn.runs.folder import inherited_flags, place_to_resume
from hf_attn.runs.recipes import SETTINGS
from hf_attn.training import checkpoints
from hf_attn.training.arguments import PackedTrainingArguments


class FlagParser(HfArgumentParser):
    """A flag for each field of `RunConfig` and `PackedTrainingArguments`.

    Args:
        only: For a command that uses a run's result, the settings that it has. It takes no recipe.
    """

    def __init__(self, command: str, only: Collection[str] | None = None) -> None:
        self.only = only
        self.inherited: dict[str, Any] = {}  # what `read` has taken from a result
        self.flags: dict[str, argparse.Action] = {}
        classes: Any = (RunConfig, PackedTrainingArguments)
        super().__init__(
            classes,
            prog=f"hf-attn {command}",
            usage=f"hf-attn {command} {'' if only else '[RECIPE] '}[flags]",
            allow_abbrev=False,
            add_help=False,
        )
        super().add_argument("-h", "--help", action="help", help="Show the common flags.")
        super().add_argument("--help_all", "--help-all", action="help", help="Show this list.")

    def add_argument(self, *names: str, **options: Any) -> Any:
        name = options.get("dest", names[0].removeprefix("--"))
        is_repeat = name in self.flags and "dest" not in options  # RunConfig's comes first.
        is_unwanted = self.only is not None and name in DEFAULTS and name not in self.only
        if is_repeat or is_unwanted or name == "trainer":
            return None
        if options.get("nargs") == "+" or name == "report_to":
            options |= {"nargs": "+", "action": "extend"}  # so that repeats add up
        if get_origin(options.get("type")) is dict:
            options["type"] = _mapping
        elif options.get("type") == get_args(Sources)[0]:
            options["type"] = _source
        if name in DEFAULTS:
            options["default"] = None  # so that it shows which were given
        action = super().add_argument(*names, **options)
        self.flags.setdefault(name, action)
        return action

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def read(self, argv: list[str], *required: str) -> tuple[RunConfig, argparse.Namespace]:
        """The settings, and the command's own flags. `argv` may start with a recipe."""
        recipe = argv[0] if argv and not argv[0].startswith("-") and self.only is None else None
        given = self._given(argv[1:] if recipe else argv)
        own = {name: given.pop(name, None) for name in self.flags if name not in DEFAULTS}
        if self.only is None:
            flags = self._for_training(recipe, given)
        else:
            self.inherited = {k: x for k, x in inherited_flags(given).items() if k in self.only}
            flags = self.inherited | given
        for name in required:
            present = flags.get(name) or (name == "model" and flags.get("adapter"))
            if not present or present == [""]:
                hint = "" if self.only else ". For a first run, try: hf-attn train quickstart"
                raise InputError(f"--{name} is required{hint}")
        if flags.get("columns") == [""]:
            flags = {**flags, "columns": None}
        return RunConfig.from_flags(flags), argparse.Namespace(**own)

    def _for_training(self, recipe: str | None, given: dict[str, Any]) -> Flags:
        """The command line's flags, over the recipe's, over those of a run that is resumed."""
        from_recipe = self._from_recipe(recipe) if recipe else {}
        if recipe and "output_dir" not in given and _was_moved(Path(recipe), from_recipe | given):
            from_recipe["output_dir"] = str(Path(recipe).parent)
        today = {"template_date": date.today().isoformat()}
        if (file := _settings_to_resume(from_recipe | given)) is None:
            return _over(today | from_recipe, given)

        saved = self._from_recipe(str(file))
        if "num_train_epochs" in given:  # which a saved number of steps would overrule
            given = {"max_steps": DEFAULTS["max_steps"], **given}
        if recipe and not Path(recipe).is_file():
            # A built-in recipe must not undo the run's flags, but may show that it is another.
            from_recipe = {
                name: x
                for name, x in from_recipe.items()
                if is_fixed_on_resume(name) or name == "output_dir"
            }
        flags = _over(_over(today | saved | {"output_dir": ""}, from_recipe), given)
        before, now = (DEFAULTS | RunConfig.from_flags(x).as_flags() for x in (saved, flags))
        for name in filter(is_fixed_on_resume, now):
            if before[name] != now[name]:
                raise InputError(
                    f"cannot resume: {name} was {before[name]} and is now {now[name]}. To go on "
                    f"as before: {recipes.resume_command(file.parent)}"
                )
        return flags

    def _from_recipe(self, name: str) -> dict[str, Any]:
        argv = recipes.as_flags(name, self.flags)
        try:
            flags = self._given(argv)
        except InputError as error:
            raise InputError(f"recipe {name}: {error}") from None
        saved = recipes.saved_in(file := Path(name))
        if saved and recipes.is_from_earlier_release(saved):
            day = date.fromtimestamp(file.stat().st_mtime).isoformat()
            flags = recipes.EARLIER_DEFAULTS | {"template_date": day} | flags
            if flags.get("fsdp"):  # accelerate's, which --shard has replaced
                flags = {key: x for key, x in flags.items() if "fsdp" not in key} | {"shard": True}
        return {name: value for name, value in flags.items() if name in DEFAULTS}

    def _given(self, argv: list[str]) -> dict[str, Any]:
        parsed, unknown = self.parse_known_args(argv)
        if unknown and not unknown[0].startswith("-"):
            raise InputError(f"{unknown[0]!r} belongs to no flag. See {self.prog} --help.")
        if unknown:
            known = [f"--{name}" for name in self.flags]
            flag = unknown[0].partition("=")[0]
            if (ours := recipes.our_name(flag.lstrip("-").replace("-", "_"))) in self.flags:
                flag = f"--{ours}"
            hint = recipes.suggestion(flag, known, recipes.ALL_FLAGS)
            raise InputError(f"unknown flag {unknown[0]}. {hint}")
        flags = {name: value for name, value in vars(parsed).items() if value is not None}
        return recipes.with_paths(flags, os.path.expanduser)


def _over(under: Flags, over: Flags) -> dict[str, Any]:
    """The values of `over`, and else of `under`. A revision holds only for its own model."""
    flags = {**under, **over}
    if "model" in under and flags["model"] != under["model"] and "revision" not in over:
        flags.pop("revision", None)
    return flags


def _settings_to_resume(flags: Flags) -> Path | None:
    """The saved settings of the run that goes on, if any does."""
    if (place := place_to_resume(flags)) is None:
        return None
    is_checkpoint = (place / checkpoints.STATE).exists()
    file = (place.absolute().parent if is_checkpoint else place) / SETTINGS
    return file if recipes.saved_in(file) else None


def _was_moved(recipe: Path, flags: Flags) -> bool:
    """Whether these are a run's saved settings, and it goes on in another folder than they name."""
    stated, folder = flags.get("output_dir"), recipe.parent.resolve()
    is_saved = recipe.name == SETTINGS and recipes.saved_in(recipe) is not None
    if not is_saved or (stated and Path(stated).resolve() == folder):
        return False
    place = place_to_resume({**flags, "output_dir": folder})
    if place and folder in (place.resolve(), place.resolve().parent):
        return True
    if flags.get("overwrite") and checkpoints.numbered(folder):
        raise InputError(
            f"{recipe} lies in one run's folder, but names another, {stated}. Say with "
            "--output_dir which one to overwrite."
        )
    return False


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
