"""The benchmark of LoRA on a mixture's experts, against peft's own way."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from hf_attn.bench.measure import Table, race
from hf_attn.bench.setup import LOSS_TOLERANCES, Setup
from hf_attn.checks.conformance import relative_error
from hf_attn.errors import InputError
from hf_attn.patches import experts

EXPERTS, WIDTH, EXPERT_WIDTH, CHOSEN, RANK = 64, 1024, 384, 8, 16
TOKENS = (512, 2048)
FROZEN = "frozen experts, no adapter"


def bench_experts(setup: Setup) -> Iterator[Table]:
    """One layer's router and experts, forward and backward."""
    width, inner = (8 * setup.scaled(size // 8) for size in (WIDTH, EXPERT_WIDTH))
    frozen = _block(setup, width, inner)
    blocks = {"peft": _with_lora(frozen), "hf_attn": _with_lora(frozen), FROZEN: frozen}
    experts.rewrite(blocks["hf_attn"])
    for tokens in map(setup.scaled, TOKENS):
        x = torch.randn(1, tokens, width, dtype=setup.dtype, device=setup.device).requires_grad_()
        error = relative_error(*(_step(blocks[name], x) for name in ("hf_attn", "peft")))
        if not error < LOSS_TOLERANCES[setup.dtype]:
            raise InputError(f"hf_attn's gradient differs from peft's by {error:.1e}")
        title = (
            f"{EXPERTS} experts of {width} x {inner}, top {CHOSEN}, rank {RANK}, {tokens} tokens"
        )
        table = race(
            title, {name: partial(_step, x=x, block=b) for name, b in blocks.items()}, setup.rounds
        )
        kept = {name: _kept_bytes(block, x) for name, block in blocks.items()}
        for name, row in table.rows.items():
            row["time / frozen"] = row["seconds"] / table.rows[FROZEN]["seconds"]
            row |= {"kept MiB": kept[name] / 2**20, "kept / frozen": kept[name] / kept[FROZEN]}
        yield table


def _block(setup: Setup, width: int, inner: int) -> nn.Module:
    sizes: Any = {"hidden_size": width, "moe_intermediate_size": inner, "num_experts": EXPERTS}
    config = Qwen3MoeConfig(**sizes, num_experts_per_tok=CHOSEN)
    config._experts_implementation = "grouped_mm"
    block = Qwen3MoeSparseMoeBlock(config).to(setup.device, setup.dtype).requires_grad_(False)
    for weight in block.parameters():
        weight.normal_(std=width**-0.5)
    return block


def _with_lora(block: nn.Module) -> nn.Module:
    """A copy that shares the frozen weights. Every call makes the same adapter."""
    torch.manual_seed(0)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    lora = LoraConfig(r=RANK, target_modules=[], target_parameters=stacks, init_lora_weights=False)
    return inject_adapter_in_model(lora, deepcopy(block, {id(x): x for x in block.parameters()}))


def _step(block: nn.Module, x: Tensor) -> Tensor:
    """Returns the input's gradient."""
    trained = [weight for weight in block.parameters() if weight.requires_grad]
    return torch.autograd.grad(block(x), [x, *trained], x.detach())[0]


def _kept_bytes(block: nn.Module, x: Tensor) -> int:
    """Of all that a forward saves for backward, other than the weights."""
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
        block(x)
    sizes = {kept.untyped_storage().data_ptr(): kept.untyped_storage().nbytes() for kept in saved}
    weights = {weight.untyped_storage().data_ptr() for weight in block.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)
