"""The model that a command's settings name."""

import importlib.util
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    set_seed,
)
from transformers.utils.hub import cached_file, has_file
from transformers.utils.peft_utils import find_adapter_config_file

from hf_attn.errors import InputError, as_input_error
from hf_attn.models.auto import auto_class
from hf_attn.models.parts import model_parts
from hf_attn.runs import adapters, stopping
from hf_attn.runs.settings import RunSettings
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.objectives.base import Objective
from hf_attn.training.objectives.preference import DPO
from hf_attn.training.objectives.tokens import NextToken
from hf_attn.training.rows import RowReader, context_length

UNLOADABLE = (OSError, ValueError, ImportError, SafetensorError)  # as transformers reports it


def with_base_model(run: RunSettings, *, either: bool = False) -> RunSettings:
    """Settings whose `model` is a whole model. With `either`, it may be given as an adapter."""
    if run.model and _is_adapter(run.model):
        if run.adapter or not either:
            raise InputError(
                f"{run.model} holds an adapter. Give it as --adapter, or give a whole model, as "
                "hf-attn merge saves one."
            )
        run = replace(run, model="", adapter=run.model)
    if not run.adapter:
        return run
    _check_exists(run.adapter, "--adapter")
    base = adapters.saved_config(run.adapter).base_model_name_or_path
    if not run.model and (not base or _is_missing(base)):
        raise InputError(
            f"the base model of {run.adapter}, {base}, is not there. Name it with "
            f"--model BASE --adapter {run.adapter}."
        )
    return replace(run, model=run.model or str(base))


def load_config(run: RunSettings) -> PreTrainedConfig:
    with as_input_error(f"cannot load the model {run.model}", *UNLOADABLE):
        config: PreTrainedConfig = AutoConfig.from_pretrained(run.model)
    return config


def objective_of(run: RunSettings) -> Objective:
    if run.objective != "dpo":
        return NextToken()
    return DPO(
        beta=run.dpo_beta,
        loss_type=run.dpo_loss,
        label_smoothing=run.dpo_label_smoothing,
        sft_weight=run.dpo_sft_weight,
        # In these cases, the model without its adapter is not the model that training starts from.
        precompute=bool(run.adapter or {"init_lora_weights", "bias"} & set(run.lora_config or ())),
    )


def row_reader(
    run: RunSettings, args: PackedTrainingArguments, tokenizer: PreTrainedTokenizerBase
) -> RowReader:
    config = load_config(run).get_text_config()
    grown = len(tokenizer) if run.add_tokens or run.adapter else 0
    return RowReader(
        max_length=args.max_length or context_length(config),
        overlong=args.overlong,
        vocabulary=max(config.vocab_size, grown),
        group_column=args.group_column,
        sides=objective_of(run).sides,
    )


def load_model(
    run: RunSettings, args: PackedTrainingArguments, tokenizer: PreTrainedTokenizerBase
) -> Any:
    """The model to train."""
    set_seed(args.seed)
    # Updates to half-precision weights would be rounded away, so only frozen ones are kept so.
    dtype = _half(args) if run.lora_rank else torch.float32
    model = _pretrained(run, dtype=dtype, **_quantised(run, args), **_distributed(run, args))
    decoder = model_parts(model)[1]
    if decoder.config is not model.config:  # Text never reaches a vision tower.
        model.requires_grad_(False)
        for part in (decoder, model.get_output_embeddings()):
            part.requires_grad_(True)
    tokens = _make_room_for_tokens(model, run, tokenizer)
    if not run.lora_rank:
        return model
    for module in model.modules():
        # bitsandbytes would repack these on a CPU in the first evaluation, beyond training's reach.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    set_seed(args.seed)  # so that the adapter starts the same however the model was loaded
    if run.adapter:
        model = _with_saved_adapter(model, run, tokenizer, trainable=True)
    else:
        model = adapters.with_new_adapter(model, run, tokens)
    for weight in model.parameters():
        if weight.requires_grad and weight.dtype != torch.float32:  # modules_to_save
            weight.data = weight.data.float()
    return model


def load_tuned(
    run: RunSettings, args: PackedTrainingArguments | None, tokenizer: PreTrainedTokenizerBase
) -> Any:
    """A model with its adapter, if any, to be used. Without `args`: on the CPU, as it was saved."""
    if args is None:
        model = _pretrained(run, dtype="auto")
    else:
        placed = {"device_map": {"": args.device}} | _quantised(run, args)
        model = _pretrained(run, dtype=_half(args), **placed)
    return _with_saved_adapter(model, run, tokenizer, trainable=False) if run.adapter else model


