"""When the ranks average their gradients: in a step's last backward, and not in those before it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from hf_attn.attention.boundaries import upload
from hf_attn.parallel.ranks import fsdp_units, is_sharded


@contextmanager
def synchronising(model: nn.Module, accelerator: Accelerator, *, is_last: bool) -> Iterator[None]:
    """Around a forward and its backward. After the last, all ranks have the same gradients."""
    sharded = next(iter(fsdp_units(model)), None)
    inner = getattr(model, "_orig_mod", model)  # `torch.compile` may have wrapped it.
    with ExitStack() as stack:
        # Trainer would average a sharded model's adapters one by one, as their gradients arrive.
        # The order differs between ranks whose passes differ.
        accelerator.sync_gradients = is_last and sharded is None
        stack.callback(setattr, accelerator, "sync_gradients", True)
        if sharded is not None:
            # Sharding the gradients after every backward takes longer, and less memory.
            always = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
            sharded.set_requires_gradient_sync(bool(is_last or always))
            stack.callback(sharded.set_requires_gradient_sync, True)
        elif not is_last:
            stack.enter_context(accelerator.no_sync(model))
        elif isinstance(inner, DistributedDataParallel):
            stack.enter_context(_reaching_every_weight(inner))
        yield
    if is_last and is_sharded(model):
        _average_unsharded(model)


def _average_unsharded(model: nn.Module) -> None:
    """Weights that were added to a sharded model, such as adapters, are whole on every rank."""
    weights = [x for x in model.parameters() if x.requires_grad and not isinstance(x, DTensor)]
    if not weights:
        return
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in weights]
    used = upload(np.array([x.grad is not None for x in weights], np.float32), weights[0].device)
    flat = torch.cat([*(grad.flatten() for grad in grads), used])
    dist.all_reduce(flat)
    *means, used = (flat / dist.get_world_size()).split([*(x.numel() for x in weights), len(used)])
    anywhere = used.tolist() if any(x.grad is None for x in weights) else [True] * len(weights)
    for weight, grad, mean, is_used in zip(weights, grads, means, anywhere, strict=True):
        weight.grad = grad.copy_(mean.view_as(grad)) if is_used else None


@contextmanager
def _reaching_every_weight(ddp: DistributedDataParallel) -> Iterator[None]:
    """Around the forward and the backward in which DDP averages the gradients.

    DDP waits for a gradient of every trained weight, and silently averages none of a bucket while
    one is missing. It can look for unused weights, but not under reentrant checkpointing. So the
    weights that the backward did not reach get a gradient of 0 here.
    """
    if ddp.find_unused_parameters or ddp.static_graph:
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
    everywhere = upload(np.array(unused, np.int32), weights[0].device)
    dist.all_reduce(everywhere, dist.ReduceOp.MIN, ddp.process_group)
    if any(unused):
        for weight, is_unused in zip(weights, everywhere.tolist(), strict=True):
            weight.grad = None if is_unused else weight.grad
