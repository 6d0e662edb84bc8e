"""The model to train: loaded for this launch, with room for new tokens, and with its adapter."""

import logging
import warnings
from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig, PreTrainedModel, set_seed

from hf_attn.errors import InputError
from hf_attn.models.parts import model_parts, vision_tower
from hf_attn.parallel.ranks import is_sharded
from hf_attn.runs import adapters
from hf_attn.runs.adapters import SavedAdapter
from hf_attn.runs.base_model import BaseModel, compute_dtype, on_device
from hf_attn.runs.config import RunConfig
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.expert_parallel import layout_for

# Rows that pretraining never saw stay near zero or near each other. As a share of a typical row's
# length, `<|im_end|>` lies 0.015 from another row in SmolLM2-135M, and 0.145 in its Instruct model.
UNTRAINED = 0.05
UNSHARD = "Unset --shard, --tp_size and --expert_parallel"
logger = logging.getLogger("hf_attn")


def load_trainable(
    base: BaseModel, config: RunConfig, args: PackedTrainingArguments, checkpoint: Path | None
) -> Any:
    """As at the run's first step. The trainer loads the weights of `checkpoint` later."""
    set_seed(args.seed)
    options = on_device(config, args) if config.load_in_4bit else _sharding(base, config, args)
    # Updates to half-precision weights would be rounded away, so only frozen ones are kept so.
    options["dtype"] = compute_dtype(args) if config.lora_rank else torch.float32
    model = base.load(trainable=True, **options)
    if base.adapter:
        _check_saved_adapter(model, base.adapter, base, config)
    else:
        _freeze_towers(model, config)
        tokens = _make_room_for_tokens(model, base, config)
        set_seed(args.seed)  # so that the adapter starts the same however the model was loaded
        if config.lora_rank and checkpoint:  # Its targets hold, whatever the defaults are now.
            saved = SavedAdapter.read(str(checkpoint), checkpoint)
            model = adapters.initialised(model, saved.config)
        elif config.lora_rank:
            tokens |= _stop_tokens_to_train(model, base, config)
            model = adapters.with_new_adapter(model, config, adapters.lora_config(config), tokens)
        elif getattr(model, "is_quantized", False):
            raise InputError(
                f"the weights of {base.name} are quantised, so they cannot be trained. Train an "
                "adapter with --lora_rank 16, or give the unquantised model."
            )
    if config.lora_dropout:
        adapters.set_dropout(model, config.lora_dropout)
    if config.lora_rank:
        model.active_peft_config.revision = base.revision
    for weight in model.parameters():
        if weight.requires_grad and weight.dtype != torch.float32:  # modules_to_save
            weight.data = weight.data.float()
    # transformers refuses to save many that it loads. Checkpoints get the base's own file.
    model_parts(model)[0].generation_config = GenerationConfig()
    return model


def trainable_skeleton(base: BaseModel, config: RunConfig) -> Any:
    """The same modules without weights, in fp32 on the meta device."""
    model = base.skeleton()
    _freeze_towers(model, config)
    if not config.lora_rank:
        return model
    settings: Any = copy(base.adapter.config) if base.adapter else adapters.lora_config(config)
    settings.init_lora_weights = True  # Others read the weights.
    with torch.device("meta"):
        if base.adapter:
            base.adapter.resize_embeddings(model, len(base.tokenizer))
            return adapters.initialised(model, settings)
        return adapters.with_new_adapter(model, config, settings, tokens=())


def _sharding(base: BaseModel, config: RunConfig, args: PackedTrainingArguments) -> dict[str, Any]:
    """The options with which transformers shards the model as it loads."""
    if args.world_size % config.tp_size:
        raise InputError(
            f"--tp_size {config.tp_size} needs a multiple of that many processes, got "
            f"{args.world_size}. Launch with torchrun --nproc_per_node N -m hf_attn train ..."
        )
    if args.expert_parallel > 1:
        layout = layout_for(base.skeleton(), args, fsdp_mixed_precision=args.bf16)
        return {"distributed_config": layout}
    if args.world_size == 1 or not (config.shard or config.tp_size > 1):
        return {}
    from transformers.distributed import DistributedConfig

    layout = DistributedConfig(
        fsdp_size=args.world_size // config.tp_size,
        tp_size=config.tp_size,
        fsdp_mixed_precision=args.bf16,  # It gathers weights in bf16, and sums gradients in fp32.
    )
    return {"distributed_config": layout}


