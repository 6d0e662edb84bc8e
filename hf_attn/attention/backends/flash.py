"""`flash_varlen` and `flash_dense`, over flash-attn 4, 3 and 2, installed or from the Hub."""

import importlib.metadata
import importlib.util
import inspect
import os
import sys
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.backends.common import (
    Call,
    Kernel,
    flash_limits,
    flash_window,
    has_small_shared_memory,
    load,
    needs_gpu,
    one_line,
    varlen_arguments,
)
from hf_attn.attention.first_order import without_second_order
from hf_attn.attention.lse_merge import Gradients, Passes, scale_of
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
PUBLIC_OPTIONS = ("softmax_scale", "causal", "window_size", "softcap", "deterministic")


@dataclass(frozen=True)
class Build:
    """One version of flash-attn, from one place."""

    name: str
    version: int
    repository: str | None = None  # on the Hugging Face Hub; None for an installed package


BUILDS = (  # Best first. Where both 3 and 4 run, on Hopper, 3 is the one tuned for it.
    Build("flash-attn 3", 3),
    Build("flash-attn 4", 4),
    Build("flash-attn 3, Hub", 3, "kernels-community/flash-attn3"),
    Build("flash-attn 4, Hub", 4, "kernels-community/flash-attn4"),
    Build("flash-attn 2", 2),
    Build("flash-attn 2, Hub", 2, "kernels-community/flash-attn2"),
)
# Both by a build's name. Selection fills the first, so that compiled code imports nothing.
_loaded: dict[str, ModuleType] = {}
_ruled_out: dict[str, str] = {}  # by `agree_on_builds`, with the reason


def why_unusable(build: Build, capability: tuple[int, int]) -> str | None:
    """Why a build cannot be used on such a GPU at all. If it suits the GPU, this loads it."""
    return _card_problem(build, capability) or _load_problem(build)


def agree_on_builds(capability: tuple[int, int]) -> None:
    """Rule out on every rank the builds that some rank cannot use. All ranks must call it."""
    found = False
    for build in BUILDS:
        if found and build.repository:  # It would be one more download, for a rare call.
            _ruled_out[build.name] = "is not loaded, since all ranks have a better flash kernel"
            continue
        problems: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(problems, why_unusable(build, capability))
        failures = [(rank, problem) for rank, problem in enumerate(problems) if problem]
        if failures:
            rank, problem = failures[0]
            _ruled_out.setdefault(build.name, f"is ruled out, since on rank {rank} it {problem}")
        found = found or not failures


def _card_problem(build: Build, capability: tuple[int, int]) -> str | None:
    if build.version == 3 and capability != (9, 0):
        return "needs a Hopper GPU (compute capability 9.0)"
    if build.version == 4 and capability[0] not in (9, 10, 11):
        return "needs a Hopper or data-centre Blackwell GPU"
    if capability < (8, 0):
        return "needs compute capability 8.0 or more"
    return None


def _import_problem(build: Build) -> str | None:
    """What can be told on any machine, and without a download."""
    return why_hub_is_off() if build.repository else _load_problem(build)


def _load_problem(build: Build) -> str | None:
    """Load a build, or say why it cannot be."""
    if build.name in _ruled_out:
        return _ruled_out[build.name]
    if build.repository is None:
        library = _installed_library(build.version)
    else:
        library = why_hub_is_off() or load_from_hub(build.repository)
    if isinstance(library, str):
        return library
    for name, needed in (("flash_attn_func", ()), ("flash_attn_varlen_func", BOUNDS)):
        taken = _parameters(getattr(library, name, None))
        if missing := [option for option in (*needed, *PUBLIC_OPTIONS) if option not in taken]:
            return f"is a release with no {name} that takes {', '.join(missing)}"
    _loaded[build.name] = library
    return None


def _installed_library(version: int) -> ModuleType | str:
    module, fix = SOURCES[version]
    # flash-attn 2.8 ships an old `flash_attn.cute`, and version 4 alone also makes a `flash_attn`.
    has_2, has_4 = (
        any(True for _ in importlib.metadata.distributions(name=name))
        for name in ("flash-attn", "flash-attn-4")
    )
    if (version == 4 and not has_4) or (version == 2 and has_4 and not has_2):
        return f"is not installed ({fix})"
    return load(module, fix)


def why_hub_is_off() -> str | None:
    """Why no kernel can come from the Hugging Face Hub. It asks nothing of the network."""
    switch = os.environ.get("USE_HUB_KERNELS", "YES")
    if switch.upper() not in ("1", "ON", "Y", "YES", "TRUE"):  # as transformers reads it
        return f"is switched off by USE_HUB_KERNELS={switch}"
    if importlib.util.find_spec("kernels") is None:
        return "needs the kernels package (pip install kernels)"
    return None


@cache
def load_from_hub(repository: str) -> ModuleType | str:
    """A kernel from the Hub, in the version that transformers uses. This may download it."""
    from transformers.integrations.hub_kernels import get_attn_kernel_version

    version = get_attn_kernel_version(repository)
    try:
        kernels = importlib.import_module("kernels")
        module: ModuleType = kernels.get_kernel(repository, version=version)
    except Exception as error:  # The network and a downloaded binary can raise anything, too.
        cause = textwrap.shorten(one_line(error), 300)  # It may list every build there is.
        return f"cannot be loaded from {repository}, version {version}: {cause}"
    return module


