"""The CUDA path, as far as a CPU goes.

Flex attention's unfused form runs here, forward and backward, but it ignores the lists of blocks
that the fused kernel follows. So those are checked on their own.
"""

import math
from functools import cache, partial

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.utils.checkpoint import checkpoint

from hf_attn import GridInfo, neighborhood_attention
from hf_attn.attention.backends import flex
from hf_attn.attention.backends.flex import BLOCK
from hf_attn.checks.conformance import TOLERANCES, dense_masks
from hf_attn.grids import tiles
from tests.grids.test_grids import CPU, random_pack
from tools.gpu_check.kernel_checks import GRID_PACKS, worst_grid_error

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.fixture
def graphs(monkeypatch):
    """Sends the CPU down the CUDA path, and collects the graphs that it compiles."""
    seen = []

    def backend(graph, inputs):
        seen.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    real = torch.compile
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(tiles, "_has_flex", lambda device: True)
    monkeypatch.setattr(flex, "_compiled", cache(flex._compiled.__wrapped__))
    monkeypatch.setattr(torch, "compile", lambda f, **kw: real(f, **{"backend": backend, **kw}))
    torch._dynamo.reset()
    # The unfused form uses vmap, which fails inside an op while this check watches.
    with torch._functorch.config.patch(check_custom_op_aliasing=False):
        yield seen


def listed(counts, columns):
    table = torch.zeros(counts.shape[-1], counts.shape[-1], dtype=torch.bool)
    for row, count in enumerate(counts[0, 0]):
        assert len(set(columns[0, 0, row, :count].tolist())) == count
        table[row, columns[0, 0, row, :count]] = True
    return table


@pytest.mark.parametrize(
    "pack", [*GRID_PACKS.values(), *(random_pack(n, longest=(500, 26, 9)) for n in range(30))]
)
def test_the_rule_is_the_mask_and_the_lists_hold_just_the_blocks_that_it_touches(pack):
    tokens, slots, mask = tiles.plan_blocks(GridInfo.from_shapes(*pack).layout.grids, CPU)
    assert torch.equal(tokens[slots], torch.arange(len(slots)))
    every = torch.arange(len(tokens))
    rule = mask.mask_mod(0, 0, every[:, None], every)
    expected = torch.zeros_like(rule)
    expected[slots[:, None], slots] = torch.block_diag(*dense_masks(pack, CPU))
    assert torch.equal(rule, expected)
    touched = rule.view(-1, BLOCK, len(tokens) // BLOCK, BLOCK).any(dim=(1, 3))
    assert torch.equal(listed(mask.kv_num_blocks, mask.kv_indices), touched)
    assert torch.equal(listed(mask.q_num_blocks, mask.q_indices), touched.T)


def test_the_lists_stay_narrow_on_a_large_grid():
    mask = tiles.plan_blocks(GridInfo.from_shapes([(256, 512)], 7).layout.grids, CPU).block_mask
    assert mask.kv_num_blocks.max() == 9
    assert mask.kv_indices.shape == mask.q_indices.shape == (1, 1, 1024, 32)


@pytest.mark.parametrize(("name", "compiled"), [("clips", False), ("images", True)])
def test_outputs_and_gradients_equal_masked_sdpa(name, compiled, graphs):
    attend = partial(checkpoint, neighborhood_attention, use_reentrant=False)
    if compiled:
        attend = torch.compile(neighborhood_attention, fullgraph=True, backend="aot_eager")
    error = worst_grid_error(GRID_PACKS[name], attend, CPU, torch.float32, 16)
    assert error < TOLERANCES[torch.float32]
    assert graphs and all("flex_attention" in graph.code for graph in graphs)
    assert not flex._failures


def test_packs_of_a_similar_size_share_a_kernel_and_keep_their_own_windows(graphs, monkeypatch):
    for shapes, window in (([(24, 48)], 5), ([(16, 32), (32, 16), (4, 4)], 3)):
        q = torch.randn(1, 1, sum(map(math.prod, shapes)), 16)
        info = GridInfo.from_shapes(shapes, window)
        out = neighborhood_attention(q, q, q, info, 0.1)
        with monkeypatch.context() as tiled:
            tiled.setattr(tiles, "_has_flex", lambda device: False)
            torch.testing.assert_close(out, neighborhood_attention(q, q, q, info, 0.1))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("dim", "dtype", "backend"),
    [(8, torch.float32, "auto"), (16, torch.float64, "auto"), (16, torch.float32, "sdpa")],
)
def test_tiles_run_what_flex_cannot_or_may_not(dim, dtype, backend, graphs, monkeypatch):
    monkeypatch.setenv("HF_ATTN_BACKEND", backend)
    assert worst_grid_error(GRID_PACKS["clips"], neighborhood_attention, CPU, dtype, dim) < 2e-5
    assert not graphs


def test_tiles_take_over_with_a_warning_if_flex_fails_to_compile(graphs, monkeypatch):
    def fail(graph, inputs):
        raise OSError("no C compiler")

    monkeypatch.setattr(flex, "_failures", [])
    monkeypatch.setattr(flex, "_compiled", lambda: torch.compile(flex._kernel, backend=fail))
    with pytest.warns(UserWarning, match="(?s)runs on sdpa.*no C compiler"):
        error = worst_grid_error(
            GRID_PACKS["clips"], neighborhood_attention, CPU, torch.float32, 16
        )
    assert error < TOLERANCES[torch.float32]
