import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from hf_attn import AttentionConfig, AttentionContext, SeqInfo, run_attention
from hf_attn.attention.backends import sdpa, sdpa_blocks
from hf_attn.checks.conformance import Case, reference_attention, run_case
from tests.helpers import assert_same, tensor_sizes

CPU = torch.device("cpu")


def qkv(rows=1, queries=8, keys=None, dim=8):
    shapes = [(rows, 4, queries, dim), *[(rows, 2, keys or queries, dim)] * 2]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def packed(lengths, kv_lengths=None, **more):
    return AttentionContext(seq_info=SeqInfo.from_lengths(lengths, kv_lengths), **more)


def stock(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)


def keys_seen(queries, keys, config, context=None):
    """With equal scores and one-hot values, the output shows each query's keys."""
    q, k, v = torch.zeros(1, 1, queries, 8), torch.zeros(1, 1, keys, 8), torch.eye(keys)[None, None]
    out = run_attention(q, k, v, config=config, context=context)
    return [row.nonzero().flatten().tolist() for row in out[0, :, 0]]


def test_the_reference_agrees_with_torch():
    q, k, v = qkv(queries=3, keys=6)
    mask = torch.tensor([[0, 0, 1, 1, 0, 0], [0, 0, 0, 1, 1, 0], [0, 0, 0, 0, 1, 1]]).bool()
    tokens = (x[0].transpose(0, 1) for x in (q, k, v))
    result = reference_attention(*tokens, [3], [6], AttentionConfig(sliding_window=2))
    assert_same(result, stock(q, k, v, mask)[0], 1e-12)


