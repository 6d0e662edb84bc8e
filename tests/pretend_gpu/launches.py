"""Turns a function of CPU tensors into a CUDA kernel that checks devices and counts its work."""

import torch

from tests.pretend_gpu.device import GPU
from tests.pretend_gpu.memory import adopt, host_view, replace_buffer
from tools.roofline import describe

# The host must read a result of these: their value, or the size of their output.
WAITING = {
    *"_local_scalar_dense equal nonzero masked_select bincount".split(),
    *"_unique _unique2 unique_dim unique_consecutive".split(),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
SMALL = 4096  # elements


def cuda_kernel(op, compute=None):
    """The CUDA kernel of `op`. It runs `compute`, or else the op's own CPU kernel."""
    name = op._schema.name.removeprefix("aten::")
    out_names = [argument.name for argument in op._schema.arguments if argument.is_out]
    positional = [argument for argument in op._schema.arguments if not argument.kwarg_only]
    tensor_places = [n for n, x in enumerate(positional) if isinstance(x.type, torch.TensorType)]

    def kernel(*args, **kwargs):
        tensors = _tensors((args, kwargs))
        _check_devices(name, args, tensors)
        waits = _waits(name, args, kwargs)
        if waits:
            GPU.wait(name)
        device = kwargs.get("device") or next(x.device for x in tensors if x.is_cuda)
        only_shapes = not (GPU.computes or waits) and _has_floats(tensors)
        # A number in a tensor's place arrives as a number, which only another overload takes.
        has_number = any(isinstance(args[place], int | float) for place in tensor_places)
        own_op = op.overloadpacket if has_number else op
        function = own_op if only_shapes or compute is None else compute
        result = _run(function, args, kwargs, device, only_shapes, out_names)
        if not name.startswith("empty"):
            read = _tensors((args, [x for key, x in kwargs.items() if key not in out_names]))
            GPU.launch(describe(name, read, _tensors(result)))
        return result

    return kernel


def copy(target, source, non_blocking=False):
    if not target.numel():
        return target
    if source.is_cuda and target.is_cuda:
        GPU.launch(describe("copy", [source], [target]))
    else:
        if target.is_cuda:
            GPU.upload()
        if not non_blocking:
            GPU.wait(f"copy to {target.device.type}")
    if GPU.computes or target.numel() <= SMALL or not _has_floats([source, target]):
        host_view(target).copy_(host_view(source))
    return target


def resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        resized = torch.empty(size, dtype=tensor.dtype)
        kept = min(resized.numel(), tensor.numel())
        resized.view(-1)[:kept] = host_view(tensor).reshape(-1)[:kept]
        replace_buffer(tensor, adopt(resized, tensor.device))
    return tensor


def _run(compute, args, kwargs, device, only_shapes, out_names):
    """Calls `compute` on stand-ins for the device's tensors, and puts its results on the device."""
    place = torch.device("meta" if only_shapes else "cpu")
    originals = {}

    def stand_in(tensor):
        if only_shapes:
            view = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=place
            )
        else:
            view = host_view(tensor)
        originals[id(view)] = tensor
        return view

    def on_device(tensor):
        if id(tensor) in originals:  # The op wrote in place.
            return originals[id(tensor)]
        return adopt(_blank(tensor) if only_shapes else tensor, device)

    own_args, own_kwargs = _map_tensors(stand_in, (args, kwargs))
    if "device" in kwargs:
        own_kwargs["device"] = place
    unsized = [name for name in out_names if _is_empty(kwargs[name])]
    fresh = {name: torch.empty(0, dtype=kwargs[name].dtype, device=place) for name in unsized}
    with torch._C._DisableAutocast():
        result = compute(*own_args, **own_kwargs | fresh)
    for name, filled in fresh.items():
        replace_buffer(kwargs[name], on_device(filled))
        originals[id(filled)] = kwargs[name]
    return _map_tensors(on_device, result)


def _blank(meta):
    """Indices must be valid and a loss finite. Anything large stays untouched, and so unpaged."""
    blank = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype)
    return blank.zero_() if meta.dtype == torch.long or meta.numel() <= SMALL else blank


def _check_devices(name, args, tensors):
    devices = {x.device for x in tensors if x.is_cuda or x.ndim}
    if name in INDEXING and args[0].is_cuda:
        devices.discard(torch.device("cpu"))
    if len(devices) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} got {devices}"
        )


def _waits(name, args, kwargs):
    if name in INDEXING:
        return any(index.is_cpu or index.dtype == torch.bool for index in _tensors(args[1]))
    if name == "_grouped_mm":  # Without a kernel, torch loops over the groups.
        return args[0].dtype != torch.bfloat16 or GPU.card.capability[0] not in (9, 10)
    return name in WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def _is_empty(value):
    return isinstance(value, torch.Tensor) and not value.numel()


def _has_floats(tensors):
    return any(tensor.is_floating_point() and tensor.ndim for tensor in tensors)


# torch's pytree functions would do, but they take most of a small op's time.
def _map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list):
        return [_map_tensors(function, x) for x in value]
    if isinstance(value, tuple):
        return tuple(_map_tensors(function, x) for x in value)
    if isinstance(value, dict):
        return {key: _map_tensors(function, x) for key, x in value.items()}
    return value


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        return _tensors(list(value.values()))
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return []
