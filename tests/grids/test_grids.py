"""Packed grids with local windows, against real NATTEN and against masked SDPA on each sample."""

import math
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from hf_attn import GridInfo, neighborhood_attention
from hf_attn.checks.conformance import GridPack, dense_masks, masked_sdpa
from hf_attn.grids import neighborhood, tiles
from hf_attn.grids.info import Axis
from tests.helpers import assert_same, tensor_sizes
from tests.stand_ins import SIDE
from tools.gpu_check import kernel_checks as checks
from tools.gpu_check.kernel_checks import GRID_PACKS

CPU = torch.device("cpu")


def random_pack(seed, smallest=1, longest=(70, 20, 9)):
    rng = random.Random(seed)
    rank = 1 + seed % 3

    def axis():
        length = rng.randint(smallest, longest[rank - 1])
        dilation = rng.randint(1, min(3, length // smallest))
        window = rng.choice([rng.randint(smallest, length // dilation)] * 3 + [length // dilation])
        return length, window, rng.choice([1, rng.randint(1, window)]), dilation

    samples = [zip(*(axis() for _ in range(rank)), strict=True) for _ in range(rng.randint(1, 4))]
    causal = tuple(rng.random() < 0.3 for _ in range(rank))
    return GridPack(*map(list, zip(*samples, strict=True)), causal)


def tensors(pack, kv_heads=2, v_dim=8, dtype=torch.float32):
    tokens = sum(map(math.prod, pack.shapes))
    sizes = (4, 8), (kv_heads, 8), (kv_heads, v_dim)
    return [torch.randn(1, h, tokens, d, dtype=dtype, requires_grad=True) for h, d in sizes]


def assert_matches(out, inputs, pack, scale=None, tolerance=2e-5):
    expected = masked_sdpa(*(x.double() for x in inputs), dense_masks(pack, CPU), scale)
    grad = torch.randn_like(out)
    ours, theirs = ((x, *torch.autograd.grad(x, inputs, grad.to(x.dtype))) for x in (out, expected))
    for pair in zip(ours, theirs, strict=True):
        assert_same(*pair, tolerance)


@pytest.fixture
def natten(monkeypatch):
    assert SIDE.is_dir(), "run the tests with `make test`, which installs NATTEN"
    monkeypatch.syspath_prepend(SIDE / "natten")
    # On the CPU it runs on flex attention, whose tracing would take most of the time.
    monkeypatch.setattr(
        "torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True
    )
    import natten

    # Its short cut for a whole causal sequence has no CPU kernel.
    monkeypatch.setattr(natten.functional, "is_self_attention", lambda *_, **__: False)
    return natten


@pytest.mark.filterwarnings("ignore:return_lse is deprecated")
@pytest.mark.parametrize("pack", [*GRID_PACKS.values(), *(random_pack(n, 2) for n in range(24))])
def test_a_pack_equals_natten_on_each_sample(pack, natten):
    q, k, v = (x.detach() for x in tensors(pack))
    run, expected = getattr(natten, f"na{len(pack.causal)}d"), []
    samples = (x.split(list(map(math.prod, pack.shapes)), dim=2) for x in (q, k, v))
    for shape, window, stride, dilation, *sample in zip(*pack[:4], *samples, strict=True):
        grids = (x.transpose(1, 2).unflatten(1, shape).contiguous() for x in sample)
        expected.append(run(*grids, window, stride, dilation, pack.causal).flatten(1, -3))
    out = neighborhood_attention(q, k, v, GridInfo.from_shapes(*pack))
    assert_same(out, torch.cat(expected, dim=1), 2e-5)


@pytest.mark.parametrize("seed", range(60))
def test_outputs_and_gradients_equal_masked_sdpa(seed, monkeypatch):
    rng, pack = random.Random(seed), random_pack(seed)
    monkeypatch.setattr(tiles, "CPU_BATCH", rng.choice([2**12, 2**20]))
    inputs = tensors(pack, rng.choice([1, 2, 4]), rng.choice([4, 8, 12]), torch.float64)
    scale = rng.choice([None, 0.7])
    out = neighborhood_attention(*inputs, GridInfo.from_shapes(*pack), scale)
    assert_matches(out, inputs, pack, scale, 1e-12)


def test_the_gpu_check_passes_and_can_fail(monkeypatch):
    checks.grids_match_the_reference(CPU)
    monkeypatch.setattr(neighborhood, "_kind", lambda grid: "whole")
    with pytest.raises(AssertionError, match="wrong on sequences"):
        checks.grids_match_the_reference(CPU)


@pytest.mark.parametrize(
    ("shapes", "settings", "expected"),
    [
        ([(4, 5), (2, 3)], {}, [(False, (20, 6))]),
        ([(4, 5), (6, 3), (2, 3)], {"window": [(-1, 5), (3, 3), None]}, [(False, (20, 6))]),
        ([(9,), (4,)], {"causal": True}, [(True, (9, 4))]),
        (
            [(1, 4, 5), (2, 2, 2), (6, 1, 1)],
            {"causal": (True, False, False)},
            [(False, (20,)), (True, (6,))],
        ),
        ([(4, 5)], {"causal": True}, []),
    ],
)
def test_whole_grid_windows_take_the_varlen_path(shapes, settings, expected, monkeypatch):
    seen, run = [], neighborhood.run_attention

    def spy(*inputs, config, context):
        seen.append((config.causal, context.seq_info.lengths))
        return run(*inputs, config=config, context=context)

    monkeypatch.setattr(neighborhood, "run_attention", spy)
    info = GridInfo.from_shapes(shapes, **settings)
    neighborhood_attention(*[torch.randn(1, 1, sum(map(math.prod, shapes)), 8)] * 3, info)
    assert seen == expected


def test_grids_run_over_the_rows_of_a_batch():
    pack = GridPack([(4, 6), (6, 4)], [(3, 3)] * 2, [(1, 1)] * 2, [(1, 1)] * 2, (False, False))
    inputs = tensors(pack)
    rows = (torch.cat(x.chunk(2, dim=2)) for x in inputs)
    out = neighborhood_attention(*rows, GridInfo.from_shapes(*pack))
    assert out.shape == (2, 24, 4, 8)
    assert_matches(out.flatten(0, 1)[None], inputs, pack)


def test_one_plan_serves_inference_later_layers_and_checkpointed_backward(monkeypatch):
    pack, plans, plan = GRID_PACKS["images"], [], tiles.plan_groups
    monkeypatch.setattr(tiles, "plan_groups", lambda *args: plans.append(args) or plan(*args))
    inputs, info = tensors(pack), pickle.loads(pickle.dumps(GridInfo.from_shapes(*pack)))
    with torch.inference_mode():
        neighborhood_attention(*inputs, info)
    out = checkpoint(neighborhood_attention, *inputs, info, use_reentrant=False)
    assert_matches(out, inputs, pack)
    assert len(plans) == 1


def test_autocast_chooses_the_dtype():
    inputs = tensors(pack := GRID_PACKS["images"])
    with torch.autocast("cpu", torch.bfloat16):
        out = neighborhood_attention(*inputs, GridInfo.from_shapes(*pack))
    assert out.dtype == torch.bfloat16
    assert_matches(out, inputs, pack, tolerance=3e-2)


def test_a_sample_of_nans_leaves_the_others_alone():
    inputs, info = tensors(GRID_PACKS["images"]), GridInfo.from_shapes(*GRID_PACKS["images"])
    spoiled = [x.index_fill(2, torch.arange(21 * 35), torch.nan) for x in inputs]
    ours, clean = (neighborhood_attention(*x, info)[:, 21 * 35 :] for x in (spoiled, inputs))
    assert torch.equal(ours, clean)


def test_new_packs_reuse_one_compiled_graph():
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(neighborhood_attention, fullgraph=True, backend=counter)
    for shapes, window in (([(6, 8), (4, 6)], (3, 3)), ([(4, 4), (8, 5), (4, 4)], (4, 4))):
        ones = [(1, 1)] * len(shapes)
        inputs = tensors(
            pack := GridPack(shapes, [window] * len(shapes), ones, ones, (False, False))
        )
        assert_matches(compiled(*inputs, GridInfo.from_shapes(*pack), 0.5), inputs, pack, 0.5)
    assert counter.frame_count == 1
    with pytest.raises(ValueError, match="holds 18 tokens"):
        compiled(*inputs, GridInfo.from_shapes([(3, 3), (3, 3)], 2), 0.5)


@pytest.mark.parametrize(
    ("small", "large", "window"),
    [((500,), (4000,), 9), ((24, 32), (96, 64), 7), ((6, 8, 8), (12, 16, 16), 3)],
)
def test_work_and_memory_grow_with_the_tokens(small, large, window):
    def elements(shape):
        q = torch.randn(1, 1, math.prod(shape), 8, requires_grad=True)
        with tensor_sizes() as sizes:
            neighborhood_attention(q, q, q, GridInfo.from_shapes([shape], window)).sum().backward()
        return sum(sizes)

    assert elements(large) < 8 * 1.5 * elements(small)  # 8 times the tokens; quadratic would be 64


def test_planning_a_wide_window_lists_no_keys_for_each_query():
    info = GridInfo.from_shapes([(20_000,)], 4096)
    tracemalloc.start()
    tiles.plan_groups(info.layout.grids, CPU)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 4096 / 4  # bytes, where such a list would take 8 an entry


def test_settings_have_several_spellings():
    shapes = [(6, 8), (4, 5)]
    expected = GridInfo.from_shapes(shapes, [(3, 8), (3, 5)], (2, 2), (1, 1), (True, True))
    for arguments in (
        (shapes, (3, -1), 2, None, True),
        (torch.tensor(shapes), (3, None), [2, (2, 2)], [None, None], [True, True]),
        ([torch.Size(shapes[0]), np.array(shapes[1])], (np.int64(3), -1), ((2, 2),) * 2, 1, True),
    ):
        assert GridInfo.from_shapes(*arguments).layout.grids == expected.layout.grids
    assert GridInfo.from_shapes([(5,), (7,)], [3, -1]).layout.grids == (
        (Axis(5, 3, 1, 1, False),),
        (Axis(7, 7, 1, 1, False),),
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shapes": []}, "a shape for each sample"),
        ({"shapes": (8, 8)}, r"Write one image as \[\(height, width\)\]"),
        ({"shapes": [(8, 0)]}, "positive integers"),
        ({"shapes": [(8, 2.0)]}, "positive integers"),
        ({"shapes": [(2, 2, 2, 2)]}, "1, 2 or 3"),
        ({"shapes": [(8, 8), (2, 8, 8)]}, "same number of axes.*leading axes of length 1"),
        ({"shapes": [(2**32, 2**32)]}, "Split the pack"),
        ({"window": (5, 5)}, r"window of 5 .* does not fit axis 0 of sample 1, \(4, 6\)"),
        ({"window": 3, "dilation": (1, 3)}, "needs 9 tokens"),
        ({"dilation": 2}, "needs 16 tokens"),
        ({"window": (3, 3, 3)}, "one value for each of the shapes' 2 axes"),
        ({"window": [(3, 3), (3,)]}, "window of sample 1 needs one value"),
        ({"window": [(3, 3)]}, "lists 1 samples, but shapes lists 2"),
        ({"window": [3, 4]}, "one value an axis or one a sample"),
        ({"window": 0}, "window must be a positive integer"),
        ({"window": (3, True)}, "window must be a positive integer"),
        ({"stride": -1}, "stride must be a positive integer, or None for 1"),
        ({"window": 3, "stride": 4}, "stride of 4 is more than the window of 3"),
        ({"causal": (True,)}, "causal needs one value"),
        ({"causal": "time"}, "True or False"),
    ],
)
def test_bad_settings_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        GridInfo.from_shapes(**{"shapes": [(8, 8), (4, 6)], **change})


def test_bad_calls_are_refused():
    info, x = GridInfo.from_shapes([(3, 4)], 2), torch.randn(1, 2, 12, 8)
    for arguments, message in (
        ((x[:, :, 1:],) * 3 + (info,), "holds 12 tokens, but there are 11 queries and 11 keys"),
        ((x, x[:, :, 1:], x[:, :, 1:], info), "12 queries and 11 keys"),
        ((x[0], x[0], x[0], info), r"expected q \[B, H, T, D\]"),
        ((x, x, x.half(), info), "one floating dtype"),
        ((x, x, x, [(3, 4)]), "must be a GridInfo"),
        ((x, x, x, info, math.nan), "scale must be finite"),
    ):
        with pytest.raises(ValueError, match=message):
            neighborhood_attention(*arguments)
    with pytest.raises(AttributeError, match="immutable"):
        info.window = 3
