"""Cross-entropy through a language-model head, a few rows of logits at a time."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from hf_attn.layers.products import is_bare_linear
from hf_attn.loss.linear import IGNORE_INDEX as IGNORE_INDEX
from hf_attn.loss.linear import linear_losses

CHUNK_BYTES = 128 * 2**20  # of fp32 logits, on anything but a CUDA device
CPU_ROWS = 160  # More are slower there: each large chunk comes as fresh pages from the system.
# Every chunk reads the head's weights and adds to their gradient. A GPU needs about a thousand rows
# for its products to take longer than that.
GPU_ROWS = 2048
GPU_SHARE = 1 / 40  # of the device's memory, for one chunk
LINEAR_BYTES, GENERAL_BYTES = 6, 16  # held for each logit of a chunk: by a plain head, by any other
COMPILED_CHUNKS = 8  # for a head that is not plain: a graph holds a fixed number of calls
Head = Callable[[Tensor], Tensor]
Settings = list[tuple[nn.Module, dict[str, object]]]  # modules, each with its attributes


@dataclass(frozen=True, kw_only=True)
class Logits:
    """What a model does to its head's output: scale it, then cap it."""

    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None


def summed_loss(head: Head, hidden: Tensor, targets: Tensor, logits: Logits) -> Tensor:
    """The fp32 sum of the losses of `hidden` [N, width] against `targets` [N].

    For a trained head it takes three quarters of the products of `token_losses(...).sum()`.
    """
    return _losses(head, hidden, targets, logits, summed=True)


def token_losses(head: Head, hidden: Tensor, targets: Tensor, logits: Logits) -> Tensor:
    """Each row's loss [N] in fp32, and 0 where there is no target."""
    return _losses(head, hidden, targets, logits, summed=False)


@torch.compiler.assume_constant_result
def chunk_rows(vocabulary: int, device: torch.device, bytes_per_logit: int = LINEAR_BYTES) -> int:
    """How many rows of logits the loss holds at once on this device."""
    if device.type == "cuda":
        budget = torch.cuda.get_device_properties(device).total_memory * GPU_SHARE
        rows = min(GPU_ROWS, max(1, int(budget) // (bytes_per_logit * vocabulary)))
        return rows // 128 * 128 or rows  # whole tiles of the products
    rows = max(1, CHUNK_BYTES // (4 * vocabulary))
    return min(rows, CPU_ROWS) if device.type == "cpu" else rows


def _losses(head: Head, hidden: Tensor, targets: Tensor, logits: Logits, summed: bool) -> Tensor:
    layer = _plain_layer(head)
    if layer is None:
        losses = _recomputed(head, hidden, targets, logits)
        return losses.sum() if summed else losses
    return linear_losses(
        *(hidden, layer.weight, layer.bias, targets),
        rows=chunk_rows(layer.out_features, hidden.device),
        scale=logits.scale,
        softcap=logits.softcap,
        summed=summed,
        compiled=torch.compiler.is_compiling() or layer._compiled_call_impl is not None,
    )


def _plain_layer(head: Any) -> nn.Linear | None:
    """The linear layer, if calling `head` is nothing but a product with that layer's weights."""
    if isinstance(head, nn.Module):
        return head if isinstance(head, nn.Linear) and is_bare_linear(head) else None
    # A sharded head comes as its bare `forward`, inside the call that has gathered its weights.
    if getattr(head, "__func__", None) is nn.Linear.forward:
        layer: nn.Linear = head.__self__
        return layer if type(layer.weight) is nn.Parameter else None
    return None


def _recomputed(head: Head, hidden: Tensor, targets: Tensor, logits: Logits) -> Tensor:
    """For any head: backward runs each chunk again, through autograd."""
    count, compiling = hidden.shape[0], torch.compiler.is_compiling()
    precision = None if compiling or not torch.is_grad_enabled() else _SumInFp32()

    def chunk_losses(states: Tensor, labels: Tensor) -> Tensor:
        if precision is None:
            scores = head(states)
        else:
            with precision:
                scores = head(states)
        if logits.scale != 1:
            scores = scores * logits.scale
        if logits.softcap is not None:
            scores = torch.tanh(scores / logits.softcap) * logits.softcap
        return F.cross_entropy(scores.float(), labels.to(scores.device), reduction="none")

    if compiling:  # Chunks of at least two rows, because a size of 1 would get a graph of its own.
        size = count // COMPILED_CHUNKS + 2
        places = torch.arange(COMPILED_CHUNKS, device=hidden.device)[:, None] * size
        places = (places + torch.arange(size, device=hidden.device)).clamp(max=count - 1)
        chunks = zip(hidden[places].unbind(), targets[places].unbind(), strict=True)
    else:
        rows = chunk_rows(logits.vocabulary, hidden.device, GENERAL_BYTES)
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    replay: dict[str, Any] = {}
    if precision is not None:  # A compiled graph has the head's settings as its constants.
        settings = _settings_of(head)
        replay["context_fn"] = lambda: (nullcontext(), _Restored(settings))
    losses = torch.cat(
        [checkpoint(chunk_losses, *chunk, use_reentrant=False, **replay) for chunk in chunks]
    )
    return losses[torch.arange(count, device=losses.device)] if compiling else losses


def _settings_of(head: Head) -> Settings:
    """The attributes of the head's modules as they are now, with copies of their containers."""
    owner = getattr(head, "__self__", head)
    return [
        (
            part,
            {k: copy.copy(x) if isinstance(x, dict | list) else x for k, x in vars(part).items()},
        )
        for part in (owner.modules() if isinstance(owner, nn.Module) else ())
    ]


class _Restored:
    """A context in which a head has the settings of its forward again.

    By the time of backward, an adapter's scale, a hook or the training mode may have changed.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __enter__(self, *_: object) -> None:
        """Swap the modules' attributes with those kept here."""
        present = [(part, dict(vars(part))) for part, _ in self.settings]
        for part, attributes in self.settings:
            vars(part).clear()
            vars(part).update(attributes)
        self.settings = present

    __exit__ = __enter__


class _SumInFp32(TorchFunctionMode):
    """Has autograd sum a weight's gradients from all chunks in fp32.

    Each product gets its weight by way of one fp32 tensor, where the gradients meet. Otherwise they
    would meet in the half-precision weight, or in the copy of it that autocast keeps.
    """

    def __init__(self) -> None:
        super().__init__()
        self.in_fp32: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        weight = args[1] if function is F.linear and len(args) > 1 else None
        if type(weight) is nn.Parameter and weight.requires_grad:
            if weight not in self.in_fp32:
                self.in_fp32[weight] = weight.to(torch.promote_types(weight.dtype, torch.float32))
            # Autocast keeps no copy of a view.
            args = args[0], self.in_fp32[weight].to(weight.dtype).view_as(weight), *args[2:]
        return function(*args, **(kwargs or {}))
