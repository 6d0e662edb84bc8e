"""The tokenizer and the model that a command's settings name."""

import importlib.util
import re
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig, set_seed

from hf_attn.errors import InputError
from hf_attn.models.auto import auto_class
from hf_attn.patches.apply import model_parts
from hf_attn.runs.settings import RunSettings
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.dpo import DPO
from hf_attn.training.objective import Objective
from hf_attn.training.options import context_length
from hf_attn.training.rows import RowReader


def load_config(run: RunSettings) -> Any:
    path = Path(run.model)
    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        raise InputError(f"{path} holds an adapter. Give a whole model, as --merge saves one.")
    if not path.exists() and (path.is_absolute() or run.model.startswith((".", "~"))):
        raise InputError(f"--model {run.model} is not a folder")
    return AutoConfig.from_pretrained(run.model)


def load_tokenizer(run: RunSettings) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    if run.chat_template:
        tokenizer.chat_template = Path(run.chat_template).read_text("utf-8-sig")
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        except TemplateError as error:
            raise InputError(f"the template {run.chat_template} fails: {error}") from error
    return tokenizer


def objective_of(run: RunSettings) -> Objective:
    return DPO(beta=run.dpo_beta) if run.objective == "dpo" else Objective()


def row_reader(run: RunSettings, args: PackedTrainingArguments, config: Any) -> RowReader:
    return RowReader(
        max_length=args.max_length or context_length(config),
        overlong=args.overlong,
        vocabulary=config.vocab_size,
        group_column=args.group_column,
        objective=objective_of(run),
    )


def load_model(run: RunSettings, args: PackedTrainingArguments) -> Any:
    set_seed(args.seed)
    model: Any = auto_class(load_config(run)).from_pretrained(
        run.model, dtype=_dtype(run, args), **_quantised(run, args), **_distributed(run, args)
    )
    decoder = model_parts(model)[1]
    if composite := decoder.config is not model.config:  # Text never reaches a vision tower.
        model.requires_grad_(False)
        for part in (decoder, model.get_output_embeddings()):
            part.requires_grad_(True)
    if not run.lora_rank:
        return model
    from peft import LoraConfig, get_peft_model

    for module in model.modules():
        # bitsandbytes would repack these on a CPU in the first evaluation, beyond training's reach.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    path = next(name for name, module in model.named_modules() if module is decoder)
    lora = LoraConfig(
        r=run.lora_rank,
        lora_alpha=run.lora_alpha or run.lora_rank,
        target_modules="all-linear",
        exclude_modules=rf"(?!{re.escape(path)}\.).*" if composite else None,
        task_type="CAUSAL_LM",
    )
    set_seed(args.seed)  # so that the adapter starts the same however the model was loaded
    return get_peft_model(model, lora)


def merged_model(run: RunSettings, args: PackedTrainingArguments) -> Any:
    """The saved adapter, merged into weights that are neither sharded nor quantised."""
    from peft import PeftModel

    base = auto_class(load_config(run)).from_pretrained(run.model, dtype=_dtype(run, args))
    return PeftModel.from_pretrained(
        base, str(args.output_dir), torch_device="cpu"
    ).merge_and_unload()


def _dtype(run: RunSettings, args: PackedTrainingArguments) -> torch.dtype:
    """Only frozen weights are kept in bf16: updates to trained ones would be rounded away."""
    return torch.bfloat16 if args.bf16 and run.lora_rank else torch.float32


def _quantised(run: RunSettings, args: PackedTrainingArguments) -> dict[str, Any]:
    if not run.load_in_4bit:
        return {}
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("4-bit weights need bitsandbytes: pip install 'hf-attn[qlora]'")
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float16 if args.fp16 else _dtype(run, args),
    )
    return {"quantization_config": config, "device_map": {"": args.device}}


def _distributed(run: RunSettings, args: PackedTrainingArguments) -> dict[str, Any]:
    if args.world_size % run.tp_size:
        raise InputError(
            f"--tp_size {run.tp_size} needs a multiple of that many processes, got "
            f"{args.world_size}. Launch with torchrun --nproc_per_node N -m hf_attn train ..."
        )
    if args.world_size == 1 or not (run.shard or run.tp_size > 1):
        return {}
    from transformers.distributed import DistributedConfig

    sizes = {"fsdp_size": args.world_size // run.tp_size, "tp_size": run.tp_size}
    return {"distributed_config": DistributedConfig(**sizes)}