def model_without_weights(run: RunSettings) -> Any:
    """The modules of the model to train, on the meta device."""
    config = load_config(run)
    with torch.device("meta"), as_input_error(f"cannot build the model {run.model}", *UNLOADABLE):
        model = auto_class(config).from_config(config)
    if not run.lora_rank or run.adapter:
        return model
    settings = (run.lora_config or {}) | {"init_lora_weights": True}  # Others read the weights.
    with torch.device("meta"):
        return adapters.with_new_adapter(model, replace(run, lora_config=settings), [])


def copy_processor(run: RunSettings, folder: Path) -> None:
    """A model that takes images or sound needs these files beside its tokenizer."""
    for name in ("processor", "preprocessor", "video_preprocessor"):
        try:
            found = cached_file(run.model, f"{name}_config.json")
        except OSError:  # Most models have none.
            continue
        shutil.copyfile(str(found), folder / f"{name}_config.json")


def _pretrained(run: RunSettings, **options: object) -> Any:
    # An adapter records this name, and should find its base from any folder.
    name = str(Path(run.model).absolute()) if Path(run.model).is_dir() else run.model
    auto = auto_class(load_config(run))
    if "USE_HUB_KERNELS" not in os.environ:  # By default they are fetched in the middle of a run.
        options["use_kernels"] = False
    with as_input_error(f"cannot load the model {run.model}", *UNLOADABLE):
        return auto.from_pretrained(name, **options)


def _with_saved_adapter(
    model: Any, run: RunSettings, tokenizer: PreTrainedTokenizerBase, *, trainable: bool
) -> PeftModel:
    adapter = str(run.adapter)
    if has_file(adapter, "generation_config.json"):
        with as_input_error(f"cannot read the adapter {adapter}", *UNLOADABLE):
            model.generation_config = GenerationConfig.from_pretrained(adapter)
    else:  # as in a checkpoint
        stopping.stop_at(stopping.end_of_turn_id(tokenizer, run), model.generation_config)
    return adapters.with_saved_adapter(model, adapter, trainable=trainable)


def _make_room_for_tokens(
    model: PreTrainedModel, run: RunSettings, tokenizer: PreTrainedTokenizerBase
) -> list[int]:
    """Give each of --add_tokens an embedding, and return their ids."""
    tokens = sorted({tokenizer.get_added_vocab()[token] for token in run.add_tokens or ()})
    if not tokens:
        return []
    if run.adapter:
        if not set(tokens) <= adapters.trained_tokens(run.adapter):
            raise InputError(
                "a saved adapter cannot take on more tokens. Run hf-attn merge first, and give "
                "its result as --model."
            )
        return tokens
    embedding = model.get_input_embeddings()
    grows = tokens[-1] >= embedding.num_embeddings
    if hasattr(embedding.weight, "device_mesh") and (grows or run.lora_rank):
        raise InputError(
            "--add_tokens cannot change embeddings that are sharded. Unset --shard and --tp_size, "
            "or save the model with its new tokens first."
        )
    if grows:
        model.resize_token_embeddings(tokens[-1] + 1)
    return tokens


def _is_adapter(name: str) -> bool:
    _check_exists(name, "--model")
    with as_input_error(f"cannot load the model {name}", *UNLOADABLE):
        return find_adapter_config_file(name) is not None and not has_file(name, "config.json")


def _is_missing(name: str) -> bool:
    """Whether it can only be a path, and no folder is there. A name on the Hub has one slash."""
    path = Path(name)
    is_path = path.is_absolute() or name.startswith(".") or len(path.parts) > 2 or path.exists()
    return is_path and not path.is_dir()


def _check_exists(name: str, flag: str) -> None:
    if _is_missing(name):
        raise InputError(f"{flag} {name} is not a folder")


def _half(args: PackedTrainingArguments) -> torch.dtype:
    """The type that matrix products run in."""
    if args.fp16 and args.device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if args.bf16 else torch.float32


def _quantised(run: RunSettings, args: PackedTrainingArguments) -> dict[str, object]:
    if not run.load_in_4bit:
        return {}
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("4-bit weights need bitsandbytes: pip install 'hf-attn[qlora]'")
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=_half(args),
    )
    return {"quantization_config": config, "device_map": {"": args.device}}


def _distributed(run: RunSettings, args: PackedTrainingArguments) -> dict[str, object]:
    if args.world_size % run.tp_size:
        raise InputError(
            f"--tp_size {run.tp_size} needs a multiple of that many processes, got "
            f"{args.world_size}. Launch with torchrun --nproc_per_node N -m hf_attn train ..."
        )
    if args.world_size == 1 or not (run.shard or run.tp_size > 1):
        return {}
    from transformers.distributed import DistributedConfig

    config = DistributedConfig(
        fsdp_size=args.world_size // run.tp_size,
        tp_size=run.tp_size,
        fsdp_mixed_precision=args.bf16,  # It gathers weights in bf16, and sums gradients in fp32.
    )
    return {"distributed_config": config}
