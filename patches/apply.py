"""`patch` and `unpatch`."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from hf_attn.integration import hooks
from hf_attn.integration.forward_context import NAME
from hf_attn.integration.state import STATE, PatchOptions, patch_options, state_of
from hf_attn.models.capabilities import capabilities
from hf_attn.models.parts import model_parts, text_backbones
from hf_attn.patches import continuous_batching, layers, long_samples, loss, mechanism, recurrent

STOCK_ATTENTION = "_hf_attn_stock_attention"
Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model, *, unpad: bool = True, fused_loss: bool = True, share_prefixes: bool = False
) -> Model:
    """Make a loaded model skip padding and unneeded logits, in place. Returns the model.

    It may be wrapped by PEFT, before or after. A second call replaces the options.

    >>> import torch
    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> config = LlamaConfig(num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    >>> model = patch(LlamaForCausalLM(config))
    >>> ids, mask = torch.tensor([[5, 6, 7], [8, 9, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    >>> model(ids, mask, labels=ids.where(mask == 1, -100)).loss.backward()

    Args:
        unpad: Pack a padded batch at the backbone's entry, and restore its shape at the exit.
        fused_loss: In training with labels, compute logits only at the targets, in chunks. The
            output then has no logits, unless the model is called with `return_logits=True`.
        share_prefixes: In a padded batch, compute a prefix that several rows have only once.
            Under dropout, the copies of a token then share one mask.
    """
    (root, decoder), can = model_parts(model), capabilities(model)
    recurrent_layers = recurrent.layers_of(decoder) if can.family and can.family.recurrent else []
    generates, repatched = isinstance(root, GenerationMixin), patch_options(decoder) is not None
    if can.family is None and (unpad or fused_loss or share_prefixes):
        name = type(decoder).__name__
        _warn(f"only attention is changed in {name}, beside leaner layers: {can.why_not_unpad}")
    elif fused_loss and generates and can.why_not_fuse_loss:
        _warn(can.why_not_fuse_loss)

    # Nothing has changed so far, and nothing below can refuse.
    _switch_attention(model, root, decoder)
    hooks.attach(model)
    state_of(decoder).options = PatchOptions(
        unpad=unpad, fused_loss=fused_loss, share_prefixes=share_prefixes
    )
    layers.rewrite(decoder)
    for layer in recurrent_layers:
        recurrent.hook(layer)
    if generates and root is not decoder:
        if not (repatched and mechanism.has_foreign_forward(root)):  # which calls ours already
            mechanism.replace(root, "forward", loss.forward)
        if hasattr(root, "init_continuous_batching"):
            start = continuous_batching.init_continuous_batching
            mechanism.replace(root, "init_continuous_batching", start)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place. Wrappers that others have added since stay. Returns the model.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> model = patch(LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, hidden_size=64)))
    >>> model.config._attn_implementation, unpatch(model).config._attn_implementation
    ('hf_attn', 'sdpa')
    """
    for module in model.modules():
        mechanism.restore(module)
        recurrent.unhook(module)
        vars(module).pop(long_samples.LIMIT, None)
        if STATE in vars(module):
            state_of(module).options = None
        if STOCK_ATTENTION in vars(module):
            _set_attention(module, vars(module).pop(STOCK_ATTENTION))
    if not any(backbone.config._attn_implementation == NAME for backbone in text_backbones(model)):
        hooks.detach(model)
    return model


@contextmanager
def patched(model: nn.Module, *, fused_loss: bool = True) -> Iterator[None]:
    """Patch for a while. A model that is patched already keeps its options."""
    if any(map(patch_options, text_backbones(model))):
        yield
        return
    patch(model, fused_loss=fused_loss)
    try:
        yield
    finally:
        unpatch(model)


def _switch_attention(model: nn.Module, root: PreTrainedModel, decoder: PreTrainedModel) -> None:
    if decoder.config._attn_implementation == NAME:
        return
    # Models that were built from one configuration object share it, so this one gets its own.
    copies: dict[int, object] = {}
    copy.deepcopy(root.config, copies)
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            vars(module)["config"] = copies.get(id(config), config)
    vars(decoder)[STOCK_ATTENTION] = decoder.config._attn_implementation
    _set_attention(decoder, NAME)


def _set_attention(decoder: nn.Module, name: str) -> None:
    """Where PEFT has copied a layer, the copy has a configuration of its own, which must follow."""
    for module in decoder.modules():
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig) and config._attn_implementation != name:
            config._attn_implementation = name


def _warn(message: str) -> None:
    warnings.warn(f"hf_attn.patch: {message}.", stacklevel=3)
