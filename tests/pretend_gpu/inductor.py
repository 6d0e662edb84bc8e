"""Lets Inductor plan its GPU kernels, and counts those in place of a graph's separate ops.

Inductor runs as far as its schedule, which says what it fuses and how many bytes each kernel reads
and writes. No code is generated: the graph's ops run one by one, and are left out of the count.
The bytes are those of the shapes that a graph was compiled with.
"""

from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from unittest import mock

import torch
from torch._inductor import compile_fx, config, ir, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from tests.pretend_gpu.device import GPU
from tools.roofline import PRODUCTS, Launch


class Scheduled(BaseException):
    """Ends a compilation once its kernels are known. Inductor would wrap an `Exception`."""


@contextmanager
def planning_inductor():
    """Within it, `torch.compile` with its default backend works on the pretend GPU."""
    replacements = [
        (compile_fx, "compile_fx", partial(compile_fx.compile_fx, inner_compile=_compile_graph)),
        (GraphLowering, "codegen", _stop_at_the_schedule),
        (scheduler, "has_triton", lambda: True),
    ]
    with ExitStack() as stack:
        # Padding a product's shapes is decided by timing it.
        stack.enter_context(config.patch(shape_padding=False, fx_graph_cache=False))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        stack.callback(torch.compiler.reset)
        torch.compiler.reset()
        yield


def _compile_graph(graph, example_inputs, **options):
    separate_ops = deepcopy(graph)  # Inductor rewrites the graph in place.
    try:
        compile_fx.compile_fx_inner(graph, example_inputs, **options)
    except Scheduled as scheduled:
        launches = scheduled.args

    def run(inputs):
        for launch in launches:
            GPU.launch(launch)
        return CountingOnlyCustomOps(separate_ops).boxed_run(inputs)

    run._boxed_call = True
    return run


def _stop_at_the_schedule(lowering):
    lowering.init_wrapper_code()
    lowering._update_scheduler()
    raise Scheduled(*filter(None, map(_launch_of, lowering.scheduler.nodes)))


def _launch_of(node):
    name, flops, dtype = "fused kernel", 0, None
    if node.is_extern():
        op = getattr(node.node, "op_overload", None)
        if _is_custom(op) or isinstance(node.node, ir.MultiOutput):
            return None
        name = (
            op.name().removeprefix("aten::").partition(".")[0] if op else type(node.node).__name__
        )
        if name in PRODUCTS:
            right = node.node.inputs[-1]
            count = 2 * node.node.get_numel() * right.get_size()[-2]
            flops, dtype = V.graph.sizevars.optimization_hint(count), right.get_dtype()
    moved = node.get_read_write_buffers_sizes()
    return Launch(name=name, bytes_moved=moved, flops=flops, dtype=dtype) if moved else None


def _is_custom(op):
    return getattr(op, "namespace", "aten") not in ("aten", "prims", "inductor", "higher_order")


class CountingOnlyCustomOps(torch.fx.Interpreter):
    """A custom op is opaque to Inductor, so what it launches counts as it would uncompiled."""

    def call_function(self, target, args, kwargs):
        with mock.patch.object(GPU, "counts_launches", _is_custom(target)):
            return target(*args, **kwargs)
