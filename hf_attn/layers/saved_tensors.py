"""Two ways to keep less on the device for backward: computing a tensor again, and offloading it.

A norm's output and an MLP's gated activation take one pass over memory to compute, and only the
projection after them would keep them. `recomputed` and `in_tiles` rest on torch's checkpointing,
which replays autocast and the random state.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

TILE_TOKENS = 4096  # enough for products to run at full speed
# torch rounds each pinned buffer up to a power of two, so one buffer could waste half of itself.
PIECE_BYTES = 2**26


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, of which only the inputs are kept for backward.

    A later step that needs the result in its own backward gets it through `recomputer`.

    >>> x = torch.ones(2, requires_grad=True)
    >>> recomputer(recomputed(torch.neg, x))().tolist()
    [-1.0, -1.0]
    """
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():  # which decides by itself
        return function(*inputs)
    result: Tensor = checkpoint(partial(_marked, function), *inputs, use_reentrant=False)
    return result


def recomputer(x: Tensor) -> Callable[[], Tensor] | None:
    """A function that gives x's value in backward, if the step that made x offers one."""
    recompute = None if torch.compiler.is_compiling() else getattr(x.grad_fn, "recompute", None)
    return None if recompute is None else partial(recompute, x.grad_fn)


def in_tiles(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)` for x [batch, tokens, width] and a function that treats each token by itself.

    What the function computes on its way exists for one tile at a time, in backward too.

    >>> in_tiles(torch.neg, torch.ones(1, 5000, 2)).shape
    torch.Size([1, 5000, 2])
    """
    tiles = x.split(max(TILE_TOKENS // len(x), 1), dim=1)
    return torch.cat([checkpoint(function, tile, use_reentrant=False) for tile in tiles], dim=1)


def _marked(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    result: Tensor = _Mark.apply(function(*inputs))
    return result


class _Mark(torch.autograd.Function):
    """Saves its input inside a checkpoint, so reading it back runs the recomputation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.recompute, ctx.recomputed = _value, None
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        ctx.recomputed = None  # All that use the result have run by now.
        return grad


def _value(mark: Any) -> Tensor:
    if mark.recomputed is None:  # A checkpoint hands each tensor out only once.
        mark.recomputed = mark.saved_tensors[0].detach()
    value: Tensor = mark.recomputed
    return value


class HostOffload(torch.autograd.graph.saved_tensors_hooks):
    """A context in which saved CUDA tensors of one shape move to the host until backward.

    torch's `save_on_cpu` copies on the stream that computes, which then waits. Here a layer's input
    leaves on another stream while that layer runs, and returns during the next layer's backward.

    >>> with HostOffload(torch.Size([3])):
    ...     loss = torch.ones(3, requires_grad=True).square().sum()
    >>> loss.backward()
    """

    def __init__(self, shape: torch.Size) -> None:
        super().__init__(self._pack, _unpack)
        self._shape = shape
        self._last: _Offloaded | None = None

    def __exit__(self, *error: object) -> None:
        self._last = None  # Backward needs it first, so it stays on the device.
        super().__exit__(*error)

    def _pack(self, x: Tensor) -> "Tensor | _Offloaded":
        if not (x.is_cuda and x.shape == self._shape and x.is_contiguous()):
            return x.detach()
        if self._last is not None:
            self._last.release()
        self._last = _Offloaded(x.detach(), self._last)
        return self._last


class _Offloaded:
    """One saved tensor. Its device memory belongs to the stream that computes, which waits for the
    copying stream before it reads or frees that memory."""

    def __init__(self, x: Tensor, previous: "_Offloaded | None") -> None:
        self.on_device: Tensor | None = None
        self.previous, self.shape, self.device = previous, x.shape, x.device
        self.computing = torch.cuda.current_stream(x.device)
        beside = previous is not None and previous.device == x.device
        self.copying: torch.cuda.Stream = (
            previous.copying if previous and beside else torch.cuda.Stream(x.device)
        )
        self.on_host = [
            torch.empty(piece.shape, dtype=x.dtype, pin_memory=True) for piece in _pieces(x)
        ]
        self.on_device = x
        self._copy(_pieces(x), self.on_host)

    def release(self) -> None:
        """Lets go of the tensor on the device, once its copy has ended."""
        if self.on_device is not None:
            self.computing.wait_stream(self.copying)
            self.on_device = None

    def fetch(self) -> Tensor:
        """Starts the copy to the device, unless the tensor is there."""
        if self.on_device is None:
            dtype = self.on_host[0].dtype
            self.on_device = torch.empty(self.shape, dtype=dtype, device=self.device)
            self._copy(self.on_host, _pieces(self.on_device))
        return self.on_device

    def _copy(self, sources: list[Tensor], targets: list[Tensor]) -> None:
        self.copying.wait_stream(self.computing)
        with torch.cuda.stream(self.copying):
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)

    def __del__(self) -> None:
        self.release()  # A backward that ends early may leave a copy under way.


def _unpack(saved: Tensor | _Offloaded) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    x = saved.fetch()
    saved.release()
    if saved.previous is not None:
        saved.previous.fetch()
    return x


def _pieces(x: Tensor) -> list[Tensor]:
    return list(x.view(-1).split(PIECE_BYTES // x.element_size()))
