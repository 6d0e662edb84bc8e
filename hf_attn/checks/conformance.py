"""The one suite that every kernel goes through, and the references that it is held to.

The references are written out a sample at a time, and share no code with what they check.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_attn.attention import selection
from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.backends.common import Kernel
from hf_attn.attention.dispatch import AttentionContext, run_attention, select_attention_backend
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.errors import UnsupportedError

# A few units in the last place, as a share of the largest value.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
Numbers = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Case:
    lengths: tuple[int, ...] = (37, 5, 150, 64)
    kv_lengths: tuple[int, ...] | None = None
    config: AttentionConfig = field(default_factory=AttentionConfig)
    kv_heads: int = 2  # of 4
    head_dims: tuple[int, int] = (64, 64)
    sinks: bool = False
    backward: bool = True
    rows: bool = False  # one sample a row, padded on the left, and no SeqInfo
    parents: tuple[int, ...] | None = None  # makes the segments a tree: see `tree_seq_info`


def _cases() -> dict[str, Case]:
    configs = {
        "causal": AttentionConfig(),
        "bidirectional": AttentionConfig(causal=False),
        "window": AttentionConfig(sliding_window=4),
        "bidirectional window": AttentionConfig(causal=False, sliding_window=9),
        "chunks": AttentionConfig(chunk_size=16),
        "softcap and scale": AttentionConfig(softcap=1.5, scale=0.3),
    }
    shapes = {
        "packed": Case(),
        "empty and one-token segments": Case(lengths=(0, 1, 20, 0, 1, 11, 0)),
        "more keys": Case(lengths=(2, 1, 30, 0), kv_lengths=(5, 70, 41, 3)),
        "more queries": Case(lengths=(9, 4, 30), kv_lengths=(5, 0, 41)),
        "padded": Case(rows=True),
        "plain": Case(lengths=(40, 40), rows=True),
        "plain, more keys": Case(lengths=(3, 3), kv_lengths=(40, 40), rows=True),
    }
    cases = {
        f"{shape}, {name}": replace(case, config=config)
        for shape, case in shapes.items()
        for name, config in configs.items()
    }
    window = configs["window"]
    # A prompt with four answers, a fork within the first of them, and a stranger.
    tree = Case(lengths=(90, 5, 9, 1, 12, 7, 20), parents=(-1, 79, 79, 79, 79, 83, -1))
    return cases | {
        "tree": tree,
        "tree, window": replace(tree, config=AttentionConfig(sliding_window=87)),
        "tree, chunks": replace(tree, config=AttentionConfig(chunk_size=85)),
        "tree, softcap and sinks": replace(tree, config=configs["softcap and scale"], sinks=True),
        "tree, carried prompt": replace(
            tree, lengths=(0, *tree.lengths[1:]), kv_lengths=tree.lengths
        ),
        "no GQA": Case(kv_heads=4),
        "one KV head": Case(kv_heads=1),
        "smaller V heads": Case(head_dims=(64, 32)),
        "larger V heads": Case(head_dims=(32, 64)),
        "head size 128": Case(head_dims=(128, 128)),
        "head size 256, softcap": Case(head_dims=(256, 256), config=configs["softcap and scale"]),
        "one long sample among short ones": Case(lengths=(3, 200, *[2] * 30)),
        "sinks": Case(sinks=True, config=window),
        "sinks, more keys": Case(lengths=(2, 1, 30), kv_lengths=(5, 70, 41), sinks=True),
        "sinks, smaller V heads": Case(sinks=True, head_dims=(64, 32)),
        "sinks and softcap": Case(sinks=True, config=configs["softcap and scale"]),
        "plain, sinks": Case(lengths=(40, 40), rows=True, sinks=True),
        "sinks, decoding": Case(lengths=(1, 1), kv_lengths=(9, 70), sinks=True, backward=False),
        "sinks, inference": Case(sinks=True, backward=False),
        "decoding": Case(lengths=(1, 1, 1), kv_lengths=(9, 1, 70), config=window, backward=False),
    }


CASES = _cases()


def run_case(case: Case, backend: str, device: torch.device, dtype: torch.dtype) -> float | None:
    """The worst relative error of the output and the gradients. None if the backend declines."""
    generator = torch.Generator().manual_seed(0)
    kv_lengths, (dim, v_dim) = case.kv_lengths or case.lengths, case.head_dims
    queries, keys = sum(case.lengths), sum(kv_lengths)
    shapes = [(queries, 4, dim), (keys, case.kv_heads, dim), (keys, case.kv_heads, v_dim), (4,)]
    q, k, v, sinks = (
        torch.randn(shape, generator=generator).to(device, dtype).requires_grad_(case.backward)
        for shape in shapes
    )
    q_real, kv_real = (_places(n, case.rows, device) for n in (case.lengths, kv_lengths))
    seq_info = SeqInfo(case.lengths, kv_lengths, parents=case.parents).to(device)
    context = AttentionContext(
        seq_info=None if case.rows else seq_info,
        attention_mask=None if kv_real.all() else kv_real,
        sinks=sinks if case.sinks else None,
    )
    inputs = _spread(q, q_real), _spread(k, kv_real), _spread(v, kv_real)
    config = replace(case.config, backend=backend)
    try:
        select_attention_backend(*inputs, config=config, context=context)
    except UnsupportedError:
        return None
    out = run_attention(*inputs, config=config, context=context)[q_real]
    paths = _paths(kv_lengths, case.parents)
    seen = torch.tensor([key for path in paths for key in path], dtype=torch.long).to(device)
    expected = reference_attention(
        *(q, k[seen], v[seen], case.lengths, [len(path) for path in paths], config, context.sinks)
    )
    pairs = [(out, expected)]
    if case.backward:
        leaves = [q, k, v, sinks] if case.sinks else [q, k, v]
        grad = torch.randn(out.shape, generator=generator).to(device, dtype)
        wanted = torch.autograd.grad(expected, leaves, grad.cpu().double())
        pairs += zip(torch.autograd.grad(out, leaves, grad), wanted, strict=True)
    return max(relative_error(*pair) for pair in pairs)


@contextmanager
def only_kernel(backend: str, kernel: Kernel) -> Iterator[None]:
    """Make a backend use one kernel, to reach those that a better one would otherwise hide."""
    kernels = selection.BACKENDS[backend]
    selection.BACKENDS[backend] = (kernel,)
    selection.choose.cache_clear()
    try:
        yield
    finally:
        selection.BACKENDS[backend] = kernels
        selection.choose.cache_clear()


def _paths(kv_lengths: tuple[int, ...], parents: tuple[int, ...] | None) -> list[list[int]]:
    """All the keys of each segment's sample."""
    paths: list[list[int]] = []
    start = 0
    for length, parent in zip(kv_lengths, parents or [-1] * len(kv_lengths), strict=True):
        past = next((path[: path.index(parent) + 1] for path in paths if parent in path), [])
        paths.append([*past, *range(start, start + length)])
        start += length
    return paths


