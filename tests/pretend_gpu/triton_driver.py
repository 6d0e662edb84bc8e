"""A Triton driver for the pretend GPU, so that Inductor generates and runs its real kernels.

Triton and ptxas compile each kernel for the chosen card, and Triton refuses one that needs more
shared memory than the card has. A launch then runs the kernel's source, with the block sizes that
were compiled, in Triton's interpreter, on the host memory behind the tensors.

No machine code runs, so races, alignment, register spills, TF32 and speed do not show. Private
names of torch and Triton are replaced here: expect to mend this file when either is upgraded.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._triton import has_triton
from triton.backends.nvidia.driver import CudaDriver
from triton.language.extra import libdevice
from triton.runtime import interpreter

from tests.pretend_gpu.device import GPU, H100
from tests.pretend_gpu.memory import host_view
from tests.pretend_gpu.runtime import nothing

# The shared memory that one block may have, in KiB, by SM version. From NVIDIA's tables.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
# The interpreter lacks libdevice, so torch computes these.
MATH_FUNCTIONS = "cos erf exp exp2 expm1 log log1p log2 rsqrt sin sqrt tanh".split()


@dataclass(frozen=True)
class KernelRun:
    """One launch of a compiled kernel."""

    name: str
    sm: int


RUNS: list[KernelRun] = []


def install(sm):
    """Become that card. torch and Triton remember its properties, so a process does this once."""
    GPU.card = replace(H100, name=f"pretend sm{sm}", capability=divmod(sm, 10))
    triton.runtime.driver.set_active(InterpretingDriver(SHARED_MEMORY[sm] * 1024))
    has_triton.cache_clear()
    # Half of the interpreter's time would go into checks whose results only its debug mode reads.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    _supply_cuda_runtime()
    _configure_inductor()


class InterpretingDriver(CudaDriver):
    """Triton's CUDA driver, without the part that needs a device."""

    def __init__(self, shared_bytes):
        self.get_device_capability = torch.cuda.get_device_capability
        self.get_current_device = self.get_current_stream = lambda *_: 0
        registers, spills, most_threads = 32, 0, 1024  # Only a device could tell.
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": shared_bytes},
            load_binary=lambda *_: ("module", "function", registers, spills, most_threads),
            unload_module=nothing,
        )

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, about, on_enter, on_exit, *arguments):
            RUNS.append(KernelRun(metadata.name, metadata.target.arch))
            _interpret(source.fn, (x, y, z), arguments)

        return launch


class InPlaceExecutor(interpreter.GridExecutor):
    """Runs a kernel's programs on the tensors' own memory, where the stock one takes copies."""

    def _init_args_hst(self, arguments, keywords):
        return [host_view(x) if torch.is_tensor(x) else x for x in arguments], keywords

    _restore_args_dev = nothing


def _interpret(kernel, grid, arguments):
    executor = InPlaceExecutor(_as_python(kernel), kernel.arg_names, grid)
    with _interpreting(kernel), np.errstate(all="ignore"):  # Masked lanes hold anything.
        executor(*arguments)


def _as_python(kernel):
    return interpreter.InterpretedFunction(kernel.fn).rewrite()


@contextmanager
def _interpreting(kernel):
    """Fills the interpreter's gaps, and undoes that, since later kernels must still compile."""
    builder, patched_modules = interpreter.InterpreterBuilder, set()

    def patch_language_for(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            undo.callback(interpreter._patch_lang(function).restore)

    def call_helper(helper, *arguments, **keywords):
        patch_language_for(helper.fn)
        return _as_python(helper)(*arguments, **keywords)

    replacements = [
        (triton.JITFunction, "__call__", call_helper),
        (builder, "cast_impl", _cast_with_bf16(builder.cast_impl)),
        (builder, "create_dot", _dot_with_bf16(builder.create_dot)),
        *((libdevice, name, partial(_apply, getattr(torch, name))) for name in MATH_FUNCTIONS),
    ]
    with ExitStack() as undo:
        patch_language_for(kernel.fn)  # first, so that its originals are the last to be put back
        for replacement in replacements:
            undo.enter_context(mock.patch.object(*replacement))
        yield


def _apply(function, block):
    values = function(torch.tensor(block.handle.data)).numpy()
    return tl.tensor(interpreter.TensorHandle(values, block.dtype.scalar), block.type)


def _without_bf16(handle):
    """NumPy has no bf16, so the interpreter holds its bits as integers."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    values = torch.tensor(handle.data).view(torch.bfloat16).float()
    return interpreter.TensorHandle(values.numpy(), tl.float32)


def _cast_with_bf16(stock_cast):
    def cast(builder, handle, target):
        if target.scalar != tl.bfloat16:
            return stock_cast(builder, _without_bf16(handle), target)
        bits = torch.tensor(_without_bf16(handle).data).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)

    return cast


def _dot_with_bf16(stock_dot):
    def dot(builder, left, right, *others):
        return stock_dot(builder, _without_bf16(left), _without_bf16(right), *others)

    return dot


def _supply_cuda_runtime():
    """What Inductor's generated Python calls, and a CPU build of torch lacks."""
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    torch._C._dynamo.guards._empty_strided_cuda = _poisoned_buffer
    torch.cuda._DeviceGuard = nullcontext
    CudaInterface.current_device = staticmethod(lambda: 0)
    CudaInterface.exchange_device = CudaInterface.maybe_exchange_device = lambda device: 0
    CudaInterface.synchronize = staticmethod(nothing)


def _poisoned_buffer(size, stride, dtype):
    """An element that no kernel writes then shows in the result, as NaN."""
    buffer = torch.empty_strided(size, stride, dtype=dtype, device="cuda")
    return buffer.fill_(torch.nan if dtype.is_floating_point else 0)


def _configure_inductor():
    """Leave out what needs a timer, another process or CUDA's own launcher, and all caches."""
    config = torch._inductor.config
    config.compile_threads = 1
    config.use_static_triton_launcher = config.shape_padding = False
    config.fx_graph_cache = config.autotune_local_cache = False
    torch._functorch.config.enable_autograd_cache = False
    CachingAutotuner.bench = lambda *_, **__: 1.0  # All settings tie, and the first that fits runs.
