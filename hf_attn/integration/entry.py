"""The entry: the hooks through which every call of a model passes, compiled or not.

`enter_outer` runs on the models around a text backbone: a head, a composite or a `PeftModel`. Only
they see what takes a row for a sample, and a composite may hand its backbone embeddings and
finished masks in place of what the caller gave.

`enter` runs on the backbone. It reads the call, packs the batch if the model is patched, refuses
what cannot be exact, and passes a `BatchLayout` on. `leave` gives the outputs back in the caller's
shape. `attach` puts these hooks on a model, as it is built, switched to the flag or patched.
"""

import inspect
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import Cache, GenerationMixin, PreTrainedModel
from transformers.utils.generic import ModelOutput

from hf_attn.attention.boundaries import BUILD_BEFOREHAND
from hf_attn.errors import UnsupportedError
from hf_attn.integration import guards, indexers, per_sample, reading, unpadding, vision
from hf_attn.integration.guards import Unavailable
from hf_attn.integration.layout import (
    CONTEXT,
    NAME,
    Arguments,
    BatchLayout,
    Call,
    OuterInputs,
    layout_in,
    request_in,
)
from hf_attn.integration.mask_function import LayoutCarrier, lazy_masks_in
from hf_attn.integration.unpadding import PatchOptions
from hf_attn.models.capabilities import backbone_capabilities, neftune_embedding, why_row_wise
from hf_attn.models.families import family_of
from hf_attn.models.parts import is_peft_model, text_backbones, why_never_called

STATE = "_hf_attn_hooks"
MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "mm_encoder_outputs")
NO_POOLER = (
    "a pooler gives one result a row, not one a sample, so a packed batch has no pooler_output. "
    f"Pool last_hidden_state by the samples' lengths. Or else: {guards.PAD_INSTEAD}"
)


@dataclass(kw_only=True)
class HookState:
    """What a hooked model keeps. It lies in the module's attributes, so a copy has its own.

    Attributes:
        parameters: The names of the positional parameters of `forward`.
        takes_keywords: Whether `forward` has `**kwargs`.
        backbones: The text backbones inside this model. Empty if it is one itself.
        options: On a backbone, those of `patch`. None if it only has the flag.
    """

    parameters: tuple[str, ...]
    takes_keywords: bool
    backbones: list[PreTrainedModel]
    handles: list[RemovableHandle]
    options: PatchOptions | None = None

    def by_name(self, args: tuple[object, ...], kwargs: Arguments) -> Arguments:
        return {**dict(zip(self.parameters, args, strict=False)), **kwargs}

    def as_call(self, args: tuple[object, ...], arguments: Arguments) -> Call:
        """The inverse of `by_name`, with as many positional arguments as `args` had."""
        names = self.parameters[: len(args)]
        kwargs = {name: value for name, value in arguments.items() if name not in names}
        return (*(arguments.get(name) for name in names), *args[len(names) :]), kwargs


class DroppedKeywords:
    """The keywords that Falcon's head would not pass on, travelling as its `output_attentions`."""

    NAMES = (CONTEXT, "output_attentions", *unpadding.BOUNDARIES)

    def __init__(self, arguments: Arguments) -> None:
        self.keywords = {name: arguments.get(name) for name in self.NAMES}


def state_of(module: nn.Module) -> HookState:
    state: HookState = getattr(module, STATE)
    return state


def patch_options(backbone: nn.Module) -> PatchOptions | None:
    return state_of(backbone).options if STATE in vars(backbone) else None


