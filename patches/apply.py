"""`patch` and `unpatch`."""

import copy
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_attn.integration import families
from hf_attn.integration.attention import NAME
from hf_attn.integration.forward_context import text_backbones
from hf_attn.patches import (
    attention,
    backbone,
    continuous_batching,
    llama,
    loss,
    mechanism,
    mistral,
    others,
    projections,
    qwen,
    recurrent,
    sharing,
)
from hf_attn.patches.family import Family, Settings
from hf_attn.patches.mechanism import Target

FAMILIES = llama.FAMILIES | qwen.FAMILIES | mistral.FAMILIES | others.FAMILIES
STOCK_ATTENTION = "_hf_attn_stock_attention"
Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model, *, unpad: bool = True, fused_loss: bool = True, share_prefixes: bool = False
) -> Model:
    """Make a loaded model skip padding and unneeded logits, in place. Returns the model.

    It may be wrapped by PEFT, before or after. A second call replaces the options.

    Args:
        unpad: Pack a padded batch at the backbone's entry, and restore its shape at the exit.
        fused_loss: In training with labels, compute logits only at the targets, in chunks. The
            output then has no logits, unless the model is called with `return_logits=True`.
        share_prefixes: In a padded batch, compute the tokens that rows begin with alike once.
    """
    root, decoder = model_parts(model)
    family = family_of(decoder)
    renamed = "cache" in inspect.signature(type(decoder).forward).parameters
    settings = Settings(
        family=family,
        unpad=unpad,
        fused_loss=fused_loss,
        share_prefixes=share_prefixes,
        cache_name="cache" if renamed else "past_key_values",
    )
    fusable = family is not None and has_stock_loss(root, decoder)
    found = [
        (module, method, target.replacement)
        for start, target in _targets(root, decoder, family)
        for module, method in mechanism.locate(start, target)
        if _is_declared(module, target, family)
    ]
    if family is None and (unpad or fused_loss or share_prefixes):
        _warn(
            f"only attention is changed in {type(decoder).__name__}: hf_attn does not know the "
            "rest of it"
        )
    elif fused_loss and not fusable and isinstance(root, GenerationMixin):
        _warn(f"{type(root).__name__} keeps its own loss, which hf_attn does not know how to fuse")

    # Nothing has changed so far, and nothing below can refuse.
    _switch_attention(model, root, decoder)
    for module, method, replacement in found:
        mechanism.replace(module, method, replacement, settings)
    if fusable:
        root.loss_function = loss.loss_function
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place. Wrappers that others have added since stay. Returns the model."""
    for module in model.modules():
        mechanism.restore(module)
        if vars(module).get("_loss_function") is loss.loss_function:
            del vars(module)["_loss_function"]
        if STOCK_ATTENTION in vars(module):
            config: Any = module.config
            config._attn_implementation = vars(module).pop(STOCK_ATTENTION)
    return model


@contextmanager
def patched(model: nn.Module, *, fused_loss: bool = True) -> Iterator[None]:
    """Patch for a while. A model that is patched already keeps its options."""
    if any(map(mechanism.is_replaced, model.modules())):
        yield
        return
    patch(model, fused_loss=fused_loss)
    try:
        yield
    finally:
        unpatch(model)


def why_not_shared(model: nn.Module, *, training: bool) -> str | None:
    """Why the collator's shared batches would be of no use to this model, or None."""
    root, decoder = model_parts(model)
    family = family_of(decoder)
    if family is None or root.config is not decoder.config:
        return f"hf_attn does not know all of {type(root).__name__}"
    return sharing.why_inexact(decoder, family, training=training)


def family_of(decoder: Any) -> Family | None:
    return FAMILIES.get(decoder.config.model_type) if _is_stock(decoder) else None


def model_parts(model: nn.Module) -> tuple[Any, Any]:
    """The outermost transformers model, and its text decoder."""
    decoders = text_backbones(model) if isinstance(model, nn.Module) else []
    if len(decoders) != 1:
        raise ValueError(
            f"patch needs a transformers model with one text decoder, but {type(model).__name__} "
            f"has {len(decoders)}. Patch each language model by itself."
        )
    root = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    if problem := families.why_never_called(decoders[0]):
        raise ValueError(f"{type(root).__name__} {problem}, so it cannot be patched")
    return root, decoders[0]


def _targets(root: Any, decoder: Any, family: Family | None) -> list[tuple[nn.Module, Target]]:
    targets = [(decoder, Target(path="forward", replacement=backbone.forward))] if family else []
    if family and family.attention:
        targets.append(
            (decoder, Target(path="layers.*.self_attn.forward", replacement=attention.forward))
        )
    if family and family.mlp:
        mlp = projections.mlp_forward
        targets.append((decoder, Target(path="layers.*.mlp.forward", replacement=mlp)))
    if family and family.recurrent and "linear_attention" in decoder.config.layer_types:
        targets.append(
            (decoder, Target(path="layers.*.linear_attn.forward", replacement=recurrent.forward))
        )
    if isinstance(root, GenerationMixin):
        start = continuous_batching.init_continuous_batching
        targets.append(
            (root, Target(path="init_continuous_batching", replacement=start, required=False))
        )
        targets.append((root, Target(path="forward", replacement=loss.forward)))
    return targets


def _is_stock(module: nn.Module) -> bool:
    """Whether it runs transformers' own forward, not a subclass's or that of downloaded code."""
    return type(module).forward.__module__.startswith("transformers.models.")


def _is_declared(module: Any, target: Target, family: Any) -> bool:
    """Whether a layer that we rewrite is still the one that its family names."""
    if target.replacement is attention.forward:
        name, parts = family.attention, "q k v o"
    elif target.replacement is projections.mlp_forward:
        name, parts = family.mlp, "gate up down"
    else:
        return True
    whole = all(hasattr(module, f"{part}_proj") for part in parts.split())
    return whole and _is_stock(module) and name in {cls.__name__ for cls in type(module).__mro__}


def has_stock_loss(root: Any, decoder: Any) -> bool:
    if not (
        _is_stock(root) and root.config is decoder.config and isinstance(root, GenerationMixin)
    ):
        return False
    return getattr(root, "loss_function", None) in (ForCausalLMLoss, loss.loss_function)


def _switch_attention(model: nn.Module, root: Any, decoder: Any) -> None:
    if decoder.config._attn_implementation == NAME:
        return
    # Models that were built from one configuration object share it, so this one gets its own.
    copies: dict[int, Any] = {}
    copy.deepcopy(root.config, copies)
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            vars(module)["config"] = copies.get(id(config), config)
    vars(decoder)[STOCK_ATTENTION] = decoder.config._attn_implementation
    decoder.config._attn_implementation = NAME


def _warn(message: str) -> None:
    warnings.warn(f"hf_attn.patch: {message}.", stacklevel=3)
