"""Benchmarks of single operators, forward and backward: attention, grids and the loss."""

import math
import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.backends.common import repeat_heads, varlen_arguments
from hf_attn.attention.dispatch import AttentionContext, run_attention, select_attention_backend
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.bench.measure import Table, Work, add_memory, race
from hf_attn.bench.setup import Setup
from hf_attn.checks.conformance import (
    TOLERANCES,
    GridPack,
    dense_masks,
    masked_sdpa,
    relative_error,
)
from hf_attn.grids import tiles
from hf_attn.grids.info import GridInfo
from hf_attn.grids.neighborhood import neighborhood_attention
from hf_attn.loss.chunked import Logits, summed_loss

HEADS, KV_HEADS, HEAD_DIM = 9, 3, 64  # SmolLM2-135M's
Steps = dict[str, Callable[[], object]]

WINDOW, GRID_HEADS = 7, 8
Shapes = list[tuple[int, ...]]
GRIDS: Shapes = [(64, 64), (48, 80), (32, 32)]
# Ten times the tokens in as many grids. Thirty small grids would hide a cost quadratic in one.
LARGER_GRIDS: Shapes = [(160, 256), (160, 240), (80, 128)]

LOSSES = ("stock", "hf_attn, frozen head", "hf_attn, trained head", "hf_attn, any head")
TARGETS, VOCABULARY, WIDTH = 8192, 151936, 896  # Qwen2.5-0.5B's head


def bench_attention(setup: Setup) -> Iterator[Table]:
    """Attention over packs, against SDPA with transformers' stock mask."""
    rng, tokens = random.Random(0), setup.scaled(4096 if setup.device.type == "cpu" else 16384)
    short = [rng.randint(4, 24) for _ in range(tokens)]
    # Many packs, since one's time depends on whether it drew the longest sample.
    given = _fill_packs([len(row["labels"]) for row in setup.rows], tokens)[
        : 32 if setup.data else 4
    ]
    workloads = {
        setup.data or "generated chats": given,
        "4 to 24 tokens": _fill_packs(short, tokens)[:1],
    }
    for title, packs in workloads.items():
        steps = [_attention_steps(lengths, setup.device, setup.dtype) for lengths in packs]
        yield race(
            f"attention, {title}: {sum(map(len, packs))} samples in {len(packs)} x {tokens:,}",
            {name: partial(_run_all, steps, name) for name in steps[0]},
            setup.rounds * (1 if setup.device.type == "cpu" else 5),
        )


def _fill_packs(lengths: list[int], tokens: int) -> list[list[int]]:
    packs: list[list[int]] = [[]]
    for length in lengths:
        if packs[-1] and sum(packs[-1]) + length > tokens:
            packs.append([])
        packs[-1].append(length)
    return packs


def _run_all(steps: list[Steps], name: str) -> None:
    for contenders in steps:
        contenders[name]()


