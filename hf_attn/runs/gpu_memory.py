"""`hf-attn inspect --gpu_memory`: the trainer's memory estimate, for GPUs that are not there."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hf_attn.models.parts import model_parts
from hf_attn.patches.apply import patched
from hf_attn.patches.experts import FOUR_BITS, routable
from hf_attn.patches.memory_estimate import Estimate, Machine
from hf_attn.runs.base_model import BaseModel
from hf_attn.runs.config import DEFAULTS, RunConfig
from hf_attn.runs.trainable import trainable_skeleton
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.dataset import IndexedData
from hf_attn.training.memory import Demand, choose_fit
from hf_attn.training.step_source import rules_for

GIB = 2**30


def estimate_recipes(
    base: BaseModel,
    config: RunConfig,
    args: PackedTrainingArguments,
    data: IndexedData,
    machine: Machine,
) -> list[dict[str, Any]]:
    """For each way to hold the weights, with the run's other settings. The GPUs compute in bf16."""
    adapter = {"lora_rank": config.lora_rank or DEFAULTS["lora_rank"]}
    whole = {"lora_rank": 0, "adapter": None, "merge": False}
    plain: dict[str, Any] = {"load_in_4bit": False, "shard": False, "tp_size": 1}
    config = replace(config, trainer={**config.trainer, "expert_parallel": 1})
    recipes: dict[str, dict[str, Any]] = {
        "lora": adapter,
        "qlora": adapter | {"load_in_4bit": True},
        "full": whole,
        **({"fsdp": whole | {"shard": True}} if machine.ranks > 1 else {}),
    }
    return [
        {"recipe": name, **_estimate(base, replace(config, **plain | own), args, data, machine)}
        for name, own in recipes.items()
    ]


def _estimate(
    base: BaseModel,
    config: RunConfig,
    args: PackedTrainingArguments,
    data: IndexedData,
    machine: Machine,
) -> dict[str, Any]:
    model = trainable_skeleton(base, config)
    _store_as_in_training(model, in_4_bits=config.load_in_4bit)
    machine, options = (
        replace(machine, is_sharded=config.shard),
        args.packing_options(machine.ranks),
    )
    layers = model_parts(model)[1].config.num_hidden_layers
    asks = args.gradient_checkpointing or getattr(args, "activation_checkpointing", False)
    with patched(model):
        rules = rules_for(model, options, config.make_objective(), machine.ranks)
        size, cut_over = options.step_size, machine.ranks if rules.context_parallel else 1
        demand = Demand(
            longest=-(-int(data.lengths.max()) // cut_over),
            step_tokens=int(size.tokens or size.samples * data.lengths.mean()) // machine.ranks,
            max_tokens=options.max_tokens,
            checkpointed=layers if asks else 0,
            is_sharded=config.shard,
        )
        estimate = Estimate(model, torch.bfloat16, torch.device("cuda"), supposed=machine)
        fit = choose_fit(estimate, rules, demand)
        max_tokens = options.max_tokens or estimate.default_max_tokens(
            fit.carried, fit.checkpointed
        )
        forward = min(max_tokens, demand.step_tokens)
        forward = forward if fit.rules.chunk_samples else max(forward, demand.longest)
        weights, peak = (estimate.bytes_taken(x, fit.checkpointed) for x in (0, forward))
        room = estimate.tokens_that_fit(fit.checkpointed, offload=bool(fit.checkpointed))
    return {
        "fits": forward <= room,
        "weights_gib": weights / GIB,
        "peak_gib": peak / GIB,
        "max_tokens": max_tokens,
        "checkpointed_layers": fit.checkpointed,
        "layers": layers,
    }


def _store_as_in_training(model: nn.Module, *, in_4_bits: bool) -> None:
    """Trained weights stay in fp32. Frozen ones go to bf16, or as matrices to half a byte each."""
    if not hasattr(model, "peft_config"):
        return
    root = model_parts(model)[0]
    unquantised = {root.get_input_embeddings().weight, root.get_output_embeddings().weight}
    for experts in routable(model) if in_4_bits else ():
        vars(experts)[FOUR_BITS] = {}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            is_stack = weight.ndim == 3 and FOUR_BITS in vars(module)
            is_matrix = is_stack or (weight.ndim == 2 and isinstance(module, nn.Linear))
            if weight.requires_grad or not weight.is_floating_point():
                continue
            if in_4_bits and is_matrix and weight not in unquantised:
                weight.data = weight.new_empty(weight.numel() // 2, dtype=torch.uint8)
            else:
                weight.data = weight.data.bfloat16()
