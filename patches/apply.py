"""`patch` and `unpatch`."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import (
    ContinuousBatchingConfig,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)

from hf_attn.errors import UnsupportedError
from hf_attn.integration.entry import STATE, attach, detach, patch_options, state_of
from hf_attn.integration.layout import NAME
from hf_attn.integration.unpadding import PatchOptions
from hf_attn.layers.linear import compute_dtype
from hf_attn.layers.saved_tensors import TILE_TOKENS, HostOffload
from hf_attn.models.capabilities import capabilities
from hf_attn.models.parts import model_parts, text_backbones, vision_tower
from hf_attn.parallel.ranks import fsdp_units
from hf_attn.patches import experts, forwards, lean_layers, memory_estimate, recurrent
from hf_attn.patches.fused_loss import causal_lm_forward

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
    attach(model)
    state_of(decoder).options = PatchOptions(
        unpad=unpad, fused_loss=fused_loss, share_prefixes=share_prefixes
    )
    forwards.replace(decoder, "forward", _decoder_forward)
    lean_layers.rewrite(decoder)
    experts.rewrite(decoder)
    if (tower := vision_tower(root)) is not None:
        forwards.replace(tower, "forward", _tower_forward)
    for layer in recurrent_layers:
        recurrent.hook(layer)
    if generates and root is not decoder:
        if not (repatched and forwards.has_foreign_forward(root)):  # which calls ours already
            forwards.replace(root, "forward", causal_lm_forward)
        if hasattr(root, "init_continuous_batching"):
            forwards.replace(root, "init_continuous_batching", _init_continuous_batching)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place. Wrappers that others have added since stay. Returns the model.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> model = patch(LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, hidden_size=64)))
    >>> model.config._attn_implementation, unpatch(model).config._attn_implementation
    ('hf_attn', 'sdpa')
    """
    for module in model.modules():
        forwards.restore(module)
        experts.restore(module)
        recurrent.unhook(module)
        vars(module).pop(lean_layers.LIMIT, None)
        if STATE in vars(module):
            state_of(module).options = None
        if STOCK_ATTENTION in vars(module):
            _set_attention(module, vars(module).pop(STOCK_ATTENTION))
    if not any(backbone.config._attn_implementation == NAME for backbone in text_backbones(model)):
        detach(model)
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


def _decoder_forward(
    decoder: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """In a long forward, checkpointed layers' inputs wait for backward in host memory."""
    if not decoder.training or torch.compiler.is_compiling():
        return original(*args, **kwargs)
    # Since `patch`, peft may have added layers and Liger may have overwritten forwards. Hub kernels
    # do that at each switch between training and evaluation. Ours go back on top of theirs.
    lean_layers.rewrite(decoder)
    experts.rewrite(decoder)
    given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    tokens = next((x for x in given if x is not None), None)
    if tokens is None or not _needs_offloading(decoder, tokens):
        return original(*args, **kwargs)
    with HostOffload(torch.Size([*tokens.shape[:2], decoder.config.hidden_size])):
        return original(*args, **kwargs)


def _tower_forward(
    tower: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Gradient checkpointing asks for the gradient of the patch embeddings, also of frozen ones."""
    tensors = (*args, *kwargs.values(), *tower.parameters())
    learns = any(isinstance(x, Tensor) and x.requires_grad for x in tensors)
    with torch.set_grad_enabled(learns and torch.is_grad_enabled()):
        if not _masks_all_images(tower, args, kwargs):
            return original(*args, **kwargs)
        images = zip(args[0].split(1), torch.as_tensor(kwargs["image_sizes"]).tolist(), strict=True)
        outputs = [
            original(pixels[..., : size[0], : size[1]], **kwargs | {"image_sizes": [size]})
            for pixels, size in images
        ]
    return tree_map(lambda *x: None if x[0] is None else torch.cat(x, dim=1), *outputs)


def _masks_all_images(tower: Any, args: tuple[object, ...], kwargs: dict[str, Any]) -> bool:
    """Pixtral's tower runs its images as one row under a dense mask, so it gets one at a time.

    Not if FSDP wraps its layers, which must run equally often on all ranks.
    """
    if tower.config.model_type != "pixtral" or len(args) != 1 or kwargs.get("output_attentions"):
        return False
    return kwargs.get("image_sizes") is not None and not fsdp_units(tower)


def _needs_offloading(decoder: Any, tokens: Tensor) -> bool:
    """The first large forward on a GPU sets the limit, as only then are the weights in place."""
    unset = lean_layers.LIMIT not in vars(decoder)
    if (
        unset
        and tokens.shape[:2].numel() > TILE_TOKENS
        and memory_estimate.checkpointed_layers(decoder)
    ):
        weight = decoder.get_input_embeddings().weight
        if weight.is_cuda:
            estimate = memory_estimate.Estimate(decoder, compute_dtype(weight), weight.device)
            fitting = estimate.tokens_that_fit(memory_estimate.checkpointed_layers(decoder))
            lean_layers.offload_above(decoder, max(fitting, TILE_TOKENS))
    return lean_layers.is_long(decoder, tokens)


def _init_continuous_batching(
    model: PreTrainedModel, original: Callable[..., object], /, *args: object, **kwargs: Any
) -> object:
    """`generate_batch` has a fixed list of names, so its manager is built under one of those.

    It reads the name again when it starts.
    """
    kwargs = inspect.signature(original).bind(*args, **kwargs).arguments
    config = model.config.get_text_config()
    if config._attn_implementation != NAME:
        return original(**kwargs)
    options = copy.copy(kwargs.get("continuous_batching_config") or ContinuousBatchingConfig())
    # The lengths are read on the host at each step, which a CUDA graph would not repeat.
    if options.use_cuda_graph not in (None, False, (False, False)):
        raise UnsupportedError(
            "hf_attn cannot run inside continuous batching's CUDA graphs: set use_cuda_graph=False"
        )
    options.use_cuda_graph = False
    model.config._attn_implementation = "paged|eager"
    try:
        return original(**{**kwargs, "continuous_batching_config": options})
    finally:
        model.config._attn_implementation = NAME


def _warn(message: str) -> None:
    warnings.warn(f"hf_attn.patch: {message}.", stacklevel=3)
