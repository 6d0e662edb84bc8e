"""Keeping what autograd saves in host memory, with the copies on a stream of their own.

torch's `save_on_cpu` copies on the stream that computes, which then waits. Here a layer's input
leaves the device while that layer runs, and comes back during the backward of the layer after it.
"""

import torch
from torch import Tensor

# torch rounds each pinned buffer up to a power of two, so one buffer could waste half of itself.
PIECE_BYTES = 2**26


class HostOffload(torch.autograd.graph.saved_tensors_hooks):
    """A context in which saved CUDA tensors of one shape move to the host until backward.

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
