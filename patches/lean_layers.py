"""Leaner forwards for attention layers, gated MLPs and RMSNorms. Results never depend on them.

Each keeps less for backward than the stock code, and calls that code for whatever it does not know.
Under `torch.compile` all but the projections step aside, since Inductor fuses the stock code.

In a forward that would not fit the GPU otherwise, norms and MLPs also run in tiles of tokens. That
follows from the token count and one limit, so a checkpointed layer decides the same way twice.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from hf_attn.integration.layout import NAME, Arguments
from hf_attn.layers.elementwise import rms_norm, rotate, swiglu
from hf_attn.layers.linear import (
    Adapter,
    Projection,
    compute_dtype,
    has_hooks,
    is_stock_linear,
    project,
)
from hf_attn.layers.saved_tensors import in_tiles, recomputed
from hf_attn.patches import forwards
from hf_attn.patches.forwards import forward_of, is_like, origin, undecorated

Gating = Callable[[Tensor, Tensor], Tensor]
Norm = Callable[[Tensor], Tensor]
LIMIT = "_hf_attn_offload_above"  # on each module: the most tokens of a forward that is not long

# These differ only in whether they pass on a window, which our attention reads from the mask.
PLAIN_ATTENTION = (
    "llama.LlamaAttention.forward",
    "qwen2.Qwen2Attention.forward",
    "mistral.MistralAttention.forward",
)
WITH_HEAD_NORMS = "qwen3.Qwen3Attention.forward"
STOCK_MLP = "llama.LlamaMLP.forward"
SILU = (
    "transformers.activations:SiLUActivation.forward",
    "torch.nn.modules.activation:SiLU.forward",
)
# Liger's MLPs differ from the stock one only in the kernel between the projections.
LIGER_KERNELS = {
    "liger_kernel.transformers.swiglu:LigerSwiGLUMLP.forward": "LigerSiLUMulFunction",
    "liger_kernel.transformers.geglu:LigerGEGLUMLP.forward": "LigerGELUMulFunction",
}
# Their modules treat each token by itself.
TOKENWISE = ("torch.nn.", "transformers.", "peft.tuners.lora.", "bitsandbytes.", "liger_kernel.")
HUB_KERNEL = "_kernel_repo"  # on a norm or an activation that runs a kernel from the Hub
LINEAR = "torch.nn.modules.linear:Linear.forward"
DROPOUT = "torch.nn.modules.dropout:Dropout.forward"
IDENTITY = "torch.nn.modules.linear:Identity.forward"
LORA = (
    "peft.tuners.lora.layer:Linear.forward",
    "peft.tuners.lora.bnb:Linear4bit.forward",
    "peft.tuners.lora.bnb:Linear8bitLt.forward",
)


def rewrite(parent: nn.Module) -> None:
    """Give every module in `parent` that we recognise its lean forward. Twice is as once."""
    for module in parent.children():
        if _is_projection(module):
            forwards.replace(module, "forward", _projection_forward)
        elif is_norm(module):
            forwards.replace(module, "forward", _norm_forward)
        else:
            if is_mlp(module):
                forwards.replace(module, "forward", _mlp_forward)
            elif _is_attention(module):
                forwards.replace(module, "forward", _attention_forward)
            rewrite(module)


def offload_above(model: nn.Module, tokens: int) -> None:
    """Set the limit of a patched model. Call it between steps, never before a pending backward."""
    for module in model.modules():
        vars(module)[LIMIT] = tokens


def is_long(module: nn.Module, x: Tensor) -> bool:
    """Whether x, which is [batch, tokens] or [batch, tokens, width], is above the limit."""
    if x.ndim > 3 or LIMIT not in vars(module):
        return False
    return bool(x.shape[:2].numel() > vars(module)[LIMIT])


def _needs_tiles(module: nn.Module, x: Tensor) -> bool:
    return x.ndim == 3 and is_long(module, x)


# Attention, as Llama, Qwen, Mistral and others have it


def _is_attention(module: nn.Module) -> bool:
    method = forward_of(module) if hasattr(module, "q_proj") else None
    return any(is_like(method, reference) for reference in (*PLAIN_ATTENTION, WITH_HEAD_NORMS))


def _attention_forward(
    module: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling():
        return _to_compile(module, original)(*args, **kwargs)
    if args or (heads := attention_heads(module, kwargs)) is None:
        return original(*args, **kwargs)
    return _call_all([module.o_proj], heads)[0], None


def attention_heads(module: Any, kwargs: Arguments) -> Tensor | None:
    """The input of the output projection, or None if only the module itself can take this call.

    The three projections are one step, and the rotation is fused.
    """
    if (method := _known_attention(module, kwargs)) is None:
        return None
    kwargs = dict(kwargs)
    hidden, mask = kwargs.pop("hidden_states"), kwargs.pop("attention_mask", None)
    cos, sin = (table.unsqueeze(2) for table in kwargs.pop("position_embeddings"))
    # [B, T, heads, D] throughout. The head count is left open: tensor parallelism divides it.
    q, k, v = (
        x.unflatten(-1, (-1, module.head_dim))
        for x in _call_all([module.q_proj, module.k_proj, module.v_proj], hidden)
    )
    if is_like(method, WITH_HEAD_NORMS):
        q, k = module.q_norm(q), module.k_norm(k)
    q, k = rotate(q, cos, sin), rotate(k, cos, sin)
    out: Tensor = method.__globals__["ALL_ATTENTION_FUNCTIONS"][NAME](
        module,
        *(x.transpose(1, 2) for x in (q, k, v)),
        mask,
        dropout=module.attention_dropout if module.training else 0.0,
        scaling=module.scaling,
        **kwargs,
    )[0]
    return out.flatten(2)


def uses_cache(kwargs: Arguments) -> bool:
    return any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))


def _to_compile(module: nn.Module, original: Callable[..., Any]) -> Callable[..., Any]:
    """The stock forward, without the kernels package's wrapper while that has no kernel to offer.

    The wrapper sets a global variable, which breaks the graph of a checkpointed layer.
    """
    method = forward_of(module)
    if method is None or not origin(method).startswith("kernels.") or _has_hub_kernel(module):
        return original
    return partial(method.__wrapped__, module)  # type: ignore[attr-defined]


def _has_hub_kernel(module: nn.Module) -> bool:
    return any("forward" in vars(each) for each in getattr(module, "_kernel_funcs", {}).values())


def _known_attention(module: Any, kwargs: Arguments) -> Any:
    """The stock forward that this call would run, if the rewritten one computes the same."""
    hidden, tables = kwargs.get("hidden_states"), kwargs.get("position_embeddings")
    if uses_cache(kwargs) or tables is None or not is_plain(hidden) or not _is_attention(module):
        return None
    plain_tables = all(
        table.shape[-1] == module.head_dim
        and table.device == hidden.device
        and not table.requires_grad
        for table in tables
    )
    method = forward_of(module, hidden.device)
    if not plain_tables or method is None or module.config._attn_implementation != NAME:
        return None
    method = undecorated(method)
    return method if _rotates_as_stock(module, method) else None


def _rotates_as_stock(module: nn.Module, method: Callable[..., Any]) -> bool:
    function = method.__globals__["apply_rotary_pos_emb"]
    if isinstance(function, nn.Module):  # So the kernels package wraps what it may replace.
        if "forward" in vars(function) or _has_hub_kernel(module):
            return False
        function = _wrapped_by(type(function).forward)
    return is_like(function, "llama.apply_rotary_pos_emb") and is_like(
        function.__globals__.get("rotate_half"), "llama.rotate_half"
    )


@cache
def _wrapped_by(wrapper: Callable[..., Any]) -> object:
    return inspect.getclosurevars(wrapper).nonlocals.get("func")


# Gated MLPs


def is_mlp(module: nn.Module) -> bool:
    method = forward_of(module)
    return is_like(method, STOCK_MLP) or origin(method) in LIGER_KERNELS


def _mlp_forward(mlp: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """It keeps only the two inner projections for backward."""
    x = None if torch.compiler.is_compiling() else _sole_input(args, kwargs)
    if x is None or (gating := _gating(mlp, x)) is None:
        return original(*args, **kwargs)
    compute = partial(_gated_mlp, mlp, gating)
    return in_tiles(compute, x) if _needs_tiles(mlp, x) and is_tokenwise(mlp) else compute(x)


def _gated_mlp(mlp: Any, gating: Gating, x: Tensor) -> Tensor:
    gate, up = _call_all([mlp.gate_proj, mlp.up_proj], x)
    return _call_all([mlp.down_proj], gating(gate, up))[0]


def _gating(mlp: Any, x: Tensor) -> Gating | None:
    """What the MLP does between its projections, if that is known and may run twice."""
    method: Any = forward_of(mlp, x.device)
    if (name := LIGER_KERNELS.get(origin(method))) is not None:
        kernel = method.__globals__.get(name)
        return None if kernel is None else partial(recomputed, kernel.apply)
    if not is_like(method, STOCK_MLP) or not isinstance(mlp.act_fn, nn.Module):
        return None
    activation = forward_of(mlp.act_fn, x.device)
    if activation is None or has_hooks(mlp.act_fn) or getattr(mlp.act_fn, "inplace", False):
        return None
    if origin(activation) in SILU:
        return swiglu
    return partial(recomputed, partial(_gated, partial(activation, mlp.act_fn)))


def _gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def is_tokenwise(module: nn.Module) -> bool:
    """Whether it treats each token by itself, as a hook inside it or unknown code might not."""
    return all(
        (origin(forward_of(part)).startswith(TOKENWISE) or HUB_KERNEL in vars(part))
        and not getattr(part, "lora_velora_embed", None)
        and (part is module or not has_hooks(part))
        for part in module.modules()
    )


# RMSNorms


def is_norm(module: nn.Module) -> bool:
    return "RMSNorm" in type(module).__name__ and forward_of(module) is not None


def _norm_forward(norm: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """It keeps only its input. Someone else's kernel still runs, and once more in backward."""
    x = None if torch.compiler.is_compiling() else _sole_input(args, kwargs)
    method = None if x is None else forward_of(norm, x.device)
    if x is None or method is None or type(getattr(norm, "weight", None)) is not nn.Parameter:
        return original(*args, **kwargs)
    compute = _fused_norm(norm, method) or partial(method, norm)
    if has_hooks(norm):  # They may be FSDP's, which take the weight away until the norm's backward.
        return compute(x)
    return recomputed(partial(in_tiles, compute) if _needs_tiles(norm, x) else compute, x)