def enter_outer(model: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Call | None:
    """The pre-hook of a model around a backbone."""
    state = state_of(model)
    backbone = state.backbones[-1]
    if backbone.config._attn_implementation != NAME:
        return None
    arguments = state.by_name(args, kwargs)
    # PEFT may call the model's `forward` directly, past that model's own hook.
    inner = model if isinstance(model, PreTrainedModel) else model.get_base_model()  # type: ignore[operator]
    by_row = why_row_wise(model) or why_row_wise(inner)
    if arguments.get("start_positions") is not None:
        by_row = "the loss for question answering takes one answer a row"
    reason = f"{by_row}. {guards.PAD_INSTEAD}" if by_row else guards.why_not_replicated(model)
    if reason:
        guards.check_one_sample_a_row(arguments, reason)
        arguments.pop("seq_info", None)  # which would not count a prompt's virtual tokens
    if arguments.get("seq_info") is not None and arguments.get("labels") is not None:
        guards.check_shifts_labels(inner, backbone)
    guards.check_adapters(inner, arguments)

    prompted = getattr(model, "_is_prompt_learning", False)
    adapts_by_row = model is not inner and bool(by_row) and not prompted
    if state.takes_keywords and (adapts_by_row or arguments.get("adapter_names") is not None):
        arguments[CONTEXT] = request_in(arguments).replace(outer=OuterInputs(keep_rows=True))
    if state.takes_keywords and model is inner and model.config is not backbone.config:
        _note_composite_inputs(model, backbone, arguments)
    if model is inner and family_of(model.config.model_type).head_drops_keywords:
        arguments["output_attentions"] = DroppedKeywords(arguments)
    return state.as_call(args, arguments)


def _note_composite_inputs(
    model: PreTrainedModel, backbone: PreTrainedModel, arguments: Arguments
) -> None:
    """Put into the request what the backbone would not see of the caller's arguments."""
    request, mask = request_in(arguments), arguments.get("attention_mask")
    has_media = any(arguments.get(name) is not None for name in MEDIA)
    known = family_of(model.config.model_type).attention_only is None
    # Equal ids are equal tokens only if nothing else goes into the embeddings.
    by_ids = known and not has_media and arguments.get("inputs_embeds") is None
    outer = OuterInputs(
        mask=mask if isinstance(mask, Tensor) else None,
        ids=arguments.get("input_ids") if by_ids else None,
        has_media=has_media,
        keep_rows=request.outer.keep_rows,
    )
    arguments[CONTEXT] = request.replace(outer=outer)
    if known and patch_options(backbone) is not None:
        reading.take_tree(arguments)
        unwanted = backbone.training or request_in(arguments).tree is not None
        if unwanted and arguments.get("use_cache") is None and reading.cache_of(arguments) is None:
            arguments["use_cache"] = False  # SmolVLM would make one, and a cache prevents packing.
    noisy = backbone.training and neftune_embedding(backbone) is not None
    if noisy and (layout := reading.peek(arguments)) is not None:
        per_sample.scale_noise(backbone, layout)


def enter(backbone: PreTrainedModel, args: tuple[object, ...], kwargs: Arguments) -> Call | None:
    """The backbone's pre-hook."""
    config, state = backbone.config, state_of(backbone)
    if config._attn_implementation != NAME:
        return None
    arguments = state.by_name(args, kwargs)
    if isinstance(dropped := arguments.get("output_attentions"), DroppedKeywords):
        arguments |= dropped.keywords
    request, tokens = request_in(arguments), reading.tokens_of(arguments)
    if request.idle_tower is not None:
        arguments["inputs_embeds"] = request.idle_tower(arguments["inputs_embeds"])
    if tokens is None or reading.is_paged(arguments):
        layout = BatchLayout(request=request, memo={})
    else:
        reading.take_tree(arguments)
        on_host = reading.needs_host(arguments, tokens)
        on_host = on_host or unpadding.needs_host(state.options, arguments)
        prepare = _prepare_on_host if on_host else _prepare
        arguments, layout = prepare(backbone, arguments, tokens)
        if family_of(config.model_type).drops_keywords and not getattr(config, "alibi", False):
            _send_with_mask(layout, arguments)
    if state.takes_keywords:
        arguments[CONTEXT] = layout
    else:
        arguments.pop(CONTEXT, None)
        guards.check_reached_attention(backbone, layout)
    return state.as_call(args, arguments)


def _send_with_mask(layout: BatchLayout, arguments: Arguments) -> None:
    """For layers that pass no keywords on. A finished mask needs no layout."""
    assert layout.shape is not None
    mask = arguments.get("attention_mask")
    if mask is None or (isinstance(mask, Tensor) and mask.ndim == 2):
        arguments["attention_mask"] = LayoutCarrier(layout, mask, layout.shape[1])


def _prepare(
    backbone: PreTrainedModel, arguments: Arguments, tokens: Tensor
) -> tuple[Arguments, BatchLayout]:
    """The arguments that the backbone is to run on, and their layout."""
    config, cls, state = backbone.config, type(backbone), state_of(backbone)
    can = backbone_capabilities(config, cls, patched=state.options is not None)
    layout = reading.read_layout(arguments, tokens)
    if (reason := guards.why_not_replicated(backbone)) and layout.is_packed:
        raise UnsupportedError(reason)
    guards.check_checkpointing(backbone)
    guards.check_adapters(backbone, arguments)
    layout = layout.replace(router_filler=_router_filler(backbone, arguments))
    if "position_ids" in state.parameters:
        per_sample.fill_in_positions(can, layout, arguments)
    if can.rope in ("dynamic", "longrope"):
        per_sample.prepare_rope(backbone, can, layout, arguments)
    masks = lazy_masks_in(arguments.get("attention_mask"))
    arguments, layout = unpadding.repack(backbone, can, state.options, layout, arguments, tokens)
    if layout.request.outer.has_media and (redo := vision.image_attention(masks, layout)):
        arguments["attention_mask"], layout = None, layout.replace(image_attention=redo)
    if layout.repacking is None and can.family is not None and can.family.recurrent:
        # Recurrent layers keep samples apart only in a repacked row.
        can = backbone_capabilities(config, cls, patched=False)
    if can.may_pack_by_cu_seq_lens and arguments.get("cu_seq_lens_q") is not None:
        can = replace(can, why_not_pack=None)  # Attention checks what the indexer has chosen.
    # In this order, compiled code does not ask, and keeps one graph for one sample and for many.
    if not getattr(config, "is_encoder_decoder", False) or layout.is_packed:
        guards.check_call(can, layout, arguments)
    if arguments.get("input_ids") is not None:
        per_sample.scale_noise(backbone, layout)
    if "logits_to_keep" in state.parameters:
        arguments["logits_to_keep"] = None  # or Gemma 4's last layers would run on a few tokens
    return arguments, layout


_prepare_on_host = torch.compiler.disable(_prepare, reason=BUILD_BEFOREHAND)


def leave(
    backbone: PreTrainedModel, args: tuple[object, ...], kwargs: Arguments, output: Any
) -> object:
    """The backbone's first forward hook."""
    layout, score = layout_in(kwargs), request_in(kwargs).score
    repacked = layout is not None and layout.repacking is not None
    if score is not None and not repacked:  # also without the flag, for log-probabilities
        score(output[0], None)
    if layout is None:
        return None
    guards.check_reached_attention(backbone, layout)
    if repacked:
        output = unpadding.restore(backbone.config, layout, output)
    else:
        for value in output.values() if isinstance(output, ModelOutput) else output:
            if isinstance(value, Cache):
                guards.mark_cache(value, layout)
    if layout.router_filler and getattr(output, "router_logits", None) is not None:
        output.router_logits = tuple(
            x.reshape(-1, x.shape[-1])[: -layout.router_filler] for x in output.router_logits
        )
    if getattr(backbone, "pooler", None) is not None and layout.is_packed:
        if isinstance(output, tuple):
            return output[0], Unavailable(NO_POOLER), *output[2:]
        output.pooler_output = Unavailable(NO_POOLER)
    return output


def _router_filler(backbone: PreTrainedModel, arguments: Arguments) -> int:
    """The filler of `pad_to_multiple_of`, if a router loss would count it."""
    routed = arguments.get("output_router_logits")
    routed = getattr(backbone.config, "output_router_logits", False) if routed is None else routed
    info = arguments.get("seq_info")
    if not routed or info is None or not info.segments.filler:
        return 0
    is_idle = info.cu_seqlens_q.shape[0] <= 2  # Its router loss must stay finite.
    return 0 if is_idle else int(info.segments.filler)


def attach_to_new_models() -> None:
    """From now on, every model that takes the flag gets the hooks."""
    nn.modules.module.register_module_module_registration_hook(_on_registration)
    switch = PreTrainedModel.set_attn_implementation

    @wraps(switch)
    def set_attn_implementation(model: PreTrainedModel, *args: object, **kwargs: object) -> None:
        switch(model, *args, **kwargs)  # type: ignore[arg-type]
        if _has_flag(model):
            attach(model)

    PreTrainedModel.set_attn_implementation = set_attn_implementation  # type: ignore[method-assign,assignment]


def attach(model: nn.Module) -> None:
    """Hook the text backbones in `model`, and the models around them. Twice is as once."""
    for module in model.modules():
        if _is_model(module):
            _hook(module, text_backbones(module))
    for backbone in text_backbones(model):
        state_of(backbone).handles += indexers.hook(backbone.config, backbone)


def detach(model: nn.Module) -> None:
    for module in model.modules():
        if STATE in vars(module):
            for handle in vars(module).pop(STATE).handles:
                handle.remove()


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """torch calls this for each submodule of any module, just before the parent holds it."""
    if child is None or not _is_model(parent):
        return
    if isinstance(parent, PreTrainedModel):
        if not _has_flag(parent):
            return
        _refuse_if_never_called(parent)
        vision.hook_if_tower(parent, name, child)
        backbones = text_backbones(parent)
        if inner := text_backbones(child):
            backbones = [x for x in backbones if x is not parent] + inner
        _hook(parent, backbones)
        if backbones == [parent]:
            state_of(parent).handles += indexers.hook(parent.config, child)
    elif name == "base_model":
        _hook(parent, [x for x in text_backbones(child) if STATE in vars(x)])


def _hook(module: nn.Module, backbones: list[PreTrainedModel]) -> None:
    """A model that is being built looks like a backbone until it gets one, so this may change."""
    inner = [backbone for backbone in backbones if backbone is not module]
    state: HookState | None = vars(module).get(STATE)
    if state is not None and bool(state.backbones) == bool(inner) and backbones:
        state.backbones = inner
        return
    for handle in vars(module).pop(STATE).handles if state else ():
        handle.remove()
    if not backbones:
        return
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    if inner:
        handles = [module.register_forward_pre_hook(enter_outer, with_kwargs=True)]
    else:
        handles = [
            module.register_forward_pre_hook(enter, with_kwargs=True),
            module.register_forward_hook(leave, with_kwargs=True, prepend=True),
        ]
    vars(module)[STATE] = HookState(
        parameters=tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD),
        takes_keywords=any(x.kind is x.VAR_KEYWORD for x in parameters),
        backbones=inner,
        handles=handles,
    )


def _is_model(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) or is_peft_model(module)


def _has_flag(model: PreTrainedModel) -> bool:
    if (config := vars(model).get("config")) is None:
        return False
    configs = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    return any(getattr(each, "_attn_implementation", None) == NAME for each in configs)


def _refuse_if_never_called(model: PreTrainedModel) -> None:
    """Such a language model would accept a packed batch, and mix the samples."""
    config, cls = model.config, type(model)
    if not isinstance(model, GenerationMixin) or not cls.__module__.startswith("transformers"):
        return
    # A composite's text model comes from another file.
    if config.get_text_config() is config and (problem := why_never_called(model)):
        raise UnsupportedError(
            f'{cls.__name__} {problem}, so attn_implementation="hf_attn" would do nothing and '
            "packed samples would see each other. Load it without the flag, and do not pack."
        )
