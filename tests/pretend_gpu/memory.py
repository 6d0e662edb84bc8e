"""One buffer, seen as `cuda` by the program and as `cpu` by the kernels that compute on it."""

import ctypes
import weakref

import torch

from tests.pretend_gpu.device import GPU

DLPACK_CPU, DLPACK_CUDA = 1, 2
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def host_view(tensor):
    return _relabelled(tensor, DLPACK_CPU, 0) if tensor.is_cuda else tensor


def adopt(tensor, device):
    """Turns a new host tensor into one on `device`, whose memory it takes up until it is freed."""
    index = device.index or 0
    adopted = _relabelled(tensor, DLPACK_CUDA, index)
    storage = adopted.untyped_storage()
    GPU.allocate(index, storage.nbytes())
    weakref.finalize(storage, GPU.free, index, storage.nbytes()).atexit = False
    return adopted


def replace_buffer(tensor, other):
    """Makes `tensor` a view of `other`, since a relabelled buffer cannot grow."""
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    set_storage.redispatch(
        CPU_KEYS, tensor, other.untyped_storage(), 0, other.shape, other.stride()
    )


def _relabelled(tensor, device_type, index):
    """A DLPack capsule starts with the data's address, then the device's type and index."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        capsule = torch._C._to_dlpack(tensor)
        address = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        (ctypes.c_int32 * 2).from_address(address)[:] = device_type, index
        result = torch._C._from_dlpack(capsule)
        same_strides = result.stride() == tensor.stride()  # DLPack rewrites those of size 1.
        return result if same_strides else result.as_strided(tensor.shape, tensor.stride())