def _fused_norm(norm: Any, method: Callable[..., Any]) -> Norm | None:
    if norm.weight.ndim != 1:
        return None
    if is_like(method, "llama.LlamaRMSNorm.forward"):
        return partial(rms_norm, weight=norm.weight, eps=norm.variance_epsilon)
    if is_like(method, "gemma.GemmaRMSNorm.forward") and is_like(
        getattr(norm._norm, "__func__", None), "gemma.GemmaRMSNorm._norm"
    ):
        return partial(_zero_centered, weight=norm.weight, eps=norm.eps)
    return None


def _zero_centered(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Gemma's and Qwen3.5's form. Half precision would round a small weight away in the sum."""
    return rms_norm(x, weight.float() + 1, eps).to(x.dtype)


# Linear layers and peft's LoRA layers
#
# Anything else is called as it is: DoRA and other variants, two active adapters, an adapter with a
# bias, and an adapter that is hooked or sharded. A base layer that is quantised, hooked or sharded
# computes its own product, and only its adapter takes the lean path.


def _is_projection(module: nn.Module) -> bool:
    return origin(forward_of(module)) in (LINEAR, *LORA)


def _projection_forward(
    module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The rewritten forward of one projection, for callers that are not rewritten themselves."""
    x = _sole_input(args, kwargs)
    if x is None or (projection := _read_projection(module, x)) is None:
        return original(*args, **kwargs)
    return project(x, [projection], compute_dtype(x))[0]


def _call_all(modules: Sequence[nn.Module], x: Tensor) -> list[Tensor]:
    """Each module's result for x, in one step if all are plain."""
    found = [None if has_hooks(module) else _read_projection(module, x) for module in modules]
    plain = [projection for projection in found if projection is not None]
    if len(plain) < len(modules):
        return [module(x) for module in modules]
    return project(x, plain, compute_dtype(x))


def _sole_input(args: tuple[Any, ...], kwargs: Arguments) -> Tensor | None:
    """A call's only argument if it is a plain tensor, unless it is one step of decoding."""
    if kwargs or len(args) != 1 or not is_plain(args[0]) or args[0].ndim < 2:
        return None
    return None if args[0].ndim == 3 and args[0].shape[1] == 1 else args[0]


def is_plain(x: object) -> TypeGuard[Tensor]:
    """A subclass has ops of its own, and `torch.func` cannot transform our autograd steps."""
    if type(x) is not Tensor:
        return False
    return torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active()


def _read_projection(module: Any, x: Tensor) -> Projection | None:
    """What the module computes, or None if it must be called."""
    if type(x) is not Tensor:
        return None
    if origin(forward_of(module, x.device)) not in LORA:
        return _read_linear(module, x)
    names = [name for name in module.active_adapters if name in module.lora_A]
    if module.merged or len(names) > 1:
        return None
    base = None if has_hooks(module.base_layer) else _read_linear(module.base_layer, x)
    if module.disable_adapters or not names:
        return base
    if (adapter := _read_adapter(module, names[0], x)) is None:
        return None
    return (base or Projection(module.base_layer))._replace(adapter=adapter)


def _read_linear(module: Any, x: Tensor) -> Projection | None:
    if not _is_plain_linear(module, x):
        return None
    dtype = compute_dtype(x)
    bias = None if module.bias is None else module.bias.to(dtype)
    return Projection(module.weight.to(dtype), bias)


def _read_adapter(module: Any, name: str, x: Tensor) -> Adapter | None:
    down, up, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
    scale, kind = module.scaling[name], origin(forward_of(dropout, x.device))
    if name in module.lora_variant or isinstance(scale, Tensor) or kind not in (DROPOUT, IDENTITY):
        return None
    rate = dropout.p if kind == DROPOUT and dropout.training else 0.0
    plain = all(_is_plain_linear(part, x) and part.bias is None for part in (down, up))
    if not plain or rate == 1 or any(map(has_hooks, (down, up, dropout))):
        return None
    dtype = compute_dtype(x)
    return Adapter(down.weight.to(dtype), up.weight.to(dtype), scale, rate)


def _is_plain_linear(module: Any, x: Tensor) -> bool:
    """Whether it is one product with a whole weight, on x's device and in x's dtype."""
    return (
        is_stock_linear(module)
        and origin(forward_of(module, x.device)) == LINEAR
        and module.weight.device == x.device
        and compute_dtype(module.weight) == compute_dtype(x)
    )
