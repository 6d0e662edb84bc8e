"""The fused steps against their formulas under plain autograd, in float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import rotate_half

from hf_attn.layers import saved_tensors
from hf_attn.layers.elementwise import rms_norm, rotate, swiglu
from hf_attn.layers.linear import Adapter, Projection, project
from hf_attn.layers.saved_tensors import in_tiles, recomputed


def assert_same_results(ours, theirs, leaves):
    results = []
    for compute in (ours, theirs):
        torch.manual_seed(0)
        outs = compute()
        loss = sum(out.sin().sum() for out in outs)
        grads = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else []
        results.append([*outs, *grads])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_projections_and_trained_tensors(seed):
    rng, leaves = random.Random(seed), []

    def tensor(*shape):
        x = torch.randn(shape, dtype=torch.float64, requires_grad=rng.random() < 0.6)
        leaves.extend([x] if x.requires_grad else [])
        return x

    def projection():
        width, rank = rng.randint(1, 6), rng.randint(1, 3)
        weight, bias = tensor(width, 5), rng.choice([None, tensor(width)])
        adapter = Adapter(tensor(rank, 5), tensor(width, rank), 0.7, rng.choice([0, 0, 0.4]))
        if rng.random() < 0.3:
            return Projection(lambda x: F.linear(x, weight, bias), None, adapter)
        return Projection(weight, bias, rng.choice([None, adapter, adapter]))

    def formula(x, weight, bias, adapter):
        out = weight(x) if callable(weight) else F.linear(x, weight, bias)
        if adapter is None:
            return out
        return out + adapter.scale * F.dropout(x, adapter.dropout) @ adapter.down.T @ adapter.up.T

    x, projections = tensor(2, 3, 5), [projection() for _ in range(rng.randint(1, 3))]
    before = rng.choice([torch.tanh, lambda x: recomputed(torch.tanh, x)])
    assert_same_results(
        lambda: project(before(x), projections, torch.float64),
        lambda: [formula(x.tanh(), *each) for each in projections],
        leaves,
    )


def test_a_recomputed_input_is_not_kept_and_replays_its_random_draws():
    x, weight = (torch.randn(4, 5, dtype=torch.float64, requires_grad=True) for _ in range(2))
    kept = []

    def twice(dropped):
        return [project(dropped, [Projection(weight)], torch.float64)[0] for _ in range(2)]

    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        assert_same_results(
            lambda: twice(recomputed(F.dropout, x)),
            lambda: [F.dropout(x) @ weight.T] * 2,
            [x, weight],
        )
        kept.clear()
        twice(recomputed(F.dropout, x))
    assert {t.data_ptr() for t in kept if t.numel()} == {x.data_ptr(), weight.data_ptr()}


@pytest.mark.parametrize("trained", [False, True])
def test_swiglu_before_a_projection_that_may_need_it_again(trained):
    gate, up = (torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True) for _ in range(2))
    weight = torch.randn(5, 5, dtype=torch.float64, requires_grad=trained)
    assert_same_results(
        lambda: project(swiglu(gate, up), [Projection(weight)], torch.float64),
        lambda: [F.silu(gate) * up @ weight.T],
        [gate, up, weight] if trained else [gate, up],
    )


def test_the_norm_of_a_transposed_input_with_a_row_of_zeros():
    x = (torch.randn(2, 3, 4, 6, dtype=torch.float64) + 1).index_fill(1, torch.tensor(0), 0)
    weight = torch.randn(6, dtype=torch.float64, requires_grad=True)
    x = x.requires_grad_().transpose(1, 2)
    assert_same_results(
        lambda: [rms_norm(x, weight, 1e-3)],
        lambda: [x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * weight],
        [x, weight],
    )


def test_the_rotation_with_tables_whose_halves_differ():
    x = torch.randn(2, 3, 4, 6, dtype=torch.float64, requires_grad=True)
    cos, sin = torch.randn(2, 1, 3, 1, 6, dtype=torch.float64)
    assert_same_results(
        lambda: [rotate(x, cos, sin)], lambda: [x * cos + rotate_half(x) * sin], [x]
    )


@pytest.mark.parametrize("shape", [(1, 1), (1, 8), (1, 9), (3, 5), (6, 2)])
def test_tiles_of_any_size(shape, monkeypatch):
    monkeypatch.setattr(saved_tensors, "TILE_TOKENS", 4)
    layer = torch.nn.Linear(3, 2, dtype=torch.float64)
    x = torch.randn(*shape, 3, dtype=torch.float64, requires_grad=True)
    assert_same_results(lambda: [in_tiles(layer, x)], lambda: [layer(x)], [x, layer.weight])
