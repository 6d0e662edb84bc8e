"""Describes what a checkout of hf_attn documents: its names, signatures, flags and recipes."""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import re
from importlib import resources
from pathlib import Path
from unittest import mock

import yaml
from transformers import TrainingArguments

import hf_attn
from hf_attn.cli import main as cli
from hf_attn_help import HELP

COMMANDS = ["train", "inspect", "eval", "generate", "merge", "check", "doctor", "bench"]
# These vary with the version of transformers, so they are not ours to promise.
STOCK_SETTINGS = {field.name for field in dataclasses.fields(TrainingArguments)}
# Users get these from hf_attn, and never make one.
NEVER_CALLED = {"DPMetadata", "ForwardContext", "ForwardMode", "UnsupportedError"}


def parameters(function):
    """Each parameter's name, mapped to its kind and the text of its default (None without one)."""
    return {
        name: [each.kind.name, None if each.default is each.empty else repr(each.default)]
        for name, each in inspect.signature(function).parameters.items()
    }


def members(cls):
    """The public attributes that hf_attn itself gives a class."""
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    ours = [base for base in cls.__mro__ if base.__module__.startswith("hf_attn")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith("_"))


def flags(command):
    """Each spelling of a command's own flags, mapped to its choices (None if it takes anything)."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        cli.main([command, "--help_all" if command in HELP else "--help"])
    parser = print_help.call_args.args[0]
    takes_stock_settings = command in ("train", "inspect")
    return {
        spelling: action.choices and sorted(action.choices)
        for action in parser._actions
        if not (takes_stock_settings and action.dest.removeprefix("no_") in STOCK_SETTINGS)
        for spelling in action.option_strings or [action.dest]
    }


def recipes():
    """The keys of each built-in recipe."""
    files = sorted(resources.files("hf_attn.recipes").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".yaml"): list(yaml.safe_load(file.read_text()))
        for file in files
        if file.name.endswith(".yaml")
    }


def documented_words():
    """The words that the manual sets as code."""
    root = Path(hf_attn.__file__).parents[1]
    pages = [root / "README.md", *root.glob("docs/*.md")]
    manual = "".join(page.read_text() for page in pages if page.name != "architecture.md")
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", manual, re.S))))


def describe():
    words = documented_words()
    public = {name: getattr(hf_attn, name) for name in hf_attn.__all__}
    classes = {name: value for name, value in public.items() if inspect.isclass(value)}
    named = {
        name: [member for member in members(cls) if member in words]
        for name, cls in classes.items()
    }
    named["PackedTrainer"] = []  # Its members are Trainer's.
    functions = {name: value for name, value in public.items() if name not in NEVER_CALLED}
    for name, cls in classes.items():
        methods = {f"{name}.{member}": getattr(cls, member, None) for member in named[name]}
        functions |= {key: x for key, x in methods.items() if inspect.isroutine(x) and callable(x)}
    signatures = {
        name: {
            parameter: [kind, default]
            for parameter, (kind, default) in parameters(function).items()
            if parameter in words or default is None
        }
        for name, function in functions.items()
    }
    del signatures["PackedTrainer"]["objective"]  # The manual means the flag of that name.
    for name in STOCK_SETTINGS:
        signatures["PackedTrainingArguments"].pop(name, None)
    return {
        "names": list(public),
        "members": named,
        "signatures": signatures,
        "flags": {command: flags(command) for command in COMMANDS},
        "recipes": recipes(),
    }