@pytest.mark.parametrize("seed", range(300))
def test_random_calls_match_the_float64_reference(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(sdpa_blocks, "BLOCK", rng.choice([3, 8, 256]))
    monkeypatch.setattr(sdpa_blocks, "_fuses_gqa", lambda *_: seed % 3 > 0)  # as on some GPUs
    monkeypatch.setattr(sdpa, "has_fused_passes", lambda q: seed % 4 > 0)
    monkeypatch.setattr(sdpa, "MOST_KEYS", rng.choice([7, 8192]))
    monkeypatch.setattr(sdpa, "STAIRCASE_KEYS", rng.choice([10, 1280]))
    monkeypatch.setattr(sdpa, "LOWEST_STEP", rng.choice([2, 64]))
    longest, rows = rng.choice([3, 30, 90]), rng.random() < 0.3
    lengths = tuple(rng.randint(0, longest) for _ in range(rng.randint(1, 9)))
    config = AttentionConfig(
        causal=rng.random() < 0.6,
        sliding_window=rng.choice([None, None, 1, 5, 20]),
        chunk_size=rng.choice([None, None, None, 1, 7]),
        scale=rng.choice([None, 0.2]),
        softcap=rng.choice([None, None, 2.0]),
    )
    kv_lengths = None
    if not rows and rng.random() < 0.5:
        kv_lengths = tuple(rng.randint(0, longest) for _ in lengths)
    case = Case(
        lengths=lengths,
        kv_lengths=kv_lengths,
        config=config,
        kv_heads=rng.choice([1, 2, 4]),
        head_dims=rng.choice([(8, 8), (8, 4), (5, 12)]),
        sinks=rng.random() < 0.3,
        rows=rows,
    )
    assert run_case(case, "auto", CPU, torch.float64) < 1e-10


def test_masks_are_the_documented_ones():
    assert keys_seen(8, 8, AttentionConfig(sliding_window=4))[7] == [4, 5, 6, 7]
    assert keys_seen(2, 5, AttentionConfig()) == [[0, 1, 2, 3], [0, 1, 2, 3, 4]]
    assert keys_seen(2, 5, AttentionConfig(chunk_size=2)) == [[2, 3], [4]]
    assert keys_seen(5, 5, AttentionConfig(causal=False, sliding_window=2))[2] == [1, 2, 3]
    numbered = AttentionContext(attention_mask=torch.tensor([[1, 1, 2, 2, 0]]))
    assert keys_seen(5, 5, None, numbered) == [[0], [0, 1], [2], [2, 3], []]


@pytest.mark.parametrize("seed", range(40))
def test_padding_anywhere_combines_with_the_config(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries, window = rng.choice([1, 4, 9]), rng.choice([None, 3])
    q, k, v = inputs = qkv(rows=3, queries=queries, keys=9)
    real = torch.rand(3, 9) < rng.choice([0, 0.6, 0.9])
    distance = torch.arange(9 - queries, 9)[:, None] - torch.arange(9)
    mask = (distance >= 0) & (distance < (window or 9)) & real[:, None] & real[:, -queries:, None]
    config, context = AttentionConfig(sliding_window=window), AttentionContext(attention_mask=real)
    out, expected = (
        run_attention(q, k, v, config=config, context=context),
        stock(q, k, v, mask[:, None]),
    )
    assert_same(out, expected, 1e-10)
    assert not out[~real[:, -queries:]].any()
    grads = (torch.autograd.grad(x.square().sum(), inputs) for x in (out, expected))
    for ours, theirs in zip(*grads, strict=True):
        assert torch.allclose(ours, theirs, atol=1e-10)


@pytest.mark.parametrize("lengths", [[2, 3], [2, 2]], ids=["counting padding", "skipping it"])
def test_seq_info_combines_with_padding(lengths):
    context = packed(lengths, attention_mask=torch.tensor([[1, 1, 1, 1, 0]]))
    assert keys_seen(5, 5, None, context) == [[0], [0, 1], [2], [2, 3], []]


def test_cross_attention_keeps_every_query():
    context = AttentionContext(attention_mask=torch.tensor([[1, 1, 0, 0]]))
    assert keys_seen(2, 4, AttentionConfig(causal=False), context) == [[0, 1], [0, 1]]


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("softcap", [None, 1e6])
def test_a_4d_mask_replaces_causality_and_window_but_not_boundaries(additive, softcap):
    q, k, v = qkv()
    mask = (torch.rand(1, 4, 8, 8) < 0.5) | torch.eye(8, dtype=torch.bool)
    blocks = torch.block_diag(torch.ones(3, 3), torch.ones(5, 5)).bool()
    given = torch.where(mask, 0.0, -torch.inf) if additive else mask
    config = AttentionConfig(sliding_window=1, softcap=softcap)
    for context, expected in (
        (AttentionContext(attention_mask=given), mask),
        (packed([3, 5], attention_mask=given), mask & blocks),
    ):
        assert_same(
            run_attention(q, k, v, config=config, context=context), stock(q, k, v, expected), 1e-9
        )


@pytest.mark.parametrize("block", [4, 256])
def test_dropout_drops_its_share_and_backward_sees_the_same_weights(block, monkeypatch):
    monkeypatch.setattr(sdpa_blocks, "BLOCK", block)
    q, v = torch.zeros(1, 1, 100, 8), torch.eye(100)[None, None].requires_grad_()
    config = AttentionConfig(causal=False, dropout=0.25)
    weights = run_attention(q, q, v, config=config, context=packed([50, 50]))[0, :, 0]
    assert not weights[:50, 50:].any()
    assert weights.count_nonzero() / 5000 == pytest.approx(0.75, abs=0.03)
    assert torch.allclose(weights[weights > 0], torch.tensor(1 / 50 / 0.75))
    weights.backward(grad := torch.randn(100, 100))
    assert_same(v.grad[0, 0], weights.T @ grad)


@pytest.mark.parametrize(
    ("config", "sinks", "samples"),
    [
        (AttentionConfig(), False, 16),
        (AttentionConfig(sliding_window=64), False, 1),
        (AttentionConfig(softcap=5.0), False, 1),
        (AttentionConfig(dropout=0.1), False, 1),
        (AttentionConfig(), True, 1),
    ],
)
def test_memory_is_linear_in_the_tokens(config, sinks, samples):
    def cost(tokens):
        context = packed([tokens // samples] * samples, sinks=torch.zeros(4) if sinks else None)
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.numel()) or x, lambda x: x
        )
        with tensor_sizes() as sizes:
            with hooks:
                out = run_attention(*qkv(queries=tokens), config=config, context=context)
            out.sum().backward()
        return max(sizes), sum(saved)

    for small, large in zip(cost(512), cost(2048), strict=True):
        assert large <= 4.1 * small


@pytest.mark.parametrize(("queries", "keys"), [(95, 95), (543, 700), (1280, 1280), (1281, 1281)])
def test_the_largest_staircases_are_exact(queries, keys):
    case = Case(lengths=(queries,), kv_lengths=(keys,), kv_heads=1, head_dims=(8, 8))
    assert run_case(case, "auto", CPU, torch.float64) < 1e-10


def test_a_slice_with_a_long_past_needs_no_mask_and_no_second_forward():
    with torch.profiler.profile(record_shapes=True) as profile:
        run_attention(*qkv(queries=512, keys=4096)).sum().backward()
    fused = [event for event in profile.events() if "flash_attention_for_cpu" in event.name]
    keys = [event.input_shapes[2][2] for event in fused]
    assert keys == [3584, 512] * 2
    assert not any("masked_fill" in event.name for event in profile.events())


@pytest.mark.parametrize("queries", [5, 300])
def test_dropout_with_sinks_and_softcap_has_the_gradient_of_the_weights_that_it_drew(queries):
    (q, k, v), sinks = qkv(queries=queries), torch.randn(4).double().requires_grad_()
    config = AttentionConfig(dropout=0.3, softcap=2.0)

    def attend(q, k, v, sinks):
        torch.manual_seed(0)
        return run_attention(q, k, v, config=config, context=AttentionContext(sinks=sinks))

    assert torch.autograd.gradcheck(attend, (q, k, v, sinks), fast_mode=True)


def test_a_window_costs_length_times_window():
    def work(tokens):
        with tensor_sizes() as sizes:
            config = AttentionConfig(sliding_window=32)
            run_attention(*qkv(queries=tokens), config=config).sum().backward()
        return sum(sizes)

    assert work(8192) < 8.3 * work(1024)


def test_boundaries_first_used_for_inference_still_train():
    context, inputs = packed([1, 2, 0] * 4), qkv(queries=12)
    with torch.inference_mode():
        expected = run_attention(*inputs, context=context)
    out = run_attention(*inputs, context=context)
    out.sum().backward()
    assert torch.equal(out, expected)


def test_a_strided_last_dimension_is_read_correctly():
    q, k, v = (x[..., ::2] for x in qkv(dim=16))
    expected = stock(q.contiguous(), k.contiguous(), v.contiguous(), torch.ones(8, 8).bool().tril())
    assert_same(run_attention(q, k, v), expected, 1e-12)


@pytest.mark.parametrize(
    "settings",
    [
        {"sliding_window": 0},
        {"sliding_window": 2.5},
        {"chunk_size": -1},
        {"softcap": 0.0},
        {"scale": float("nan")},
        {"dropout": 1.0},
        {"backend": "fast"},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        replace(AttentionConfig(), **settings)


@pytest.mark.parametrize(
    ("context", "message"),
    [
        (packed([3, 4]), "cover 7 queries and 7 keys.*has 8 queries"),
        (packed([3, 5], [3, 6]), "9 keys"),
        (packed([3, 4], attention_mask=torch.ones(1, 8)), "cover 7 queries"),
        (AttentionContext(seq_info=[3, 5]), "must be a SeqInfo"),
        (AttentionContext(attention_mask=torch.ones(1, 7)), r"got \(1, 7\)"),
        (AttentionContext(attention_mask=torch.ones(1, 8, 8)), r"got \(1, 8, 8\)"),
        (AttentionContext(attention_mask=torch.ones(1, 1, 8, 8).long()), "boolean or additive"),
        (AttentionContext(sinks=torch.ones(2)), r"sinks must be \[4\]"),
    ],
)
def test_a_context_that_does_not_fit_is_refused(context, message):
    with pytest.raises(ValueError, match=message):
        run_attention(*qkv(), context=context)


def test_tensors_that_do_not_fit_are_refused():
    q, k, v = qkv()
    with pytest.raises(ValueError, match="multiple of Hkv"):
        run_attention(q[:, :3], k, v)
    with pytest.raises(ValueError, match="one floating dtype"):
        run_attention(q.float(), k, v)