def _places(lengths: tuple[int, ...], rows: bool, device: torch.device) -> torch.Tensor:
    """[B, length]: where the real tokens go."""
    ends = torch.tensor(lengths if rows else [sum(lengths)])
    return (torch.arange(int(ends.max()), 0, -1) <= ends[:, None]).to(device)


def _spread(tokens: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """[B, H, length, D], with junk where there is padding."""
    rows = tokens.new_full((*real.shape, *tokens.shape[1:]), 7.0)
    return rows.index_put((real,), tokens).transpose(1, 2)


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Sequence[int],
    kv_lengths: Sequence[int],
    config: AttentionConfig,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention in float64, and so on the CPU, since Apple GPUs have none.

    q [T, H, D], k [S, Hkv, D] and v [S, Hkv, Dv] give [T, H, Dv].
    """
    group = q.shape[1] // k.shape[1]
    k, v = (x.cpu().double().repeat_interleave(group, dim=1) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if config.scale is None else config.scale
    outputs = []
    samples = q.cpu().double().split(lengths), k.split(kv_lengths), v.split(kv_lengths)
    for queries, keys, values in zip(*samples, strict=True):
        scores = torch.einsum("ihd,jhd->hij", queries, keys) * scale
        if config.softcap is not None:
            scores = config.softcap * (scores / config.softcap).tanh()
        i = torch.arange(len(keys) - len(queries), len(keys))[:, None]
        j = torch.arange(len(keys))
        weights = scores.exp()
        if config.causal:
            weights = weights * (j <= i)
        if config.sliding_window is not None:
            weights = weights * ((i - j).abs() < config.sliding_window)
        if config.chunk_size is not None:
            weights = weights * (i // config.chunk_size == j // config.chunk_size)
        total = weights.sum(dim=-1, keepdim=True)
        if sinks is not None:
            total = total + sinks.cpu().double().exp()[:, None, None]
        outputs.append(torch.einsum("hij,jhd->ihd", weights / (total + (total == 0)), values))
    return torch.cat(outputs)


def relative_error(result: Tensor, expected: Tensor) -> float:
    """The largest error, as a share of the largest expected value. NaN counts as infinite."""
    if not expected.numel():
        return 0.0
    result, expected = (x.detach().cpu().double() for x in (result, expected))
    error = (result - expected).abs()
    size = expected.abs().max().item()
    size = size if size > 1e-12 else 1.0  # Below that, 0 was expected.
    return error.nan_to_num(nan=torch.inf).max().item() / size


class GridPack(NamedTuple):
    """`GridInfo.from_shapes`' arguments, with nothing left to a default."""

    shapes: list[Numbers]
    window: list[Numbers]
    stride: list[Numbers]
    dilation: list[Numbers]
    causal: tuple[bool, ...]


def masked_sdpa(
    q: Tensor, k: Tensor, v: Tensor, masks: Sequence[Tensor], scale: float | None = None
) -> Tensor:
    """The reference for `neighborhood_attention`, in its layouts: one call for each sample."""
    samples = (x.split([len(mask) for mask in masks], dim=2) for x in (q, k, v))
    grouped = q.shape[1] > k.shape[1]
    outputs = [
        F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=grouped)
        for queries, keys, values, mask in zip(*samples, masks, strict=True)
    ]
    return torch.cat(outputs, dim=2).transpose(1, 2)


def dense_masks(pack: GridPack, device: torch.device) -> list[Tensor]:
    """For each sample, [tokens, tokens]: whether a query sees a key."""
    return [
        reduce(torch.kron, map(_axis_mask, *sample, pack.causal)).to(device)
        for sample in zip(*pack[:4], strict=True)
    ]


def _axis_mask(length: int, window: int, stride: int, dilation: int, causal: bool) -> Tensor:
    mask = torch.zeros(length, length, dtype=torch.bool)
    for offset in range(dilation):
        line = list(range(offset, length, dilation))
        for start in range(0, len(line), stride):
            sharing = line[start : start + stride]
            if causal:
                keys = line[: start + len(sharing)][-window:]
            else:
                middle = start + min(stride // 2, len(sharing) - 1)
                keys = line[max(0, middle - window // 2) :][:window]
                keys = keys if len(keys) == window else line[-window:]
            for query in sharing:
                mask[query, keys] = True
    return mask.tril() if causal else mask
