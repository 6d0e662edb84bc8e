"""Keeping packed samples apart in the gated delta-rule layers of Qwen3-Next and Qwen3.5.

Exactness rests on this, so it is a pair of hooks: hub kernels would remove a replaced `forward`.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_attn.attention.backends.libraries import load
from hf_attn.errors import UnsupportedError
from hf_attn.integration.forward_context import CONTEXT, Arguments, ForwardContext
from hf_attn.integration.state import Call

HANDLES = "_hf_attn_recurrent_hooks"


def layers_of(decoder: PreTrainedModel) -> list[nn.Module]:
    found = [module for name, module in decoder.named_modules() if name.endswith(".linear_attn")]
    if len(found) < decoder.config.layer_types.count("linear_attention"):
        raise UnsupportedError(
            f"{type(decoder).__name__} has no linear_attn in its recurrent layers, so it cannot be "
            "patched and was left as it is. With this version of transformers, use "
            'attn_implementation="hf_attn" alone.'
        )
    return found


def hook(layer: nn.Module) -> None:
    unhook(layer)
    vars(layer)[HANDLES] = [
        layer.register_forward_pre_hook(_first_sample, with_kwargs=True),
        layer.register_forward_hook(_other_samples, with_kwargs=True, prepend=True),
    ]


def unhook(layer: nn.Module) -> None:
    for handle in vars(layer).pop(HANDLES, ()):
        handle.remove()


@torch.compiler.disable
def _first_sample(layer: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Call | None:
    """Give the kernels the boundaries. Without kernels, the layer's own call takes one sample."""
    context: ForwardContext | None = kwargs.get(CONTEXT)
    if context is None or context._repacking is None:
        return None
    hidden, seq_info = kwargs["hidden_states"], context._repacking.slices.seq_info
    if has_kernels(hidden):
        ends = seq_info.cu_seqlens_q.to(hidden.device)
        sample = torch.repeat_interleave(ends.diff(), output_size=hidden.shape[1]).int()
        return args, {"hidden_states": hidden, "cu_seq_lens_q": ends, "seq_idx": sample[None]}
    first, *others = hidden.split([length for length in seq_info.lengths if length], dim=1)
    rest = ForwardContext()
    rest.memo["samples"] = others
    return args, {"hidden_states": first, CONTEXT: rest}


@torch.compiler.disable
def _other_samples(layer: nn.Module, args: object, kwargs: Arguments, output: Tensor) -> Tensor:
    others = kwargs[CONTEXT].memo.get("samples") if CONTEXT in kwargs else None
    if not others:
        return output
    return torch.cat([output, *(layer.forward(hidden_states=x) for x in others)], dim=1)


def has_kernels(hidden: Tensor) -> bool:
    """Both the recurrence and the convolution before it must know the boundaries."""
    libraries = (load(name, "") for name in ("fla.ops.gated_delta_rule", "causal_conv1d"))
    return hidden.is_cuda and not any(isinstance(library, str) for library in libraries)