def _unsupported(build: Build, dense: bool, call: Call) -> str | None:
    """The build is loaded last, so that nothing is downloaded for a call that it cannot run."""
    if reason := needs_gpu(call, (8, 0)) or _card_problem(build, call.capability or (0, 0)):
        return reason
    if dense and call.packed:
        return "runs only batches without packing or padding (flash_varlen runs those)"
    pads_heads = build.version == 2 and not call.merged  # in its public functions alone
    return (
        flash_limits(call, any_head_size=pads_heads)
        or _limits_of_version(build.version, call)
        or _load_problem(build)
        or _limits_of_release(build, call)
    )


def _limits_of_version(version: int, call: Call) -> str | None:
    trains_large_heads = call.backward and call.padded_dim > 192
    if call.dropout and version > 2:
        return "has no dropout"
    if call.dropout and call.softcap:
        return "cannot combine dropout with softcap"
    if call.dropout and trains_large_heads and has_small_shared_memory(call.capability):
        return "cannot train head sizes above 192 with dropout on this GPU"
    if version == 3 and call.deterministic and trains_large_heads:
        return "has no deterministic backward for head sizes above 192"
    if version == 4 and call.capability != (9, 0) and call.padded_dim > 128:
        return f"needs a head size up to 128 on Blackwell, got {call.padded_dim}"
    return None


def _limits_of_release(build: Build, call: Call) -> str | None:
    """What shows only in the loaded functions."""
    if call.merged and (missing := _missing_arguments(build)):
        return f"gives no log-sum-exp in this release (its passes lack {', '.join(missing)})"
    # Early releases of 4 take these options and then leave them out of the backward pass. Those
    # whose backward pass knows of sinks have both.
    early = build.version == 4 and "learnable_sink" not in _parameters(_passes(build)[1])
    if early and call.backward and (call.softcap or call.deterministic):
        return "is too old to train with softcap or determinism (upgrade flash-attn-4)"
    return None


def _attend(
    build: Build,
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
        result = _loaded[build.name].flash_attn_func(q, k, v, **options)
    else:
        bounds = _row_bounds(q, k) if seq_info is None else varlen_arguments(seq_info)
        options.update(zip(BOUNDS, bounds, strict=True))
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        result = _loaded[build.name].flash_attn_varlen_func(*tokens, **options)
    out: Tensor = result[0] if isinstance(result, tuple) else result
    return without_second_order(out.reshape(q.shape))


def _forward(
    build: Build, q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    options = {"return_lse": True} if build.version == 4 else {}
    out, lse, *_ = _run_pass(_passes(build)[0], (q, k, v), seq_info, config, **options)
    return out, lse.T


def _backward(
    build: Build,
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
    # Version 4 takes the output before its gradient, and the others take it after.
    tensors = (q, k, v, out, grad) if build.version == 4 else (grad, q, k, v, out)
    _run_pass(
        _passes(build)[1],
        (*tensors, lse.T.contiguous()),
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


def _passes(build: Build) -> list[Any]:
    """The forward and the backward pass, or None for one that this release does not have."""
    module = sys.modules[_loaded[build.name].flash_attn_func.__module__]
    return [getattr(module, name, None) for name in PASSES[build.version]]


@cache
def _parameters(function: Callable[..., object] | None) -> Mapping[str, inspect.Parameter]:
    """The parameters of a library's function, which may be wrapped as a custom op."""
    if function is None:
        return {}
    return inspect.signature(getattr(function, "_init_fn", function)).parameters


def _missing_arguments(build: Build) -> list[str]:
    """The arguments that `_forward` and `_backward` pass, and this release does not take."""
    forward, backward = map(_parameters, _passes(build))
    both = (*BOUNDS, "softmax_scale", "softcap")
    missing = [name for name in both if name not in forward or name not in backward]
    for spellings in ({"causal", "is_causal"}, {"window_size", "window_size_left"}):
        if spellings.isdisjoint(forward) or spellings.isdisjoint(backward):
            missing.append(min(spellings))
    return missing + [name for name in ("dq", "deterministic") if name not in backward]


def _row_bounds(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, int, int]:
    rows = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    return rows * q.shape[1], rows * k.shape[1], q.shape[1], k.shape[1]


def _kernels(dense: bool) -> tuple[Kernel, ...]:
    return tuple(
        Kernel(
            name=build.name,
            unsupported=partial(_unsupported, build, dense),
            differentiable=partial(_attend, build, dense),
            passes=Passes(
                forward=partial(_forward, build),
                backward=partial(_backward, build),
                pads_heads=True,
            ),
            import_problem=partial(_import_problem, build),
            traceable=build.version == 2 and build.repository is None,
        )
        for build in BUILDS
    )


DENSE_KERNELS, VARLEN_KERNELS = _kernels(dense=True), _kernels(dense=False)
