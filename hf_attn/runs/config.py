"""`RunConfig`: the settings of a command, checked before anything slow is loaded."""

import importlib.util
import inspect
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any

import torch
from accelerate.utils import DynamoBackend
from torch.utils.checkpoint import checkpoint
from transformers import get_scheduler

from hf_attn.errors import InputError, as_input_error
from hf_attn.runs.data import DataConfig
from hf_attn.training.arguments import PackedTrainingArguments, flag
from hf_attn.training.objectives.base import Objective
from hf_attn.training.objectives.preference import DPO, ORPO, SimPO
from hf_attn.training.objectives.tokens import NextToken

Flags = Mapping[str, Any]  # values by their flags' names, as a command line or a recipe gives them

OBJECTIVES = ("sft", "dpo", "simpo", "orpo")  # An objective's own flags start with its name.
MAX_LORA_RANK = 4096
EVALUATED_EVERY = 1 / 16  # of a run that may stop early, unless --eval_steps is given
TRAINER_DEFAULTS = {  # where we differ from PackedTrainingArguments
    "num_train_epochs": 1,
    "logging_steps": 10,
    "ddp_find_unused_parameters": False,
    "share_prefixes": True,
    "do_train": True,
}
UPPER_LIMITS = {"seed": 2**32, "label_smoothing_factor": 1, "neftune_noise_alpha": math.inf}
# A checkpoint depends on these, on LoRA's flags and on the objective's.
FIXED_ON_RESUME = (
    "add_tokens load_in_4bit optim optim_args learning_rate weight_decay adam_beta1 "
    "adam_beta2 adam_epsilon lr_scheduler_type lr_scheduler_kwargs warmup_steps max_grad_norm "
    "label_smoothing_factor neftune_noise_alpha load_best_model_at_end quantise_experts "
    "max_pixels train_vision"
).split()
NEVER_USED = {  # Trainer's flags, by the reason why they do nothing here
    "samples are packed in the training process itself": "dataloader_num_workers "
    "dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context "
    "dataloader_in_order remove_unused_columns keep_columns label_names length_column_name",
    "evaluation packs up to --max_tokens, in the precision of training": "bf16_full_eval "
    "fp16_full_eval per_device_eval_batch_size",
    "no predictions are collected; see hf-attn generate": "do_predict prediction_loss_only "
    "eval_accumulation_steps eval_do_concat_batches eval_use_gather_object include_for_metrics "
    "batch_eval_metrics",
    "tokens are always counted over all ranks": "average_tokens_across_devices "
    "include_num_input_tokens_seen",
    "training uses no cache": "use_cache",
    "a loss that is not finite stops the run": "logging_nan_inf_filter",
    "SIGTERM always saves a checkpoint": "enable_jit_checkpoint",
    "only the finished result is pushed": "hub_strategy hub_always_push",
}


