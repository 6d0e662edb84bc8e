"""The settings of a command, checked before anything slow is loaded."""

import inspect
import math
from dataclasses import dataclass, fields
from typing import Any

import torch
from accelerate.utils import DynamoBackend
from torch.utils.checkpoint import checkpoint
from transformers import get_scheduler

from hf_attn.errors import InputError, as_input_error
from hf_attn.runs.data import DataSettings
from hf_attn.training.arguments import PackedTrainingArguments, flag

DEFAULTS = {  # where we differ from PackedTrainingArguments
    "num_train_epochs": 1,
    "logging_steps": 10,
    "ddp_find_unused_parameters": False,
    "share_prefixes": True,
    "do_train": True,
    # None is settled once the device and the kind of training are known.
    "learning_rate": None,
    "bf16": None,
    "fp16": None,
    "torch_compile": None,
}
UPPER_LIMITS = {"seed": 2**32, "label_smoothing_factor": 1, "neftune_noise_alpha": math.inf}
Values = dict[str, Any]  # by the name of each flag


@dataclass(kw_only=True)
class RunSettings(DataSettings):
    """The flags that are not Trainer's. Each is a key of recipes too."""

    model: str = flag("", "A model's name on the Hub, or its folder.")
    adapter: str | None = flag(None, "An adapter to start from. The model defaults to its base.")
    chat_template: str | None = flag(
        None, "The chat template: a Jinja file, a tokenizer's JSON file, or another model's name."
    )
    add_tokens: list[str] | None = flag(None, "Tokens to add, if they are new, and to train.")
    objective: str = flag("sft", "dpo trains on preference pairs.", choices=("sft", "dpo"))
    dpo_beta: float = flag(0.1, "How strongly DPO holds on to the reference.")
    dpo_loss: str = flag("sigmoid", "The loss on a pair's margin.", choices=("sigmoid", "ipo"))
    dpo_label_smoothing: float = flag(0.0, "The share of pairs that are taken to be mislabelled.")
    dpo_sft_weight: float = flag(0.0, "The weight of a next-token loss on the chosen answers.")
    lora_rank: int = flag(16, "The rank of LoRA. 0 trains every weight.")
    lora_alpha: int | None = flag(None, "LoRA's alpha. The default is the rank.")
    lora_dropout: float = flag(0.0, "The dropout on LoRA's inputs.")
    lora_target_modules: list[str] | None = flag(None, "The layers to adapt. Unset: all linear.")
    lora_modules_to_save: list[str] | None = flag(None, "Modules to train whole, such as lm_head.")
    lora_config: dict[str, Any] | None = flag(None, "Any other settings of LoraConfig, as JSON.")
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
        if not 0 <= self.lora_dropout < 1:
            raise InputError(f"--lora_dropout must be from 0 to below 1, got {self.lora_dropout}")
        if "" in (self.add_tokens or ()):
            raise InputError("--add_tokens has an empty token")
        for name in ("load_in_4bit", "merge"):
            if getattr(self, name) and not self.lora_rank:
                raise InputError(f"--{name} needs an adapter: set --lora_rank above 0")
        if self.adapter and not self.lora_rank:
            raise InputError(
                "--adapter goes on training an adapter, but --lora_rank 0 trains every weight. "
                "For that, run hf-attn merge first, and give its result as --model."
            )
        if self.load_in_4bit and (self.shard or self.tp_size > 1):
            raise InputError("4-bit weights cannot be sharded: unset --shard and --tp_size")


def run_settings(values: Values) -> RunSettings:
    return RunSettings(**_fields_of(RunSettings, values))


def training_arguments(values: Values) -> PackedTrainingArguments:
    """Trainer's settings, for this machine. Under a launcher, this joins the processes."""
    given = _fields_of(PackedTrainingArguments, values)
    # Without use_cpu, several CPU processes would each train a model of their own.
    given["use_cpu"] = given["use_cpu"] or not torch.accelerator.is_available()
    on_cuda = torch.cuda.is_available() and not given["use_cpu"]
    if on_cuda and given["bf16"] is None and given["fp16"] is None:
        given["bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"] = True
    given |= {name: bool(given.get(name)) for name in ("bf16", "fp16", "torch_compile")}
    # A wrong or missing key in a mapping is reported as a TypeError.
    with as_input_error("a setting is wrong", ValueError, TypeError, ImportError, OSError):
        args = PackedTrainingArguments(**given)
        betas = (args.adam_beta1, args.adam_beta2)
        trial = torch.optim.AdamW(
            [torch.zeros(1)], args.learning_rate, betas, args.adam_epsilon, args.weight_decay
        )
        DynamoBackend((args.torch_compile_backend or "no").upper())
        schedule: Any = args.lr_scheduler_kwargs
        get_scheduler(args.lr_scheduler_type, trial, 0, 10**9, schedule)
    if args.max_steps < 1 and not args.num_train_epochs > 0:
        raise InputError(f"--num_train_epochs must be positive, got {args.num_train_epochs}")
    for name, limit in UPPER_LIMITS.items():
        if not 0 <= (value := getattr(args, name) or 0) < limit:
            raise InputError(f"--{name} must be from 0 to below {limit}, got {value}")
    _check_checkpointing(args)
    return args


def _check_checkpointing(args: PackedTrainingArguments) -> None:
    """torch would hand a key that it does not know to the layer, in the first step."""
    parameters = inspect.signature(checkpoint).parameters.values()
    known = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    known |= {"preserve_rng_state", "every_n_layers", "offload"}
    for name in ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"):
        given = vars(args).get(name) or {}
        if not isinstance(given, dict) or not known.issuperset(given):
            raise InputError(f"--{name} takes the keys {', '.join(sorted(known))}, got {given}")


def _fields_of(cls: type, values: Values) -> Values:
    return {setting.name: values[setting.name] for setting in fields(cls) if setting.name in values}
