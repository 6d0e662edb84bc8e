"""Running the end of the last decoder layer only at the targets.

No token reads another after the last attention. So if only the loss reads the backbone's result,
that layer's output projection and MLP matter only where a label is predicted. They are nine tenths
of its products. The other positions keep the layer's input, so no shape changes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_attn.integration.layout import Arguments, BatchLayout, layout_in, once
from hf_attn.layers.linear import has_hooks
from hf_attn.patches import forwards
from hf_attn.patches.forwards import forward_of, has_foreign_hooks, is_like, origin
from hf_attn.patches.lean_layers import attention_heads, is_long, is_mlp, is_tokenwise, uses_cache

MOST_TARGETS = 0.8  # as a share of the positions. With more there is too little to save.
LAYER = "llama.LlamaDecoderLayer.forward"
# After their last layer, these do nothing that mixes tokens.
BACKBONES = (
    "llama.LlamaModel.forward",
    "mistral.MistralModel.forward",
    "qwen2.Qwen2Model.forward",
    "qwen2_5_vl.Qwen2_5_VLTextModel.forward",
    "qwen3_vl.Qwen3VLTextModel.forward",
)


def prepared(backbone: Any, share_of_targets: float) -> nn.Module | None:
    """A patched backbone's last layer, for `ForwardRequest.last_layer`. None if it must run whole.

    The caller answers for the backbone's result being read only at the request's targets.
    """
    is_known = any(is_like(forward_of(backbone), reference) for reference in BACKBONES)
    if share_of_targets > MOST_TARGETS or not is_known:
        return None
    layer: nn.Module = backbone.layers[-1]
    runs_once = layer not in list(backbone.layers)[:-1]
    norm_is_plain = is_tokenwise(backbone.norm) and not has_foreign_hooks(backbone.norm, pre=True)
    if not (runs_once and norm_is_plain and is_like(forward_of(layer), LAYER)):
        return None
    forwards.replace(layer, "forward", _forward)
    return layer


def _forward(layer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    layout = None if torch.compiler.is_compiling() else layout_in(kwargs)
    if layout is None or layout.request.last_layer != layer or uses_cache(kwargs):
        return original(*args, **kwargs)
    # Decided once, so that a checkpointed layer runs the same way twice.
    rows = once(layout.memo, "last layer", _rows_to_compute, layer, layout, *args)
    if rows is None:
        return original(*args, **kwargs)
    compute = partial(_at_rows, layer, rows, kwargs)
    # Newer versions of transformers checkpoint inside the forward that this one stands in for.
    inside = origin(type(layer).forward).startswith("transformers.modeling_layers:")
    if inside and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(compute, *args)
    return compute(*args)


def _rows_to_compute(layer: Any, layout: BatchLayout, hidden: Tensor) -> Tensor | None:
    """The flattened tokens that the loss reads, or None if the layer must run whole.

    transformers collects hidden states by hooks, so a call that asks for them ends here too.
    """
    if has_foreign_hooks(layer) or is_long(layer, hidden) or not is_mlp(layer.mlp):
        return None
    projection: Any = getattr(layer.self_attn, "o_proj", None)
    end = (projection, layer.post_attention_layernorm, layer.mlp)
    if any(part is None or has_hooks(part) or not is_tokenwise(part) for part in end):
        return None
    dropouts = (x for part in end for x in part.modules() if isinstance(x, nn.Dropout))
    if any(x.training and x.p for x in dropouts):  # which would draw other masks for fewer tokens
        return None
    assert layout.request.targets is not None
    count = hidden.shape[:2].numel()
    tokens = torch.arange(count, device=hidden.device)
    if layout.repacking is not None:
        tokens = layout.repacking.scatter(tokens[None]).flatten()
    # Labels beyond the input are the loss's to refuse.
    positions = layout.request.targets.positions.to(hidden.device).clamp(max=len(tokens) - 1)
    # The model gives its head the last position. With it, the layer also never runs on no token.
    rows = torch.cat([tokens[positions], tokens[-1:]])
    return rows if len(rows) < count else None  # A shared token is there for each of its samples.


def _at_rows(layer: Any, rows: Tensor, kwargs: Arguments, hidden: Tensor) -> Tensor:
    def taken(x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, rows)[None]

    attention, kwargs = layer.self_attn, kwargs | {"hidden_states": layer.input_layernorm(hidden)}
    heads = None if has_hooks(attention) else attention_heads(attention, kwargs)
    attended = taken(attention(**kwargs)[0]) if heads is None else attention.o_proj(taken(heads))
    result = taken(hidden) + attended
    result = result + layer.mlp(layer.post_attention_layernorm(result))
    # A gather, because `index_copy` would give a token's gradient to each of its copies in `rows`.
    count = hidden.shape[:2].numel()
    places = torch.arange(count + len(rows), device=hidden.device)
    places = places[:count].scatter(0, rows, places[count:])
    whole = torch.cat([hidden.flatten(0, 1), result[0]]).index_select(0, places)
    return whole.view(hidden.shape).clone()  # FSDP warns of a view.
