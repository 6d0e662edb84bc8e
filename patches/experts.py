"""Running a mixture's experts through `hf_attn.layers.mixture`, with peft's adapters.

peft wraps the experts once for each stack that it adapts. In every forward, each wrapper folds its
update into a copy of the whole stack. A rewritten wrapper only passes the call on, and our function
in transformers' experts interface adds every adapter that has not been folded. Under expert
parallelism that function runs between the two exchanges of tokens.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from transformers import PreTrainedConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_attn.errors import UnsupportedError
from hf_attn.layers.linear import Adapter, compute_dtype, has_hooks
from hf_attn.layers.mixture import Stack, mix_experts
from hf_attn.models.parts import PLAIN_DTYPES, uses_experts_interface
from hf_attn.patches import forwards
from hf_attn.patches.forwards import forward_of, is_like, origin
from hf_attn.patches.lean_layers import is_plain

IMPLEMENTATION = "hf_attn_routed"
LINK = "_hf_attn_link"  # on the experts: their `Link`
FOUR_BITS = "_hf_attn_four_bits"  # on the experts: the `FourBitStack` of each quantised weight
PLAIN_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm", "batched_mm")  # and no kernel
INTERFACE = "transformers.integrations.moe:"
EXCHANGE = "transformers.distributed.expert_parallel:"
WRAPPER = "peft.tuners.lora.layer:ParamWrapper.forward"
LLAMA4, LLAMA4_EXPERTS = "llama4.Llama4TextMoe.forward", "llama4.Llama4TextExperts.forward"


class Link(NamedTuple):
    """From the experts to their block, where peft's wrappers may come and go at any time."""

    block: nn.Module
    config: PreTrainedConfig  # the model's. The experts get a copy that names our function.


def rewrite(model: nn.Module) -> None:
    """Route the experts of every block in the model. Twice is as once."""
    for experts, block in routable(model).items():
        if not uses_experts_interface(experts):
            forwards.replace(block, "forward", _llama4_forward)
            continue
        if LINK not in vars(experts):
            vars(experts)[LINK] = Link(block, experts.config)
            experts.config = copy.copy(experts.config)
            experts.config._experts_implementation_internal = IMPLEMENTATION
        for wrapper in _unwrap(block)[0]:
            if origin(forward_of(wrapper)) == WRAPPER:
                forwards.replace(wrapper, "forward", _wrapper_forward)


def keep_routed(model: nn.Module) -> None:
    """Route the experts in every forward: also without `patch`, and if peft wraps them later.

    peft cannot fold an adapter into experts that are quantised or spread over ranks.
    """
    for layer in model.modules():
        is_hooked = _rewrite_layer in layer._forward_pre_hooks.values()
        if isinstance(layer, GradientCheckpointingLayer) and routable(layer) and not is_hooked:
            layer.register_forward_pre_hook(_rewrite_layer)


def _rewrite_layer(layer: nn.Module, _: object) -> None:
    if torch.compiler.is_compiling():
        return
    rewrite(layer)
    for experts in filter(uses_experts_interface, routable(layer)):
        if FOUR_BITS in vars(experts) and not _reaches_our_function(experts, None):
            raise UnsupportedError(
                "another library's kernel cannot read experts in 4 bits. Switch that kernel off, "
                "or set --quantise_experts false."
            )


def routable(model: nn.Module) -> dict[Any, nn.Module]:
    """The experts that we can compute, each with its block."""
    blocks = {_unwrap(x)[1]: x for x in model.modules() if "experts" in x._modules}
    return {
        experts: block
        for experts, block in blocks.items()
        if uses_experts_interface(experts) or is_like(forward_of(block), LLAMA4)
        if _has_known_weights(experts)
    }


def stack_names(experts: nn.Module) -> tuple[str, str]:
    """Those of the weights before the activation, and after it."""
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def restore(module: nn.Module) -> None:
    """Undo what `rewrite` did to this module, other than to its forward."""
    if (link := vars(module).pop(LINK, None)) is not None:
        module.config = link.config


def _unwrap(block: Any) -> tuple[list[Any], Any]:
    """peft's wrappers around a block's experts, and the experts."""
    wrappers, module = [], block.experts
    while hasattr(module, "parameter_name"):
        wrappers.append(module)
        module = module.base_layer
    return wrappers, module


