"""The entry: the pair of hooks around a text backbone.

`enter` reads the call, refuses what cannot be exact, packs the batch if the model is patched, and
makes the `ForwardContext`. `leave` gives the outputs back in the caller's shape. Compiled and
uncompiled code both come this way.
"""

from dataclasses import replace
from typing import Any

import torch
from transformers import Cache, PreTrainedModel
from transformers.utils.generic import ModelOutput

from hf_attn.attention.boundaries import BUILD_BEFOREHAND
from hf_attn.errors import UnsupportedError
from hf_attn.integration import guards, neftune, reading, unpadding
from hf_attn.integration.forward_context import CONTEXT, NAME, Arguments, ForwardContext, continued
from hf_attn.integration.mask import ContextCarrier
from hf_attn.integration.state import Call, PatchOptions, state_of
from hf_attn.integration.unavailable import Unavailable
from hf_attn.models.capabilities import of_backbone

# Their layers pass no keywords on, so the context goes with the mask.
DROP_KEYWORDS = ("falcon", "nemotron", "stablelm")
NO_POOLER = (
    "a pooler gives one result a row, not one a sample, so a packed batch has no pooler_output. "
    f"Pool last_hidden_state by the samples' lengths. Or else: {guards.PAD_INSTEAD}"
)


def enter(backbone: PreTrainedModel, args: tuple[object, ...], kwargs: Arguments) -> Call | None:
    config, state = backbone.config, state_of(backbone)
    if config._attn_implementation != NAME:
        return None
    arguments = state.by_name(args, kwargs)
    context, tokens = continued(arguments), reading.tokens_of(arguments)
    if context._idle_tower is not None:
        arguments["inputs_embeds"] = context._idle_tower(arguments["inputs_embeds"])
    if tokens is not None and not reading.is_paged(arguments):
        context._shape = tokens.shape[0], tokens.shape[1]
        unpadding.take_tree(context, arguments)
        on_host = reading.reads_tensors(context, arguments)
        on_host = on_host or unpadding.reads_tensors(state.options, context, arguments)
        prepare = _prepare_on_host if on_host else _prepare
        arguments = prepare(backbone, state.options, context, arguments, tokens.device)
        mask = arguments.get("attention_mask")
        plain = mask is None or (isinstance(mask, torch.Tensor) and mask.ndim == 2)
        if plain and config.model_type in DROP_KEYWORDS and not getattr(config, "alibi", False):
            arguments["attention_mask"] = ContextCarrier(context, mask, tokens.shape[1])
    if state.takes_keywords:
        arguments[CONTEXT] = context
    elif context._is_packed:
        guards.check_arrival(backbone, context)
    return state.as_call(args, arguments)


def _prepare(
    backbone: PreTrainedModel,
    options: PatchOptions | None,
    context: ForwardContext,
    arguments: Arguments,
    device: torch.device,
) -> Arguments:
    """The arguments that the backbone is to run on."""
    config, cls = backbone.config, type(backbone)
    can = of_backbone(config, cls, patched=options is not None)
    if context._tree is None:
        reading.read_call(context, arguments, device)
    if (reason := guards.why_not_replicated(backbone)) and context._is_packed:
        raise UnsupportedError(reason)
    guards.check_checkpointing(backbone)
    _warn_of_filler(backbone, context, arguments)
    if can.own_positions and arguments.get("seq_info") is not None and not context._is_packed:
        arguments["position_ids"] = None  # The collator's count from 0, and this model's do not.
    arguments = unpadding.repack(backbone, can, options, context, arguments, device)
    if context._repacking is None and can.family is not None and can.family.recurrent:
        can = of_backbone(config, cls, patched=False)  # Only a repacked row is kept apart.
    if can.may_pack_by_cu_seq_lens and arguments.get("cu_seq_lens_q") is not None:
        can = replace(can, why_not_pack=None)  # Attention checks what the indexer has chosen.
    if not (getattr(config, "is_encoder_decoder", False) and not context._is_packed):
        guards.check_call(can, context, arguments)
    if arguments.get("input_ids") is not None:
        neftune.scale_by_sample(backbone, context)
    if "logits_to_keep" in state_of(backbone).parameters:
        arguments["logits_to_keep"] = None  # or Gemma 4's last layers would run on a few tokens
    return arguments


_prepare_on_host = torch.compiler.disable(_prepare, reason=BUILD_BEFOREHAND)


def leave(
    backbone: PreTrainedModel, args: tuple[object, ...], kwargs: Arguments, output: Any
) -> object:
    context: ForwardContext | None = kwargs.get(CONTEXT)
    if context is None:
        return None
    ours = backbone.config._attn_implementation == NAME
    if ours:
        guards.check_arrival(backbone, context)
    if context._repacking is not None:
        return unpadding.restore(backbone.config, context, output)
    if context._score is not None:
        context._score(output[0], None)
    if ours:
        for value in output.values() if isinstance(output, ModelOutput) else output:
            if isinstance(value, Cache):
                guards.mark_cache(value, context)
    if getattr(backbone, "pooler", None) is not None and context._is_packed:
        if isinstance(output, tuple):
            return output[0], Unavailable(NO_POOLER), *output[2:]
        output.pooler_output = Unavailable(NO_POOLER)
    return output


def _warn_of_filler(
    backbone: PreTrainedModel, context: ForwardContext, arguments: Arguments
) -> None:
    routed = arguments.get("output_router_logits")
    routed = getattr(backbone.config, "output_router_logits", False) if routed is None else routed
    info = context._slices and context._slices.seq_info
    if routed and info and info._filler and info.cu_seqlens_q.shape[0] > 2:  # not an idle rank's
        guards.warn(
            "The router loss counts the filler tokens of pad_to_multiple_of. Leave that unset."
        )
