"""The hook on the models around a backbone: a head, a composite or a `PeftModel`.

Only they see what takes a row for a sample, and a composite may hand its backbone embeddings and
finished masks in place of what the caller gave.
"""

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from hf_attn.attention.boundaries import BUILD_BEFOREHAND
from hf_attn.errors import UnsupportedError
from hf_attn.integration import guards, neftune, reading, unpadding
from hf_attn.integration.forward_context import CONTEXT, NAME, Arguments, ForwardContext, continued
from hf_attn.integration.state import Call, patch_options, state_of
from hf_attn.models.capabilities import neftune_embedding, of_backbone, why_row_wise
from hf_attn.models.families import FAMILIES
from hf_attn.packing.prefix_tree import PrefixTree

MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "mm_encoder_outputs")


def enter(model: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Call | None:
    state = state_of(model)
    backbone = state.backbones[-1]
    if backbone.config._attn_implementation != NAME:
        return None
    arguments = state.by_name(args, kwargs)
    # PEFT may call the model's `forward` directly, past that model's own hook.
    inner = model if isinstance(model, PreTrainedModel) else _base_model(model)
    by_row = why_row_wise(model) or why_row_wise(inner)
    if arguments.get("start_positions") is not None:
        by_row = "the loss for question answering takes one answer a row"
    if reason := (by_row and f"{by_row}. {guards.PAD_INSTEAD}") or guards.why_not_replicated(model):
        _refuse_pack(reason, arguments)
        arguments.pop("seq_info", None)  # which would not count a prompt's virtual tokens
    if arguments.get("seq_info") is not None and arguments.get("labels") is not None:
        _refuse_unshifted_loss(inner, backbone)

    composite = isinstance(model, PreTrainedModel) and model.config is not backbone.config
    keep_rows = model is not inner and (bool(by_row) and not _is_prompted(model))
    keep_rows = keep_rows or arguments.get("adapter_names") is not None
    if state.takes_keywords and (keep_rows or composite):
        context = arguments[CONTEXT] = continued(arguments)
        context._keep_rows = context._keep_rows or keep_rows
        if composite:
            _note_inputs(model, backbone, context, arguments)
    return state.as_call(args, arguments)


def _base_model(model: nn.Module) -> nn.Module:
    inner: nn.Module = model.get_base_model()  # type: ignore[operator]
    return inner


def _is_prompted(model: nn.Module) -> bool:
    return bool(getattr(model, "_is_prompt_learning", False))


def _note_inputs(
    model: nn.Module, backbone: PreTrainedModel, context: ForwardContext, arguments: Arguments
) -> None:
    mask = arguments.get("attention_mask")
    context._outer_mask = mask if isinstance(mask, Tensor) else None
    context._has_media = any(arguments.get(name) is not None for name in MEDIA)
    known = getattr(model.config, "model_type", None) in FAMILIES
    # Equal ids are equal tokens only if nothing else goes into the embeddings.
    by_ids = known and not context._has_media and arguments.get("inputs_embeds") is None
    context._outer_ids = arguments.get("input_ids") if by_ids else None
    if known and patch_options(backbone) is not None:
        unpadding.take_tree(context, arguments)
    if backbone.training and neftune_embedding(backbone) is not None and context._tree is None:
        neftune.scale_by_sample(backbone, _read_on_host(arguments))


def _refuse_pack(reason: str, arguments: Arguments) -> None:
    if isinstance(arguments.get("position_ids"), PrefixTree):
        raise UnsupportedError(reason)
    seq_info = arguments.get("seq_info")
    context = (_read_on_host if seq_info is None else _read)(arguments)
    rounded_up = getattr(seq_info, "_filler", 0) and len(getattr(seq_info, "lengths", ())) > 1
    if context._is_packed or rounded_up:
        raise UnsupportedError(reason)


def _refuse_unshifted_loss(model: nn.Module, backbone: PreTrainedModel) -> None:
    can = of_backbone(backbone.config, None, patched=False)
    if can.unshifted_loss and isinstance(model, GenerationMixin):
        raise UnsupportedError(
            f"{type(model).__name__} compares each position with its own label, but a packed "
            "batch's labels are those of a causal model, which takes the next. Leave the labels "
            "out of the call, and use hf_attn.token_logprobs(model, batch)."
        )


def _read(arguments: Arguments) -> ForwardContext:
    context = ForwardContext()
    if (tokens := reading.tokens_of(arguments)) is not None:
        context._shape = tokens.shape[0], tokens.shape[1]
        reading.read_call(context, arguments, tokens.device)
    return context


def _read_on_host(arguments: Arguments) -> ForwardContext:
    if not any(arguments.get(name) is not None for name in reading.BOUNDARY_TENSORS):
        return _read(arguments)
    context: ForwardContext = _read_uncompiled(arguments)
    return context


_read_uncompiled = torch.compiler.disable(_read, reason=BUILD_BEFOREHAND)