@dataclass(frozen=True, kw_only=True)
class RunConfig(DataConfig):
    """Every setting of a command. Each field but `trainer` is a flag, and a key of recipes."""

    model: str = flag("", "A model's name on the Hub, or its folder.")
    adapter: str | None = flag(None, "An adapter to start from. The model defaults to its base.")
    revision: str | None = flag(None, "The branch, tag or commit of a model on the Hub.")
    trust_remote_code: bool = flag(False, "Run the model's own code. No recipe can set this.")
    chat_template: str | None = flag(
        None, "The chat template: a Jinja file, a tokenizer's JSON file, or another model's name."
    )
    add_tokens: list[str] | None = flag(None, "Tokens to add, if they are new, and to train.")

    objective: str = flag("sft", "All but sft train on preference pairs.", choices=OBJECTIVES)
    dpo_beta: float = flag(0.1, "How strongly DPO holds on to the reference.")
    dpo_loss: str = flag("sigmoid", "The loss on a pair's margin.", choices=("sigmoid", "ipo"))
    dpo_label_smoothing: float = flag(0.0, "The share of pairs that are taken to be mislabelled.")
    dpo_sft_weight: float = flag(0.0, "The weight of a next-token loss on the chosen answers.")
    simpo_beta: float = flag(2.0, "SimPO's scale on an answer's mean log-probability.")
    simpo_gamma: float = flag(0.5, "The margin by which SimPO wants the chosen answer ahead.")
    orpo_beta: float = flag(0.1, "The weight of ORPO's odds ratio beside the next-token loss.")

    lora_rank: int = flag(16, "The rank of LoRA. 0 trains every weight.")
    lora_alpha: int | None = flag(None, "LoRA's alpha. The default is the rank.")
    lora_dropout: float = flag(0.0, "The dropout on LoRA's inputs.")
    lora_target_modules: list[str] | None = flag(None, "The layers to adapt. Unset: all linear.")
    lora_modules_to_save: list[str] | None = flag(None, "Modules to train whole, such as lm_head.")
    lora_config: dict[str, Any] | None = flag(None, "Any other settings of LoraConfig, as JSON.")
    load_in_4bit: bool = flag(False, "Quantise the frozen weights with bitsandbytes (QLoRA).")
    quantise_experts: bool = flag(True, "With load_in_4bit, quantise a mixture's experts too.")
    train_vision: bool = flag(False, "Train the vision tower and its projector too.")

    shard: bool = flag(False, "Shard weights and optimizer over the processes, with FSDP2.")
    tp_size: int = flag(1, "Split each layer over this many processes, and shard over the rest.")

    output_dir: str = flag("", "The folder for the result.")
    merge: bool = flag(False, "Also save the model with its adapter merged, in OUTPUT_DIR/merged.")
    overwrite: bool = flag(False, "Replace an earlier run in output_dir.")
    resume_from_checkpoint: str | None = flag(None, "last, or a checkpoint's folder.")
    early_stopping_patience: int | None = flag(
        None, "Stop after this many evaluations without a lower loss, and keep the best weights."
    )
    save_total_limit: int | None = flag(None, "Keep this many checkpoints, the best among them.")

    push_to_hub: bool = flag(False, "Upload the finished result to the Hub.")
    hub_model_id: str | None = flag(None, "The repository. Unset, it is named as output_dir is.")
    hub_private_repo: bool | None = flag(None, "Make the repository private, if it is new.")
    hub_revision: str | None = flag(None, "The branch to upload to.")
    hub_token: str | None = flag(None, "The token for the upload. It is written to no file.")

    trainer: Flags = field(default_factory=dict)  # the keywords of PackedTrainingArguments

    @classmethod
    def from_flags(cls, given: Flags) -> "RunConfig":
        """A flag that would mislead is refused. One that would do nothing gets a warning."""
        flags = {**TRAINER_DEFAULTS, **given}
        flags.setdefault("learning_rate", 2e-4 if (DEFAULTS | flags)["lora_rank"] else 2e-5)
        if _evaluates(flags) and flags.get("eval_steps"):
            flags.setdefault("eval_strategy", "steps")
        if flags.get("early_stopping_patience") or flags.get("load_best_model_at_end"):
            flags = _for_the_best_model(flags)
        if flags.get("save_strategy") == "best":
            flags.setdefault("metric_for_best_model", "loss")
        _refuse_misleading(DEFAULTS | flags)
        for name, reason in _unused(DEFAULTS | flags).items():
            warnings.warn(f"hf_attn: --{name} does nothing here, as {reason}.", stacklevel=1)
            del flags[name]
        own = {name: flags.pop(name) for name in OWN_FLAGS if name in flags}
        return cls(**own, trainer=MappingProxyType(flags))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_rank < 0:
            raise InputError(f"--lora_rank cannot be negative, got {self.lora_rank}")
        if self.lora_rank > MAX_LORA_RANK:
            raise InputError(
                f"--lora_rank can be at most {MAX_LORA_RANK}, got {self.lora_rank}. To train "
                "every weight, give 0."
            )
        for name in ("lora_alpha", "tp_size", "early_stopping_patience"):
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
        spreads_experts = self.trainer.get("expert_parallel", 1) > 1
        if self.load_in_4bit and (self.shard or self.tp_size > 1 or spreads_experts):
            raise InputError(
                "4-bit weights cannot be sharded: unset --shard, --tp_size and --expert_parallel"
            )
        if self.tp_size > 1 and spreads_experts:
            raise InputError("give --tp_size or --expert_parallel, and not both")
        self.make_objective()  # which checks its own flags

    def as_flags(self) -> dict[str, Any]:
        """All our own settings. Of Trainer's, which vary by version, those that are set."""
        return {name: getattr(self, name) for name in OWN_FLAGS} | dict(self.trainer)

    def make_objective(self) -> Objective:
        if self.objective == "dpo":
            # Then the model without its adapter is not the one that training starts from.
            differs = self.adapter or {"init_lora_weights", "bias"} & set(self.lora_config or ())
            return DPO(
                beta=self.dpo_beta,
                loss_type=self.dpo_loss,
                label_smoothing=self.dpo_label_smoothing,
                sft_weight=self.dpo_sft_weight,
                precompute=bool(differs),
            )
        if self.objective == "simpo":
            return SimPO(beta=self.simpo_beta, gamma=self.simpo_gamma)
        return ORPO(beta=self.orpo_beta) if self.objective == "orpo" else NextToken()

    def training_arguments(self, **changes: object) -> PackedTrainingArguments:
        """Trainer's settings, for this machine. Under a launcher, this joins the processes."""
        given = {"output_dir": self.output_dir or None, **self.trainer, **changes}
        # Without use_cpu, several CPU processes would each train a model of their own.
        given["use_cpu"] = given.get("use_cpu") or not torch.accelerator.is_available()
        if torch.cuda.is_available() and not given["use_cpu"] and not {"bf16", "fp16"} & set(given):
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            given["bf16" if has_bf16 else "fp16"] = True
        # A wrong or missing key in a mapping is reported as a TypeError.
        with as_input_error("a setting is wrong", ValueError, TypeError, ImportError, OSError):
            args = PackedTrainingArguments(**given)
            _check_with_libraries(args)
        if args.max_steps < 1 and not args.num_train_epochs > 0:
            raise InputError(f"--num_train_epochs must be positive, got {args.num_train_epochs}")
        for name, limit in UPPER_LIMITS.items():
            if not 0 <= (value := getattr(args, name) or 0) < limit:
                raise InputError(f"--{name} must be from 0 to below {limit}, got {value}")
        return args


