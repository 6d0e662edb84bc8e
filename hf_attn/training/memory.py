"""How many tokens of a forward fit a GPU beside the model, its gradients and its optimizer."""

from collections import Counter

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.tensor import DTensor

from hf_attn.models.parts import model_parts
from hf_attn.parallel.ranks import from_all
from hf_attn.patches import memory
from hf_attn.patches.memory import ADAMW_BYTES, USABLE_SHARE, Saving

FEWEST_TOKENS, MOST_TOKENS, ROUNDING = 512, 16384, 256  # of a default max_tokens
RESERVED_SHARE = 0.05  # of a GPU, for the CUDA context and the loss's chunk
GRADIENT_BYTES = 4
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def default_max_tokens(model: nn.Module, accelerator: Accelerator) -> int:
    """Every rank calls this, and gets the same number."""
    saving = Saving.CHECKPOINT if is_checkpointed(model, accelerator) else Saving.NONE
    tokens = min(from_all(tokens_that_fit(model, accelerator, saving)))
    return min(max(tokens // ROUNDING * ROUNDING, FEWEST_TOKENS), MOST_TOKENS)


def tokens_that_fit(model: nn.Module, accelerator: Accelerator, saving: Saving) -> int:
    """An estimate of this process's largest forward, for training with AdamW."""
    dtype = DTYPES.get(accelerator.mixed_precision, model_parts(model)[1].dtype)
    whole = memory.bytes_per_token(model, saving, dtype)
    one_layer = min(whole, memory.bytes_per_token(model, Saving.OFFLOAD, dtype))
    taken, parameters = _taken_by_weights(model, accelerator, saving, dtype)
    fitting = []
    for device, weights in taken.items():
        total = torch.cuda.get_device_properties(device).total_memory * (1 - RESERVED_SHARE)
        # Under a device_map, each GPU keeps the activations of its own layers.
        token = one_layer + (whole - one_layer) * parameters[device] / sum(parameters.values())
        fitting.append(USABLE_SHARE * (total - weights) / token)
    return max(0, int(min(fitting)))


def is_checkpointed(model: nn.Module, accelerator: Accelerator) -> bool:
    """Also if accelerate's FSDP will see to it as training starts."""
    later = getattr(_fsdp_plugin(accelerator), "activation_checkpointing", False)
    return bool(later) or memory.is_checkpointed(model)


def has_large_gradients(model: nn.Module, accelerator: Accelerator) -> bool:
    """Whether whole gradients would take more of a GPU than the estimate has to spare."""
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    total = torch.cuda.get_device_properties(accelerator.device).total_memory
    return bool(trained * GRADIENT_BYTES > RESERVED_SHARE * total)


def _taken_by_weights(
    model: nn.Module, accelerator: Accelerator, saving: Saving, dtype: torch.dtype
) -> tuple[dict[int, float], Counter[int]]:
    """For each GPU: the bytes that do not grow with the forward, and its count of parameters."""
    own = accelerator.device.index or 0
    sharded_now = any(isinstance(weight, DTensor) for weight in model.parameters())
    shards = 1 if sharded_now or not _fsdp_plugin(accelerator) else accelerator.num_processes
    sharded = sharded_now or shards > 1
    spread = len(set(getattr(model_parts(model)[0], "hf_device_map", {}).values())) > 1
    taken, parameters = Counter[int](), Counter[int]()
    for weight in model.parameters():
        local = weight.to_local() if isinstance(weight, DTensor) else weight
        if spread and not local.is_cuda:  # It is offloaded. Any other weight is yet to be moved.
            continue
        each = local.element_size() + ADAMW_BYTES * weight.requires_grad
        if weight.requires_grad and accelerator.num_processes > 1 and not sharded:
            each += GRADIENT_BYTES  # DDP's buckets
        # Backward needs the copy that autocast makes. A frozen weight's goes with its layer.
        cast = local.dtype == torch.float32 and dtype != torch.float32
        if cast and (saving is Saving.NONE or (weight.requires_grad and not sharded)):
            each += dtype.itemsize * (accelerator.num_processes if sharded else 1)
        device = (local.device.index or 0) if spread else own
        taken[device] += local.numel() * each // shards
        parameters[device] += local.numel()
    if sharded:
        taken[own] += _gathered_bytes(model)
    if shards > 1:  # What the GPU holds now may be about to be sharded.
        return dict(taken), parameters
    return {x: max(taken[x], torch.cuda.memory_allocated(x)) for x in taken}, parameters


def _gathered_bytes(model: nn.Module) -> int:
    """FSDP holds the embeddings, the head and two layers whole, with their gradients."""
    root, decoder = model_parts(model)
    ends = [root.get_input_embeddings(), root.get_output_embeddings()]
    outer = {weight for module in filter(None, ends) for weight in module.parameters()}
    layers = decoder.config.num_hidden_layers
    return sum(
        weight.numel()
        * (weight.element_size() + GRADIENT_BYTES * weight.requires_grad)
        * (layers if weight in outer else 2)
        // layers
        for weight in model.parameters()
    )


def _fsdp_plugin(accelerator: Accelerator) -> object:
    return getattr(accelerator.state, "fsdp_plugin", None)
