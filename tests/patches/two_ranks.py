"""For two ranks: a patched model's gradients equal the stock model's on one."""

import sys

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from hf_attn import patch
from hf_attn.loss import chunked
from tests.helpers import assert_same, labelled, random_samples

mesh = init_device_mesh("cpu", (2,))
chunked.CHUNK_BYTES = 5 * 4 * 128  # so that the ranks differ in their number of chunks
batches = [labelled(random_samples(lengths)) for lengths in ([3, 2], [12, 7, 9])]


def load():
    return AutoModelForCausalLM.from_pretrained(sys.argv[1], attn_implementation="eager").train()


def sharded(model, *more):
    for unit in (*model.model.layers, *more, model):
        fully_shard(unit, mesh=mesh)
    return model


def tensor_parallel(model):
    plan = {f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan["model.layers.*.self_attn.o_proj"] = RowwiseParallel()
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(model, mesh, plan)


WAYS = {
    "DDP": DistributedDataParallel,
    "FSDP2": sharded,
    "FSDP2 with units for head and backbone": lambda m: sharded(m, m.lm_head, m.model),
    "FSDP2 with norm and head as one unit": lambda m: sharded(m, [m.model.norm, m.lm_head]),
    "tensor parallelism": tensor_parallel,
}

stock = load()
for batch in batches:
    (stock(**batch).loss / 2).backward()
for name, wrap in WAYS.items():
    model = patch(load())
    wrapped = wrap(model)
    for _ in range(2):  # Hooks that a step leaves undone show in the next.
        model.zero_grad()
        own = batches if wrap is tensor_parallel else [batches[dist.get_rank()]]
        for batch in own:
            (wrapped(**batch).loss / len(own)).backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_same(
            ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad, theirs.grad
        )
    print(name, "agrees", flush=True)
