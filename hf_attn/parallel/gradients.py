"""When the ranks average their gradients: in a step's last backward, and not in those before it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel


def ddp_wrapper(model: nn.Module) -> DistributedDataParallel | None:
    """`torch.compile` may have wrapped it in turn."""
    inner = getattr(model, "_orig_mod", model)
    return inner if isinstance(inner, DistributedDataParallel) else None


@contextmanager
def keeping_gradients_local(model: nn.Module, accelerator: Accelerator) -> Iterator[None]:
    """Around a forward and its backward, which then only add to this rank's gradients."""
    # accelerate does not know of a model that transformers has sharded.
    sharded = next((module for module in model.modules() if isinstance(module, FSDPModule)), None)
    with ExitStack() as stack:
        accelerator.sync_gradients = False
        stack.callback(setattr, accelerator, "sync_gradients", True)
        if sharded is None:
            stack.enter_context(accelerator.no_sync(model))
        else:
            sharded.set_requires_gradient_sync(False)
            stack.callback(sharded.set_requires_gradient_sync, True)
        yield


@contextmanager
def averaging_gradients(model: nn.Module) -> Iterator[None]:
    """Around a forward and its backward, after which all ranks have the same gradients.

    DDP waits for a gradient of every trained weight, and silently averages none of a bucket while
    one is missing. It can look for unused weights, but not under reentrant checkpointing. So the
    weights that the backward did not reach get a gradient of 0 here.
    """
    ddp = ddp_wrapper(model)
    if ddp is None or ddp.find_unused_parameters or ddp.static_graph or not torch.is_grad_enabled():
        yield
        return
    weights = [weight for weight in ddp.parameters() if weight.requires_grad]
    reached: set[int] = set()
    with ExitStack() as hooks:
        for number, weight in enumerate(weights):
            node = get_gradient_edge(weight).node
            hooks.enter_context(node.register_hook(lambda *_, n=number: reached.add(n)))
        had_none = [weight.grad is None for weight in weights]
        yield
    if not reached:  # The caller ran no backward.
        return
    if missed := [weight for number, weight in enumerate(weights) if number not in reached]:
        torch.autograd.backward(missed, [torch.zeros_like(weight) for weight in missed])
    # As on one process, a weight that no rank has used gets no gradient, and so no weight decay.
    unused = [none and number not in reached for number, none in enumerate(had_none)]
    everywhere = torch.tensor(unused, dtype=torch.int32, device=weights[0].device)
    dist.all_reduce(everywhere, dist.ReduceOp.MIN, ddp.process_group)
    if any(unused):
        for weight, is_unused in zip(weights, everywhere.tolist(), strict=True):
            weight.grad = None if is_unused else weight.grad