def _freeze_towers(model: PreTrainedModel, config: RunConfig) -> None:
    """All but the decoder and its head. With --train_vision, only what nothing reaches: audio."""
    decoder = model_parts(model)[1]
    if config.train_vision and vision_tower(model) is None:
        raise InputError(f"--train_vision needs a vision tower, and {config.model} has none")
    if config.train_vision:
        for name, weight in model.named_parameters():
            weight.requires_grad &= "audio" not in name
    elif decoder.config is not model.config:
        own = {*decoder.parameters(), *model.get_output_embeddings().parameters()}
        for weight in model.parameters():
            weight.requires_grad = weight in own and weight.is_floating_point()  # unlike 4 bits


def _make_room_for_tokens(model: PreTrainedModel, base: BaseModel, config: RunConfig) -> set[int]:
    """Give each token that the run adds or names an embedding, and return their ids."""
    added, stock = base.tokenizer.get_added_vocab(), base.stock_tokenizer.get_added_vocab()
    tokens = {added[token] for token in (*(config.add_tokens or ()), *added.keys() - stock.keys())}
    embedding: Any = model.get_input_embeddings()
    grows = max(tokens, default=0) >= embedding.num_embeddings
    if tokens and is_sharded(model) and (grows or config.lora_rank):
        raise InputError(
            f"tokens cannot be added to embeddings that are sharded. {UNSHARD}, or save the model "
            "with its new tokens first."
        )
    if grows:  # The tokenizer may have had tokens beyond the last embedding already.
        tokens |= set(range(embedding.num_embeddings, max(tokens)))
        model.resize_token_embeddings(max(tokens) + 1)
    return tokens


def _stop_tokens_to_train(model: PreTrainedModel, base: BaseModel, config: RunConfig) -> set[int]:
    """Those that LoRA could not learn to write, unless it trains their embeddings too."""
    if model.get_output_embeddings() in adapters.named_by_flags(model, config):
        return set()
    if untrained := _untrained_stop_tokens(model, base):
        names = ", ".join(untrained)
        if is_sharded(model):
            raise InputError(
                f"{base.name} has never learnt {names}, which ends each reply, and LoRA cannot "
                f"train single embeddings that are sharded. {UNSHARD}, or set --lora_rank 0."
            )
        logger.info(f"training the embedding of {names}, which the base never learnt")
    return set(untrained.values())


def _check_saved_adapter(
    model: Any, adapter: SavedAdapter, base: BaseModel, config: RunConfig
) -> None:
    added = base.tokenizer.get_added_vocab()
    fix = "Run hf-attn merge first, and give its result as --model."
    tower = vision_tower(model)
    if config.train_vision and not (tower and any(x.requires_grad for x in tower.parameters())):
        raise InputError(
            f"{adapter.name} does not adapt a vision tower, as --train_vision asks. {fix}"
        )
    if not {added[token] for token in config.add_tokens or ()} <= adapter.trained_tokens:
        raise InputError(f"a saved adapter cannot take on more tokens. {fix}")
    head = model.get_output_embeddings()
    if not any(weight.requires_grad for weight in head.parameters()):
        for token in _untrained_stop_tokens(model, base):
            warnings.warn(
                f"hf_attn: the embedding of {token}, which ends each reply, looks untrained, and "
                f"{adapter.name} leaves it frozen, so the model may never learn to stop. {fix}",
                stacklevel=1,
            )


@torch.no_grad()
def _untrained_stop_tokens(model: PreTrainedModel, base: BaseModel) -> dict[str, int]:
    """Their ids, by their text. Only the head's rows tell whether the model can write a token.

    Little is learnt from reading the end of a reply, so its input embedding may have barely moved.
    """
    if not base.stop_tokens:
        return {}
    head: Any = model.get_output_embeddings().weight
    head = head.full_tensor() if isinstance(head, DTensor) else head
    lengths, untrained = head.norm(dim=1).float(), {}
    for text, token in zip(base.stop_tokens, base.stop_token_ids, strict=True):
        distances = torch.cat([(rows - head[token]).norm(dim=1) for rows in head.split(4096)])
        distances[token] = lengths[token]  # from zero, as it is no distance from itself
        if distances.min() <= UNTRAINED * lengths.median():
            untrained[text] = token
    return untrained
