"""The rewritten forward of a gated MLP, which keeps only its two inner projections for backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_attn.layers.products import has_hooks
from hf_attn.layers.recompute import in_tiles, recomputed
from hf_attn.layers.swiglu import swiglu
from hf_attn.patches.long_samples import needs_tiles
from hf_attn.patches.projections import call_all, sole_input
from hf_attn.patches.stock import forward_of, is_like, origin

Gating = Callable[[Tensor, Tensor], Tensor]
STOCK = "llama.LlamaMLP.forward"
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


def is_mlp(module: nn.Module) -> bool:
    method = forward_of(module)
    return is_like(method, STOCK) or origin(method) in LIGER_KERNELS


def forward(mlp: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    x = None if torch.compiler.is_compiling() else sole_input(args, kwargs)
    if x is None or (gating := _gating(mlp, x)) is None:
        return original(*args, **kwargs)
    compute = partial(_compute, mlp, gating)
    return in_tiles(compute, x) if needs_tiles(mlp, x) and _is_tokenwise(mlp) else compute(x)


def _compute(mlp: Any, gating: Gating, x: Tensor) -> Tensor:
    gate, up = call_all([mlp.gate_proj, mlp.up_proj], x)
    return call_all([mlp.down_proj], gating(gate, up))[0]


def _gating(mlp: Any, x: Tensor) -> Gating | None:
    """What the MLP does between its projections, if that is known and may run twice."""
    method: Any = forward_of(mlp, x.device)
    if (name := LIGER_KERNELS.get(origin(method))) is not None:
        kernel = method.__globals__.get(name)
        return None if kernel is None else partial(recomputed, kernel.apply)
    if not is_like(method, STOCK) or not isinstance(mlp.act_fn, nn.Module):
        return None
    activation = forward_of(mlp.act_fn, x.device)
    if activation is None or has_hooks(mlp.act_fn) or getattr(mlp.act_fn, "inplace", False):
        return None
    if origin(activation) in SILU:
        return swiglu
    return partial(recomputed, partial(_gated, partial(activation, mlp.act_fn)))


def _gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def _is_tokenwise(mlp: nn.Module) -> bool:
    """A hook, a wrapper or an unknown adapter might look at a token's place in the sample."""
    return all(
        type(part).__module__.startswith(TOKENWISE)
        and forward_of(part) is not None
        and (part is mlp or not has_hooks(part))
        for part in mlp.modules()
    )