def _wrapper_forward(
    wrapper: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    experts = wrapper.get_base_layer()
    is_ours = args and is_plain(args[0]) and _reaches_our_function(experts, args[0].device)
    if not is_ours or wrapper.merged or wrapper.parameter_name not in stack_names(experts):
        return original(*args, **kwargs)
    return wrapper.base_layer(*args, **kwargs)


def _reaches_our_function(experts: Any, device: torch.device | None) -> bool:
    """Not if someone has chosen a kernel for these experts, or replaced their forward."""
    if LINK not in vars(experts) or experts.config._experts_implementation != IMPLEMENTATION:
        return False
    if vars(experts)[LINK].config._experts_implementation not in PLAIN_IMPLEMENTATIONS:
        return False
    if origin(vars(experts).get("forward")).startswith(EXCHANGE):
        forward = type(experts).forward
    else:
        forward = forward_of(experts, device)
    return bool(origin(forward).startswith(INTERFACE))


def _experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Our entry in the experts interface."""
    link = vars(experts)[LINK]
    wrappers, stock = _unwrap(link.block)[0], link.config._experts_implementation
    up, down = (_stack(experts, name, wrappers) for name in stack_names(experts))
    # For decoding, transformers has a faster way than grouped products.
    is_faster = (experts.training or wrappers) and stock in PLAIN_IMPLEMENTATIONS
    only_we_can = up.adapters or down.adapters or FOUR_BITS in vars(experts)
    if not (only_we_can or (is_faster and is_plain(hidden_states))):
        forward = ALL_EXPERTS_FUNCTIONS.get(stock, type(experts).forward.__wrapped__)
        return forward(experts, hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]
    last = up.weight.shape[0] - 1  # A higher number stands for an expert that is not here.
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return mix_experts(
        hidden_states.to(_dtype(up, hidden_states)),
        top_k_index.clamp(max=last),
        top_k_weights.masked_fill(top_k_index > last, 0),
        up=up,
        activation=experts._apply_gate if experts.has_gate else experts.act_fn,
        down=down,
        norm=experts._apply_post_expert_norm if has_norm else None,
    ).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _experts_forward)


def _llama4_forward(block: Any, original: Callable[..., Any], /, hidden_states: Tensor) -> Any:
    """Llama 4 gives every token to every expert, times a score that is 0 for all but k of them."""
    wrappers, experts = _unwrap(block)
    is_stock = is_like(forward_of(experts, hidden_states.device), LLAMA4_EXPERTS)
    must_be_called = any(map(has_hooks, (*wrappers, experts))) or any(x.merged for x in wrappers)
    if must_be_called or not (is_stock and is_plain(hidden_states)):
        return original(hidden_states)
    up, down = (_stack(experts, name, wrappers) for name in stack_names(experts))
    hidden = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(hidden)
    scores, chosen = scores.topk(block.top_k, dim=1)

    def gated(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        return up * experts.act_fn(gate)  # type: ignore[no-any-return]

    pairs = (hidden[:, None] * scores[..., None]).flatten(0, 1).to(_dtype(up, hidden))
    chosen, ones = chosen.view(-1, 1), pairs.new_ones(len(pairs), 1)
    routed = mix_experts(pairs, chosen, ones, up=up, activation=gated, down=down)
    return block.shared_expert(hidden) + routed.unflatten(0, scores.shape).sum(dim=1), logits


def _has_known_weights(experts: nn.Module) -> bool:
    """Others, such as those in FP8, have scales that only their own functions know."""
    stacks = (getattr(experts, name, None) for name in stack_names(experts))
    return FOUR_BITS in vars(experts) or all(
        isinstance(stack, Tensor) and stack.dtype in PLAIN_DTYPES for stack in stacks
    )


def _dtype(stack: Stack, hidden: Tensor) -> torch.dtype:
    return compute_dtype(hidden.new_empty(0, dtype=stack.weight.dtype))


def _stack(experts: Any, name: str, wrappers: list[Any]) -> Stack:
    weight = vars(experts).get(FOUR_BITS, {}).get(name) or getattr(experts, name)
    adapters = [
        _adapter(wrapper, adapter, weight.shape[0])
        for wrapper in ([] if is_parametrized(experts, name) else wrappers)
        if wrapper.parameter_name == name and not (wrapper.merged or wrapper.disable_adapters)
        for adapter in wrapper.active_adapters
        if adapter in wrapper.lora_A
    ]
    if not uses_experts_interface(experts):
        # Llama 4's stacks are transposed, which peft does not know, so its factors change roles.
        swapped = [Adapter(x.up.mT, x.down.mT, x.scale, x.dropout) for x in adapters]
        return Stack(weight.mT, None, swapped)
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    return Stack(weight.mT if experts.is_transposed else weight, bias, adapters)


def _adapter(wrapper: Any, name: str, held: int) -> Adapter:
    """Its factors for the `held` experts of this rank. Every rank has those of all."""
    count, dropout = wrapper.num_experts, wrapper.lora_dropout[name]
    down = wrapper.lora_A[name].weight.unflatten(0, (count, -1))
    up = wrapper.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
    if held < count:  # Neighbouring ranks hold neighbouring runs of experts.
        first = dist.get_rank() * held % count
        down, up = down[first : first + held], up[first : first + held]
    rate = getattr(dropout, "p", 0.0) if wrapper.training else 0.0
    return Adapter(down, up, wrapper.scaling[name], rate)
