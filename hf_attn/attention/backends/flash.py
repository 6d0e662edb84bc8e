"""`flash_varlen` and `flash_dense`, over flash-attn 4, 3 and 2."""

import importlib.metadata
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hf_attn.attention.backends.libraries import load
from hf_attn.attention.call import HALF, Call, Kernel, flash_window, needs_gpu, varlen_arguments
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.merge import Gradients, Passes, scale_of
from hf_attn.attention.seq_info import SeqInfo

SOURCES = {  # version: its module, and how to get it
    4: ("flash_attn.cute", "pip install --pre flash-attn-4"),
    3: ("flash_attn_interface", "build the hopper folder of the flash-attention repository"),
    2: ("flash_attn.flash_attn_interface", "pip install --no-build-isolation flash-attn"),
}
BOUNDS = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
PASSES = {  # The functions below the public ones. Only they take a log-sum-exp back.
    4: ("_flash_attn_fwd", "_flash_attn_bwd"),
    3: ("_flash_attn_forward", "_flash_attn_backward"),
    2: ("_flash_attn_varlen_forward", "_flash_attn_varlen_backward"),
}
_loaded: dict[int, ModuleType] = {}  # filled by selection, so that compiled code imports nothing


def _library(version: int) -> ModuleType | str:
    module, fix = SOURCES[version]
    # flash-attn 2.8 ships an old `flash_attn.cute`, and version 4 alone also makes a `flash_attn`.
    if version == 4 and not _installed("flash-attn-4"):
        return f"is not installed ({fix})"
    if version == 2 and _installed("flash-attn-4") and not _installed("flash-attn"):
        return f"is not installed ({fix})"
    return load(module, fix)


def _installed(distribution: str) -> bool:
    return any(True for _ in importlib.metadata.distributions(name=distribution))


def _import_problem(version: int) -> str | None:
    library = _library(version)
    if isinstance(library, str):
        return library
    _loaded[version] = library
    return None


def _unsupported(version: int, dense: bool, call: Call) -> str | None:
    if reason := needs_gpu(call, (8, 0) if version == 2 else (9, 0)) or _import_problem(version):
        return reason
    if dense and call.packed:
        return "runs only batches without packing or padding (flash_varlen runs those)"
    if call.dtype not in HALF:
        return f"needs fp16 or bf16, got {call.dtype}"
    # Version 2 pads other sizes by itself, but only in its public functions.
    if call.padded_dim > 256 or ((version > 2 or call.merged) and call.padded_dim % 8):
        return f"needs a head size that is a multiple of 8, up to 256, got {call.padded_dim}"
    if call.merged and (missing := _missing_arguments(version)):
        return f"gives no log-sum-exp in this release (its passes lack {', '.join(missing)})"
    if call.window and call.surplus_queries:
        return "cannot place a window when there are more queries than keys"
    return {2: _limits_of_2, 3: _limits_of_3, 4: _limits_of_4}[version](call)


def _limits_of_2(call: Call) -> str | None:
    if call.dropout and call.softcap:
        return "cannot combine dropout with softcap"
    big_gpu = call.capability in ((8, 0), (9, 0))
    if call.backward and call.dropout and call.padded_dim > 192 and not big_gpu:
        return "trains head sizes above 192 with dropout only on A100 and H100"
    return None


def _limits_of_3(call: Call) -> str | None:
    if call.capability != (9, 0):
        return "needs a Hopper GPU (compute capability 9.0)"
    if call.dropout:
        return "has no dropout"
    if call.backward and call.deterministic and call.padded_dim > 192:
        return "has no deterministic backward for head sizes above 192"
    return None


def _limits_of_4(call: Call) -> str | None:
    hopper = call.capability == (9, 0)
    if not hopper and (call.capability or (0, 0))[0] not in (10, 11):
        return "needs a Hopper or data-centre Blackwell GPU"
    if call.dropout:
        return "has no dropout"
    if not hopper and call.padded_dim > 128:
        return f"needs a head size up to 128 on Blackwell, got {call.padded_dim}"
    # Early releases take these options and then leave them out of the backward pass. Those whose
    # backward pass knows of sinks have both.
    early = "learnable_sink" not in _parameters(_passes(4)[1])
    if early and call.backward and (call.softcap or call.deterministic):
        return "is too old to train with softcap or determinism (upgrade flash-attn-4)"
    return None