def _attention_steps(lengths: list[int], device: torch.device, dtype: torch.dtype) -> Steps:
    """Each contender's forward and backward on one pack, checked to give the same results."""
    tokens = sum(lengths)
    q, k, v = (
        torch.randn(1, tokens, heads, HEAD_DIM, device=device, dtype=dtype)
        .transpose(1, 2)
        .requires_grad_()
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    grad = torch.randn(1, tokens, HEADS, HEAD_DIM, device=device, dtype=dtype)
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(device)
    mask = (sample[:, None] == sample).tril()[None, None]
    context = AttentionContext(seq_info=(seq_info := SeqInfo.from_lengths(lengths).to(device)))

    def stock() -> Tensor:  # With a mask, transformers repeats K and V.
        keys, values = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (k, v))
        return F.scaled_dot_product_attention(q, keys, values, mask).transpose(1, 2)

    def step(forward: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        return (out := forward()), *torch.autograd.grad(out, (q, k, v), grad)

    backend = select_attention_backend(q, k, v, context=context)
    forwards: dict[str, Callable[[], Tensor]] = {
        "SDPA, stock mask": stock,
        f"hf_attn ({backend})": partial(run_attention, q, k, v, context=context),
    }
    rivals = direct_gpu_kernels(q, k, v, seq_info, sample) if device.type == "cuda" else {}
    expected = step(stock)
    for name, forward in (forwards | rivals).items():
        try:
            error = max(map(relative_error, step(forward), expected))
        except (RuntimeError, TypeError, ImportError) as failure:
            if name not in rivals:
                raise
            print(f"{name} does not run here: {str(failure).splitlines()[0]}")
            continue
        if error > 2 * TOLERANCES[dtype]:
            raise SystemExit(f"{name} differs from SDPA by {error:.1e}")
        forwards[name] = forward
    return {name: partial(step, forward) for name, forward in forwards.items()}


def direct_gpu_kernels(
    q: Tensor, k: Tensor, v: Tensor, seq_info: SeqInfo, sample: Tensor
) -> dict[str, Callable[[], Tensor]]:
    """GPU kernels called directly, to show our overhead and whether another kernel would win.

    Each runs causal attention on q, k and v [1, H, T, D]. `sample` numbers each token's sample.
    """
    bounds = varlen_arguments(seq_info)

    def tokens() -> list[Tensor]:
        return [x.squeeze(0).transpose(0, 1) for x in (q, k, v)]

    def torch_flash() -> Any:
        attend = torch.ops.aten._flash_attention_forward
        return attend(*tokens(), *bounds, 0.0, True, False)[0][None]

    def flash_attn() -> Any:
        attend = import_module("flash_attn").flash_attn_varlen_func
        return attend(*tokens(), *bounds, causal=True)[None]

    def cudnn() -> Any:
        inputs = (repeat_heads(x[None], q.shape[1]).squeeze(0) for x in tokens())
        attend = torch.ops.aten._cudnn_attention_forward
        return attend(*inputs, None, *bounds, True, 0.0, True, False)[0][None]

    @cache
    def flex_setup() -> tuple[Any, BlockMask]:
        def seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (sample[query] == sample[key]) & (key <= query)

        mask = create_block_mask(seen, None, None, len(sample), len(sample), device=q.device)
        return torch.compile(flex_attention, dynamic=False), mask

    def flex() -> Any:
        attend, mask = flex_setup()
        return attend(q, k, v, block_mask=mask, enable_gqa=True).transpose(1, 2)

    return {
        "torch flash, direct": torch_flash,
        "flash-attn 2, direct": flash_attn,
        "cuDNN varlen": cudnn,
        "flex attention": flex,
    }


def bench_grids(setup: Setup) -> Iterator[Table]:
    """Local windows on a pack of three grids, against masked SDPA on each."""
    contenders = _grid_contenders(setup)
    expected, *others = (step() for step in contenders.values())
    for name, results in zip(list(contenders)[1:], others, strict=True):
        error = max(relative_error(*pair) for pair in zip(results, expected, strict=True))
        if not error < 2 * TOLERANCES[expected[0].dtype]:  # Both sides round.
            raise SystemExit(f"{name} differs from masked SDPA by {error:.1e}")
    title = f"window {WINDOW}x{WINDOW}, {GRID_HEADS} heads of {HEAD_DIM}"
    yield race(f"grids {GRIDS}, {title}", contenders, 2 * setup.rounds)
    sizes = {
        f"{_grid_tokens(x):,} tokens": partial(_prepare_grids, x, setup)
        for x in (GRIDS, LARGER_GRIDS)
    }
    if setup.memory:
        yield add_memory(Table(f"hf_attn on grids, {title}"), sizes, setup.device)


def _grid_contenders(setup: Setup) -> dict[str, Callable[[], list[Tensor]]]:
    q, k, v, _ = inputs = _grid_inputs(GRIDS, setup)
    ones, window = [(1, 1)] * len(GRIDS), [(WINDOW,) * 2] * len(GRIDS)
    pack = GridPack(GRIDS, list(window), list(ones), list(ones), (False, False))
    info = GridInfo.from_shapes(*pack)
    # Additive and built beforehand, which is SDPA's best case.
    masks = [torch.where(x, 0.0, -torch.inf).to(q.dtype) for x in dense_masks(pack, q.device)]
    ways: dict[str, Callable[[], Tensor]] = {
        "masked SDPA, each sample": lambda: masked_sdpa(q, k, v, masks),
        "hf_attn": lambda: neighborhood_attention(q, k, v, info),
        "hf_attn, with a new GridInfo": lambda: neighborhood_attention(
            q, k, v, GridInfo.from_shapes(*pack)
        ),
    }
    if tiles.flex_supports(q, v):  # to show whether it is the right choice
        groups, config = (
            tiles.plan_groups(info.layout.grids, q.device),
            AttentionConfig(causal=False),
        )
        ways["hf_attn's SDPA tiles"] = lambda: tiles.attend_on_sdpa(
            q[0].transpose(0, 1), k[0].transpose(0, 1), v[0].transpose(0, 1), groups, config
        )[None]
    return {name: partial(_grid_step, way, inputs) for name, way in ways.items()}


def _prepare_grids(shapes: Shapes, setup: Setup) -> Callable[[], object]:
    q, k, v, _ = inputs = _grid_inputs(shapes, setup)
    info = GridInfo.from_shapes(shapes, WINDOW)
    return partial(_grid_step, partial(neighborhood_attention, q, k, v, info), inputs)


def _grid_step(forward: Callable[[], Tensor], inputs: list[Tensor]) -> list[Tensor]:
    out = forward()
    return [out, *torch.autograd.grad(out, inputs[:3], inputs[3].transpose(1, 2))]


def _grid_inputs(shapes: Shapes, setup: Setup) -> list[Tensor]:
    """q, k, v and the output's gradient, token-major as a linear layer leaves them."""
    size = (1, _grid_tokens(shapes), GRID_HEADS, HEAD_DIM)
    return [
        torch.randn(size, dtype=setup.dtype, device=setup.device)
        .transpose(1, 2)
        .requires_grad_(n < 3)
        for n in range(4)
    ]


def _grid_tokens(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def bench_loss(setup: Setup) -> Iterator[Table]:
    """The chunked loss's memory against that of transformers' own, on one head."""
    sizes = [setup.scaled(size) for size in (TARGETS, VOCABULARY, WIDTH)]
    table = Table("the loss of {:,} targets, vocabulary {:,}, width {}".format(*sizes))
    contenders = {way: partial(_prepare_loss, way, setup.device, *sizes) for way in LOSSES}
    yield add_memory(table, contenders, setup.device)


def _prepare_loss(way: str, device: torch.device, count: int, vocabulary: int, width: int) -> Work:
    with device:
        linear = nn.Linear(width, vocabulary, bias=False).requires_grad_("trained" in way)
        hidden = torch.randn(count, width, requires_grad=True)
        targets = torch.randint(vocabulary, (count,))
    head = nn.Sequential(linear) if "any" in way else linear

    def work() -> None:
        if way == "stock":
            ForCausalLMLoss(head(hidden), targets, vocabulary, shift_labels=targets).backward()
        else:
            (summed_loss(head, hidden, targets, Logits(vocabulary=vocabulary)) / count).backward()

    return work
