"""Benchmarks of single operators, forward and backward: attention, grids, experts, the loss."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from hf_attn.attention.dispatch import AttentionContext, run_attention
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.bench.measure import Table, Work, add_memory, race, require_agreement
from hf_attn.bench.setup import Setup, lengths_of
from hf_attn.checks.conformance import (
    TOLERANCES,
    GridPack,
    dense_masks,
    masked_sdpa,
    relative_error,
)
from hf_attn.grids.info import GridInfo
from hf_attn.grids.neighborhood import neighborhood_attention
from hf_attn.loss.chunked import Logits, summed_loss
from hf_attn.patches import experts

HEADS, KV_HEADS, HEAD_DIM = 9, 3, 64  # SmolLM2-135M's
Step = Callable[[], Sequence[Tensor]]  # a forward and a backward, which give their results

WINDOW, GRID_HEADS = 7, 8
Shapes = list[tuple[int, ...]]
GRIDS: Shapes = [(64, 64), (48, 80), (32, 32)]
# Ten times the tokens in as many grids. Thirty small grids would hide a cost quadratic in one.
LARGER_GRIDS: Shapes = [(160, 256), (160, 240), (80, 128)]

EXPERT_STACKS = ["experts.gate_up_proj", "experts.down_proj"]
FROZEN = "frozen experts, no adapter"

LOSSES = ("stock", "hf_attn, frozen head", "hf_attn, trained head")
TARGETS, VOCABULARY, WIDTH = 8192, 151936, 896  # Qwen2.5-0.5B's head


def bench_attention(setup: Setup) -> Iterator[Table]:
    """Attention over packs, against SDPA with transformers' stock mask."""
    tokens = setup.scaled(4096 if setup.device.type == "cpu" else 16384)
    rng = random.Random(0)
    # Several packs, since one's time depends on whether it drew the longest sample.
    workloads = {
        setup.source: (lengths_of(setup.rows), 32 if setup.data else 4),
        "4 to 24 tokens": ([rng.randint(4, 24) for _ in range(tokens)], 1),
    }
    for name, (lengths, count) in workloads.items():
        packs = _fill_packs(lengths, tokens)[:count]
        stock, ours = zip(*(_attention_steps(pack, setup) for pack in packs), strict=True)
        title = f"attention, {name}: {sum(map(len, packs))} samples in {len(packs)} x {tokens:,}"
        yield _race_steps(title, {"SDPA, stock mask": stock, "hf_attn": ours}, setup)


def _fill_packs(lengths: list[int], tokens: int) -> list[list[int]]:
    packs: list[list[int]] = [[]]
    for length in lengths:
        if packs[-1] and sum(packs[-1]) + length > tokens:
            packs.append([])
        packs[-1].append(length)
    return packs


def _attention_steps(lengths: list[int], setup: Setup) -> tuple[Step, Step]:
    """Stock SDPA's, and ours."""
    inputs = _attention_inputs(sum(lengths), HEADS, KV_HEADS, setup)
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(setup.device)
    mask = (sample[:, None] == sample).tril()[None, None]
    context = AttentionContext(seq_info=SeqInfo.from_lengths(lengths).to(setup.device))

    def stock(q: Tensor, k: Tensor, v: Tensor) -> Tensor:  # With a mask, transformers repeats them.
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)

    ours = partial(run_attention, context=context)
    return partial(_attention_step, stock, inputs), partial(_attention_step, ours, inputs)


def _attention_inputs(tokens: int, heads: int, kv_heads: int, setup: Setup) -> list[Tensor]:
    """q, k and v, token-major as a linear layer leaves them."""
    draw = partial(torch.randn, dtype=setup.dtype, device=setup.device, requires_grad=True)
    return [draw(1, tokens, x, HEAD_DIM).transpose(1, 2) for x in (heads, kv_heads, kv_heads)]