def _attend(
    version: int,
    dense: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_info: SeqInfo | None,
    config: AttentionConfig,
) -> Tensor:
    # All by keyword: the versions order their arguments differently.
    options: dict[str, Any] = {
        "softmax_scale": config.scale,
        "causal": config.causal,
        "softcap": config.softcap or 0.0,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if window := flash_window(config):
        options["window_size"] = window
    if config.dropout:
        options["dropout_p"] = config.dropout
    if dense:
        result = _loaded[version].flash_attn_func(q, k, v, **options)
    else:
        bounds = _row_bounds(q, k) if seq_info is None else varlen_arguments(seq_info)
        options.update(zip(BOUNDS, bounds, strict=True))
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        result = _loaded[version].flash_attn_varlen_func(*tokens, **options)
    out: Tensor = result[0] if isinstance(result, tuple) else result
    return out.reshape(q.shape)


def _forward(
    version: int, q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    options = {"return_lse": True} if version == 4 else {}
    out, lse, *_ = _run_pass(_passes(version)[0], (q, k, v), seq_info, config, **options)
    return out, lse.T


def _backward(
    version: int,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seq_info: SeqInfo,
    config: AttentionConfig,
) -> Gradients:
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    _run_pass(
        _passes(version)[1],
        # Version 4 takes the output before its gradient, and the others take it after.
        (*((q, k, v, out, grad) if version == 4 else (grad, q, k, v, out)), lse.T.contiguous()),
        seq_info,
        config,
        dq=dq,
        dk=dk,
        dv=dv,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    return dq, dk, dv


def _run_pass(
    function: Callable[..., tuple[Tensor, ...]],
    tensors: tuple[Tensor, ...],
    seq_info: SeqInfo,
    config: AttentionConfig,
    **options: object,
) -> tuple[Tensor, ...]:
    """Call a pass with the keywords that its release spells. Others that it requires are None."""
    parameters = _parameters(function)
    options.update(zip(BOUNDS, varlen_arguments(seq_info), strict=True))
    options.update(softmax_scale=scale_of(config, tensors[1]), softcap=config.softcap or 0.0)
    options["causal" if "causal" in parameters else "is_causal"] = config.causal
    if "dropout_p" in parameters:
        options["dropout_p"] = 0.0
    window = flash_window(config)
    if "window_size" in parameters:
        options["window_size"] = window or (-1, -1)
    else:
        no_limit = None if parameters["window_size_left"].default is None else -1
        options["window_size_left"], options["window_size_right"] = window or (no_limit, no_limit)
    further = list(parameters.values())[len(tensors) :]
    unused = {each.name: None for each in further if each.default is each.empty}
    return function(*tensors, **{**unused, **options})


def _passes(version: int) -> list[Any]:
    """The forward and the backward pass, or None for one that this release does not have."""
    module = sys.modules[_loaded[version].flash_attn_func.__module__]
    return [getattr(module, name, None) for name in PASSES[version]]


@cache
def _parameters(function: Callable[..., object] | None) -> Mapping[str, inspect.Parameter]:
    """The parameters of a pass, which may be wrapped as a custom op."""
    if function is None:
        return {}
    return inspect.signature(getattr(function, "_init_fn", function)).parameters


def _missing_arguments(version: int) -> list[str]:
    """The arguments that `_forward` and `_backward` pass, and this release does not take."""
    forward, backward = map(_parameters, _passes(version))
    both = (*BOUNDS, "softmax_scale", "softcap")
    missing = [name for name in both if name not in forward or name not in backward]
    return missing + [name for name in ("dq", "deterministic") if name not in backward]


def _row_bounds(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, int, int]:
    rows = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    return rows * q.shape[1], rows * k.shape[1], q.shape[1], k.shape[1]


def _kernels(dense: bool) -> tuple[Kernel, ...]:
    return tuple(
        Kernel(
            name=f"flash-attn {version}",
            unsupported=partial(_unsupported, version, dense),
            differentiable=partial(_attend, version, dense),
            passes=Passes(
                forward=partial(_forward, version),
                backward=partial(_backward, version),
                pads_heads=True,
            ),
            import_problem=partial(_import_problem, version),
            traceable=version == 2,
        )
        for version in (3, 4, 2)  # where both run, on Hopper, 3 is the one tuned for it
    )


DENSE_KERNELS, VARLEN_KERNELS = _kernels(dense=True), _kernels(dense=False)
