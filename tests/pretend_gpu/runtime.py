"""Makes `torch.cuda` and `torch.accelerator` answer for the pretend GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import safetensors.torch
import torch
import torch._dynamo  # It looks for Triton if it sees a GPU as it is imported.
import torch._inductor.config
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.types import FrameAction, FrameExecStrategy

from tests.pretend_gpu import kernels, launches
from tests.pretend_gpu.device import GPU


def nothing(*args, **kwargs):
    return None


class Stream(torch.Stream):
    """Every op has finished when it returns, so streams and events have nothing to order."""

    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, stream_id=0, device_index=0, device_type=1)

    wait_stream = wait_event = synchronize = __enter__ = __exit__ = nothing

    def record_event(self, event=None):
        return event or Event()


class Event:
    __init__ = record = wait = nothing

    def synchronize(self):
        GPU.wait("synchronize")

    def query(self):
        return True


def index_of(device):
    return device if isinstance(device, int) else torch.device(device or "cuda").index or 0


def memory_allocated(device=None):
    return GPU.allocated[index_of(device)]


def max_memory_allocated(device=None):
    return GPU.peak[index_of(device)]


def reset_peak_memory_stats(device=None):
    GPU.peak[index_of(device)] = memory_allocated(device)


def memory_info(device=None):
    return GPU.card.memory - memory_allocated(device), GPU.card.memory


def properties(device=None):
    card, (major, minor) = GPU.card, GPU.card.capability
    return SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        total_memory=card.memory,
        gcnArchName=card.name,  # Inductor asks for it in a build that has no CUDA version.
        memory_clock_rate=2619000,  # kHz
        memory_bus_width=5120,
        multi_processor_count=132,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
    )


def is_bf16_supported(including_emulation=True):
    return including_emulation or GPU.card.capability >= (8, 0)


def set_sync_debug_mode(mode):
    GPU.sync_debug_mode = mode


def set_per_process_memory_fraction(fraction, device=None):
    GPU.memory_fraction = fraction


COMMON = {
    "is_available": lambda: True,
    "device_count": lambda: GPU.card.count,
    "synchronize": lambda device=None: GPU.wait("synchronize"),
    "current_stream": Stream,
    "set_stream": nothing,
    "empty_cache": nothing,
    "memory_allocated": memory_allocated,
    "memory_reserved": memory_allocated,
    "max_memory_allocated": max_memory_allocated,
    "max_memory_reserved": max_memory_allocated,
    "reset_peak_memory_stats": reset_peak_memory_stats,
}
ACCELERATOR = {
    "current_accelerator": lambda check_available=False: torch.device("cuda"),
    "current_device_index": lambda: 0,
    "get_memory_info": memory_info,
}
# Random numbers come from the CPU's generator, which is seeded, saved and restored as usual.
RANDOM = {
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    **dict.fromkeys("set_rng_state set_rng_state_all manual_seed manual_seed_all".split(), nothing),
}
CUDA = {
    "_lazy_init": nothing,
    "set_device": nothing,
    "current_device": lambda: 0,
    "stream": lambda stream: nullcontext(),
    "default_stream": Stream,
    "is_current_stream_capturing": lambda: False,
    "mem_get_info": memory_info,
    "get_device_properties": properties,
    "get_device_name": lambda device=None: GPU.card.name,
    "get_device_capability": lambda device=None: GPU.card.capability,
    "is_bf16_supported": is_bf16_supported,
    "set_per_process_memory_fraction": set_per_process_memory_fraction,
    "set_sync_debug_mode": set_sync_debug_mode,
}


def install():
    GPU.installed = kernels.register()
    _replace_functions(torch.cuda, COMMON | CUDA | RANDOM)
    _replace_functions(torch.cuda.random, RANDOM)
    _replace_functions(torch.accelerator, COMMON | ACCELERATOR)
    torch.cuda.Stream, torch.cuda.Event, torch.cuda.device = Stream, Event, nullcontext
    CudaInterface.get_device_properties = staticmethod(properties)  # which the compiler asks
    torch.backends.cuda.is_flash_attention_available = lambda: True
    torch.backends.cudnn.enabled = False
    torch.autograd.set_multithreading_enabled(False)  # There is no thread for the device.
    _avoid_allocating_storages()
    _hide_kernels_from_dynamo()


def _replace_functions(module, functions):
    def distinct(function):  # torch.compile tells torch's functions apart by their identity.
        return lambda *args, **kwargs: function(*args, **kwargs)

    vars(module).update({name: distinct(function) for name, function in functions.items()})


def _hide_kernels_from_dynamo():
    """They are Python functions, which it would trace when a compiled module calls an op."""
    skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    for kernel in (launches.cuda_kernel(torch.ops.aten.mm.default), launches.copy, launches.resize):
        set_code_exec_strategy(kernel.__code__, skip)


def _avoid_allocating_storages():
    """Only an op can make a buffer on the device. These two would ask CUDA's allocator."""
    stock_deepcopy, stock_load_file = torch.Tensor.__deepcopy__, safetensors.torch.load_file

    def deepcopy(tensor, memo):
        if not tensor.is_cuda:
            return stock_deepcopy(tensor, memo)
        return memo.setdefault(id(tensor), tensor.detach().clone())

    def load_file(filename, device="cpu", **options):
        return {name: x.to(device) for name, x in stock_load_file(filename, **options).items()}

    torch.Tensor.__deepcopy__, safetensors.torch.load_file = deepcopy, load_file
