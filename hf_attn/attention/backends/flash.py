"""`flash_varlen` and `flash_dense`, over flash-attn 4, 3 and 2."""

import importlib.metadata
import inspect
import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hf_attn.attention.backends.libraries import load
from hf_attn.attention.call import HALF, Call, Kernel, flash_window, needs_gpu
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.seq_info import SeqInfo

SOURCES = {  # version: its module, and how to get it
    4: ("flash_attn.cute", "pip install --pre flash-attn-4"),
    3: ("flash_attn_interface", "build the hopper folder of the flash-attention repository"),
    2: ("flash_attn.flash_attn_interface", "pip install --no-build-isolation flash-attn"),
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
    if call.head_dim != call.v_head_dim:
        return f"needs equal head sizes for K and V, got {call.head_dim} and {call.v_head_dim}"
    if call.head_dim > 256 or (version > 2 and call.head_dim % 8):
        return f"needs a head size that is a multiple of 8, up to 256, got {call.head_dim}"
    if call.window and call.surplus_queries:
        return "cannot place a window when there are more queries than keys"
    return {2: _limits_of_2, 3: _limits_of_3, 4: _limits_of_4}[version](call)


def _limits_of_2(call: Call) -> str | None:
    if call.sinks:  # They could be built on its log-sum-exp, but that passes no gradient.
        return "has no attention sinks"
    if call.dropout and call.softcap:
        return "cannot combine dropout with softcap"
    big_gpu = call.capability in ((8, 0), (9, 0))
    if call.backward and call.dropout and call.head_dim > 192 and not big_gpu:
        return "trains head sizes above 192 with dropout only on A100 and H100"
    return None


def _limits_of_3(call: Call) -> str | None:
    if call.capability != (9, 0):
        return "needs a Hopper GPU (compute capability 9.0)"
    if call.sinks:
        return "has no attention sinks"
    if call.dropout:
        return "has no dropout"
    if call.backward and call.deterministic and call.head_dim > 192:
        return "has no deterministic backward for head sizes above 192"
    return None


def _limits_of_4(call: Call) -> str | None:
    hopper = call.capability == (9, 0)
    if not hopper and (call.capability or (0, 0))[0] not in (10, 11):
        return "needs a Hopper or data-centre Blackwell GPU"
    if call.dropout:
        return "has no dropout"
    if not hopper and call.head_dim > 128:
        return f"needs a head size up to 128 on Blackwell, got {call.head_dim}"
    if call.backward and (call.sinks or call.softcap or call.deterministic):
        # Early releases take these options and then leave them out of the backward pass.
        backward = getattr(
            sys.modules[_loaded[4].flash_attn_func.__module__], "_flash_attn_bwd", None
        )
        if backward is None or "learnable_sink" not in inspect.signature(backward).parameters:
            return "is too old to train with sinks, softcap or determinism (upgrade flash-attn-4)"
    return None


def _attend(
    version: int,
    dense: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_info: SeqInfo | None,
    config: AttentionConfig,
    sinks: Tensor | None,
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
    if sinks is not None:
        options["learnable_sink"] = sinks.to(q.dtype)
    if dense:
        result = _loaded[version].flash_attn_func(q, k, v, **options)
    else:
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        bounds = _row_bounds(q, k) if seq_info is None else seq_info._kernel_arguments()
        options.update(zip(names, bounds, strict=True))
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        result = _loaded[version].flash_attn_varlen_func(*tokens, **options)
    out: Tensor = result[0] if isinstance(result, tuple) else result
    return out.reshape(q.shape)


def _row_bounds(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, int, int]:
    rows = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    return rows * q.shape[1], rows * k.shape[1], q.shape[1], k.shape[1]


def _kernels(dense: bool) -> tuple[Kernel, ...]:
    return tuple(
        Kernel(
            name=f"flash-attn {version}",
            unsupported=partial(_unsupported, version, dense),
            attend=partial(_attend, version, dense),
            import_problem=partial(_import_problem, version),
            traceable=version == 2,
        )
        for version in (3, 4, 2)  # where both run, on Hopper, 3 is the one tuned for it
    )


DENSE_KERNELS, VARLEN_KERNELS = _kernels(dense=True), _kernels(dense=False)
