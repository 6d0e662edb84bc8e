"""The settings of `train` and `inspect`: our defaults, under a recipe's, under the flags."""

import argparse
from dataclasses import dataclass, fields
from typing import Any

import torch
from transformers import HfArgumentParser, TrainingArguments, get_scheduler

from hf_attn.errors import InputError
from hf_attn.runs import recipes
from hf_attn.runs.data import DataSettings, Sources
from hf_attn.training.arguments import PackedTrainingArguments, flag

DEFAULTS = {  # where we differ from PackedTrainingArguments
    "num_train_epochs": 1,
    "logging_steps": 10,
    "ddp_find_unused_parameters": False,
    "share_prefixes": True,
    # None is settled once the device and the kind of training are known.
    "learning_rate": None,
    "bf16": None,
    "fp16": None,
}
Values = dict[str, Any]


@dataclass(kw_only=True)
class RunSettings(DataSettings):
    model: str = flag("", "A model's name on the Hub, or its folder.")
    chat_template: str | None = flag(None, "A Jinja file to use as the chat template.")
    objective: str = flag("sft", "dpo trains on preference pairs.", choices=("sft", "dpo"))
    dpo_beta: float = flag(0.1, "How strongly DPO holds on to the reference.")
    lora_rank: int = flag(16, "The rank of LoRA on all linear layers. 0 trains every weight.")
    lora_alpha: int | None = flag(None, "LoRA's alpha. The default is the rank.")
    load_in_4bit: bool = flag(False, "Quantise the frozen weights with bitsandbytes (QLoRA).")
    merge: bool = flag(False, "Also save the model with its adapter merged, in OUTPUT_DIR/merged.")
    shard: bool = flag(False, "Shard weights and optimizer over the processes, with FSDP2.")
    tp_size: int = flag(1, "Split each layer over this many processes, and shard over the rest.")
    overwrite: bool = flag(False, "Replace an earlier run in output_dir.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_rank < 0:
            raise InputError(f"--lora_rank cannot be negative, got {self.lora_rank}")
        for name in ("lora_alpha", "tp_size", "dpo_beta"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise InputError(f"--{name} must be positive, got {getattr(self, name)}")
        dpo, sharded = self.objective == "dpo", self.shard or self.tp_size > 1
        needs_lora = {"objective dpo": dpo, "load_in_4bit": self.load_in_4bit, "merge": self.merge}
        for name, asked in needs_lora.items():
            if asked and not self.lora_rank:
                raise InputError(f"--{name} needs an adapter: set --lora_rank above 0")
        if self.load_in_4bit and sharded:
            raise InputError("4-bit weights cannot be sharded: unset --shard and --tp_size")


class _Parser(HfArgumentParser):
    @staticmethod
    def _parse_dataclass_field(parser: argparse.ArgumentParser, field: Any) -> None:
        if field.type == Sources | None:
            parser.add_argument(f"--{field.name}", nargs="+", **field.metadata)
        else:
            HfArgumentParser._parse_dataclass_field(parser, field)


def make_parser(command: str, usage: str) -> argparse.ArgumentParser:
    classes: Any = (RunSettings, PackedTrainingArguments)
    parser = _Parser(
        classes,
        prog=f"hf-attn {command}",
        usage=f"hf-attn {command} [RECIPE] {usage} [flags]",
        description=f"RECIPE is a YAML file of flags, or one of: {', '.join(recipes.built_in())}.",
        allow_abbrev=False,
    )
    parser.set_defaults(**DEFAULTS)
    # Our own flags stay at the top of --help, and Trainer's move below them.
    stock = {setting.name for setting in fields(TrainingArguments)} - {"output_dir"}
    listed = parser._optionals._group_actions
    theirs = parser.add_argument_group("flags of transformers.TrainingArguments")
    theirs._group_actions += [action for action in listed if action.dest in stock]
    listed[:] = [action for action in listed if action.dest not in stock]
    return parser


def read_values(parser: argparse.ArgumentParser, argv: list[str], *required: str) -> Values:
    if argv and not argv[0].startswith("-"):
        argv = recipes.as_flags(argv[0], parser) + argv[1:]
    parsed, unknown = parser.parse_known_args(argv)
    values = vars(parsed)
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0]
        raise InputError(
            f"unknown flag {unknown[0]}. Did you mean --{recipes.nearest(name, values)}?"
        )
    for name in ("model", "data", *required):
        if not values[name]:
            raise InputError(
                f"--{name} is required. For a first run, try: hf-attn train quickstart"
            )
    if values["learning_rate"] is None:
        values["learning_rate"] = 2e-4 if values["lora_rank"] else 2e-5
    return values


def build(values: Values) -> tuple[RunSettings, PackedTrainingArguments]:
    run = RunSettings(**{setting.name: values[setting.name] for setting in fields(RunSettings)})
    names = {setting.name for setting in fields(PackedTrainingArguments)}
    given = {name: value for name, value in values.items() if name in names}
    # Without use_cpu, several CPU processes would each train a model of their own.
    given["use_cpu"] = given["use_cpu"] or not torch.accelerator.is_available()
    on_cuda = torch.cuda.is_available() and not given["use_cpu"]
    if on_cuda and given["bf16"] is None and given["fp16"] is None:
        given["bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"] = True
    given["bf16"], given["fp16"] = bool(given["bf16"]), bool(given["fp16"])
    if given["max_steps"] < 1 and not given["num_train_epochs"] > 0:
        raise InputError(f"--num_train_epochs must be positive, got {given['num_train_epochs']}")
    if given["metric_for_best_model"] not in (None, "loss", "eval_loss"):
        raise InputError("--metric_for_best_model can only be loss, which is all that is measured")
    try:
        args = PackedTrainingArguments(**given)
        dummy = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
        extra: Any = args.lr_scheduler_kwargs
        get_scheduler(args.lr_scheduler_type, dummy, 0, 10**9, extra)
    except TypeError as error:  # how transformers reports a wrong or missing key in a mapping
        raise InputError(f"a setting such as lr_scheduler_kwargs is wrong: {error}") from error
    return run, args


def worth_saving(values: Values, parser: argparse.ArgumentParser) -> Values:
    """All our own settings. Of Trainer's, which vary by version, those that were changed."""
    stock = {setting.name for setting in fields(TrainingArguments)} - DEFAULTS.keys()
    untouched = vars(parser.parse_args([]))
    return {
        name: value
        for name, value in values.items()
        if name not in ("overwrite", "resume_from_checkpoint")
        and (name not in stock or value != untouched[name])
    }