OWN_FLAGS = [setting.name for setting in fields(RunConfig) if setting.name != "trainer"]
OBJECTIVE_FLAGS = [
    name for name in OWN_FLAGS if name.partition("_")[0] in ("objective", *OBJECTIVES)
]
DEFAULTS: dict[str, Any] = {
    **{each.name: each.default for each in (*fields(PackedTrainingArguments), *fields(RunConfig))},
    **TRAINER_DEFAULTS,
}


def is_fixed_on_resume(name: str) -> bool:
    return name in FIXED_ON_RESUME or name in OBJECTIVE_FLAGS or name.startswith("lora_")


def _evaluates(flags: Flags) -> bool:
    return bool(flags.get("holdout") or flags.get("eval_data"))


def _for_the_best_model(flags: Flags) -> dict[str, Any]:
    """Trainer wants the checkpoints to fall on evaluations. It saves each new best one anyway."""
    if not _evaluates(flags) or flags.get("save_strategy") == "no":
        raise InputError(
            "keeping the best model needs checkpoints, and samples to evaluate on: add --holdout N "
            "or --eval_data, and leave --save_strategy no out"
        )
    every = flags.get("eval_steps")
    if not every and flags.get("eval_strategy") != "steps":
        every = flags.get("save_steps")
    if not (every or flags.get("eval_strategy")) and flags.get("early_stopping_patience"):
        every = EVALUATED_EVERY
    strategy = flags.get("eval_strategy") or ("steps" if every else "epoch")
    implied = {"eval_strategy": strategy, "save_strategy": strategy}
    if every:  # a number of steps, or below 1 a share of the run
        between_saves = DEFAULTS["save_steps"] if every >= 1 else 0.5
        implied |= {"eval_steps": every, "save_steps": every * max(between_saves // every, 1)}
    return {**implied, **flags, "load_best_model_at_end": True}


def _refuse_misleading(flags: Flags) -> None:
    if not flags["do_train"]:
        raise InputError(
            "--do_train false leaves nothing to do. To measure a model without training it, use "
            "hf-attn eval."
        )
    for name in OWN_FLAGS:
        owner = name.partition("_")[0]
        if owner in OBJECTIVES and owner != flags["objective"] and flags[name] != DEFAULTS[name]:
            raise InputError(f"--{name} needs --objective {owner}, and not {flags['objective']}")
    if flags["fsdp"]:
        raise InputError("--fsdp is accelerate's way to shard, which is not used here: use --shard")
    if flags["eval_strategy"] != "no" and not _evaluates(flags):
        raise InputError(
            "--eval_strategy needs samples to evaluate on: add --holdout N, or --eval_data"
        )
    if flags["metric_for_best_model"] not in (None, "loss", "eval_loss"):
        raise InputError("--metric_for_best_model can only be loss, which is all that is measured")
    if flags["save_strategy"] == "best" and flags["eval_strategy"] == "no":
        raise InputError("--save_strategy best would never save: add --eval_strategy")
    if flags["max_steps"] == 0:
        raise InputError("--max_steps 0 would train whole epochs: give 1 or more, or leave it out")
    if flags["use_liger_kernel"] and importlib.util.find_spec("liger_kernel") is None:
        raise InputError("--use_liger_kernel needs a package: pip install liger-kernel")


def _unused(flags: Flags) -> dict[str, str]:
    """The flags that were changed to no effect, each with the reason."""

    def starting_with(prefix: str) -> str:
        return " ".join(name for name in OWN_FLAGS if name.startswith(prefix))

    unused = dict(NEVER_USED)
    if flags["train_sampling_strategy"] != "sequential":
        unused["packing leaves no padding to save"] = "train_sampling_strategy"
    if flags["tokens_per_step"]:
        reason = "--tokens_per_step sets the size of a step, and --max_tokens that of a forward"
        unused[reason] = "per_device_train_batch_size gradient_accumulation_steps"
    if not _evaluates(flags):
        unused["there is no --eval_data or --holdout"] = "do_eval eval_steps eval_delay"
    if not flags["lora_rank"]:
        settings = starting_with("lora_").removeprefix("lora_rank")
        unused["--lora_rank 0 trains every weight"] = settings
    elif flags["adapter"]:
        settings = starting_with("lora_").replace("lora_dropout", "")
        unused["--adapter brings its own settings"] = settings
    if not flags["push_to_hub"]:
        unused["--push_to_hub is off"] = starting_with("hub_")
    return {
        name: reason
        for reason, names in unused.items()
        for name in names.split()
        if flags.get(name) != DEFAULTS.get(name)
    }


def _check_with_libraries(args: PackedTrainingArguments) -> None:
    """Hand settings to the libraries that would otherwise reject them once the model has loaded."""
    betas = (args.adam_beta1, args.adam_beta2)
    optimizer = torch.optim.AdamW(
        [torch.zeros(1)], args.learning_rate, betas, args.adam_epsilon, args.weight_decay
    )
    schedule: Any = args.lr_scheduler_kwargs
    get_scheduler(args.lr_scheduler_type, optimizer, 0, 10**9, schedule)
    DynamoBackend((args.torch_compile_backend or "no").upper())
    # torch would hand a key that it does not know to the layer, in the first step.
    parameters = inspect.signature(checkpoint).parameters.values()
    known = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    known |= {"preserve_rng_state", "every_n_layers", "offload"}
    for name in ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"):
        given = vars(args).get(name) or {}
        if not isinstance(given, dict) or not known.issuperset(given):
            raise InputError(f"--{name} takes the keys {', '.join(sorted(known))}, got {given}")