def _attention_step(attend: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    out = attend(*inputs)
    return [out, *torch.autograd.grad(out, inputs, out.detach())]


def _race_steps(title: str, contenders: Mapping[str, Sequence[Step]], setup: Setup) -> Table:
    """Time each contender's steps. The warm-up shows that the second agrees with the first."""
    for theirs, ours, *others in zip(*contenders.values(), strict=True):
        error = max(map(relative_error, ours(), theirs()))
        require_agreement("hf_attn's result", error, 2 * TOLERANCES[setup.dtype])  # Both round.
        _run_all(others)
    works = {name: partial(_run_all, steps) for name, steps in contenders.items()}
    return race(title, works, setup.rounds * (1 if setup.device.type == "cpu" else 5), warm=True)


def _run_all(steps: Sequence[Step]) -> None:
    for step in steps:
        step()


def bench_grids(setup: Setup) -> Iterator[Table]:
    """Local windows on a pack of three grids, against masked SDPA on each."""
    ones, window = [(1, 1)] * len(GRIDS), [(WINDOW,) * 2] * len(GRIDS)
    pack = GridPack(GRIDS, list(window), list(ones), list(ones), (False, False))
    # Additive and built beforehand, which is SDPA's best case.
    masks = [torch.where(x, 0, -torch.inf).to(setup.dtype) for x in dense_masks(pack, setup.device)]
    ours = _prepare_grids(GRIDS, setup)
    stock = _prepare_grids(GRIDS, setup, lambda q, k, v, _: masked_sdpa(q, k, v, masks))
    title = f"grids {GRIDS}, window {WINDOW}x{WINDOW}, {GRID_HEADS} heads of {HEAD_DIM}"
    table = _race_steps(title, {"masked SDPA, each sample": [stock], "hf_attn": [ours]}, setup)
    sizes = {"hf_attn": GRIDS, "hf_attn, 10 times the tokens": LARGER_GRIDS}
    prepared = {name: partial(_prepare_grids, shapes, setup) for name, shapes in sizes.items()}
    yield add_memory(table, prepared, setup.device) if setup.memory else table


def _prepare_grids(
    shapes: Shapes, setup: Setup, attend: Callable[..., Tensor] = neighborhood_attention
) -> Step:
    torch.manual_seed(0)
    inputs = _attention_inputs(sum(map(math.prod, shapes)), GRID_HEADS, GRID_HEADS, setup)
    info = GridInfo.from_shapes(shapes, WINDOW)
    return partial(_attention_step, lambda q, k, v: attend(q, k, v, info), inputs)


def mixture_sizes(setup: Setup) -> dict[str, Any]:
    widths = {"hidden_size": 16 * setup.scaled(64), "moe_intermediate_size": 16 * setup.scaled(24)}
    return {"num_experts": 64, "num_experts_per_tok": 8, **widths}


def bench_expert_layer(setup: Setup) -> Iterator[Table]:
    """One layer's router and experts with LoRA, against peft's own way."""
    from peft import LoraConfig, inject_adapter_in_model

    config = Qwen3MoeConfig(**mixture_sizes(setup))
    config._experts_implementation, width = "grouped_mm", config.hidden_size
    frozen = Qwen3MoeSparseMoeBlock(config).to(setup.device, setup.dtype).requires_grad_(False)
    for weight in frozen.parameters():
        weight.normal_(std=width**-0.5)
    shared = {id(weight): weight for weight in frozen.parameters()}
    lora = LoraConfig(
        r=16, target_modules=[], target_parameters=EXPERT_STACKS, init_lora_weights=False
    )
    blocks: dict[str, nn.Module] = {}
    for name in ("peft", "hf_attn"):
        torch.manual_seed(0)
        blocks[name] = inject_adapter_in_model(lora, deepcopy(frozen, dict(shared)))
    experts.rewrite(blocks["hf_attn"])
    blocks[FROZEN] = frozen
    for tokens in map(setup.scaled, (512, 2048)):
        x = torch.randn(1, tokens, width, dtype=setup.dtype, device=setup.device).requires_grad_()
        title = f"{config.num_experts} experts of {width} x {config.moe_intermediate_size}"
        title += f", top {config.num_experts_per_tok}, rank {lora.r}: {tokens} tokens"
        steps = {name: [partial(_expert_step, block, x)] for name, block in blocks.items()}
        table = _race_steps(title, steps, setup)
        kept = {name: _kept_bytes(block, x) for name, block in blocks.items()}
        for name, row in table.rows.items():
            row["time / frozen"] = row["seconds"] / table.rows[FROZEN]["seconds"]
            row |= {"kept MiB": kept[name] / 2**20, "kept / frozen": kept[name] / kept[FROZEN]}
        yield table


def _expert_step(block: nn.Module, x: Tensor) -> Sequence[Tensor]:
    trained = [weight for weight in block.parameters() if weight.requires_grad]
    return torch.autograd.grad(block(x), [x, *trained], x.detach())


def _kept_bytes(block: nn.Module, x: Tensor) -> int:
    """Of all that a forward saves for backward, other than the weights."""
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
        block(x)
    sizes = {kept.untyped_storage().data_ptr(): kept.untyped_storage().nbytes() for kept in saved}
    weights = {weight.untyped_storage().data_ptr() for weight in block.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def bench_loss(setup: Setup) -> Iterator[Table]:
    """The chunked loss's memory against that of transformers' own, on one head."""
    sizes = [setup.scaled(size) for size in (TARGETS, VOCABULARY, WIDTH)]
    table = Table("the loss of {:,} targets, vocabulary {:,}, width {}".format(*sizes))
    contenders = {way: partial(_prepare_loss, way, setup.device, *sizes) for way in LOSSES}
    yield add_memory(table, contenders, setup.device)


def _prepare_loss(way: str, device: torch.device, count: int, vocabulary: int, width: int) -> Work:
    with device:
        head = nn.Linear(width, vocabulary, bias=False).requires_grad_("trained" in way)
        hidden = torch.randn(count, width, requires_grad=True)
        targets = torch.randint(vocabulary, (count,))

    def work() -> None:
        if way == "stock":
            ForCausalLMLoss(head(hidden), targets, vocabulary, shift_labels=targets).backward()
        else:
            (summed_loss(head, hidden, targets, Logits(vocabulary=vocabulary)) / count).backward()

    return work
