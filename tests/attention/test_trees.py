"""Attention over shared prefixes, against each sample alone."""

import pickle
import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from hf_attn import AttentionConfig, AttentionContext, SeqInfo, run_attention
from hf_attn.attention import tree_parts
from hf_attn.attention.backends import sdpa
from hf_attn.attention.seq_info import tree_seq_info
from hf_attn.checks.conformance import Case, run_case
from hf_attn.errors import InputError, UnsupportedError
from tests.helpers import assert_same, tensor_sizes

CPU = torch.device("cpu")


def group(prompt, answers, length):
    lengths = [prompt + length] + [length] * (answers - 1)
    return tree_seq_info(lengths, lengths, [-1] + [prompt - 1] * (answers - 1))


def qkv(seq_info, dtype=torch.float32, dim=8):
    queries, keys = seq_info.segments.totals
    shapes = (1, 4, queries, dim), (1, 2, keys, dim), (1, 2, keys, dim)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def attend(q, k, v, seq_info, config=None):
    return run_attention(q, k, v, config=config, context=AttentionContext(seq_info=seq_info))


def random_case(rng):
    kv_lengths, parents = [], []
    for _ in range(rng.randint(1, 12)):
        parents.append(rng.choice([rng.randint(-1, sum(kv_lengths) - 1), *parents[-2:]]))
        kv_lengths.append(rng.choice([0, 1, 2, 5, 30]))
    return Case(
        lengths=tuple(rng.choice([n, n, n, 0, rng.randint(0, n)]) for n in kv_lengths),
        kv_lengths=tuple(kv_lengths),
        parents=tuple(parents),
        config=AttentionConfig(
            sliding_window=rng.choice([None, None, 1, 6, 33]),
            chunk_size=rng.choice([None, None, None, 1, 16]),
            softcap=rng.choice([None, None, 2.0]),
        ),
        head_dims=rng.choice([(8, 8), (8, 4)]),
        sinks=rng.random() < 0.3,
    )


@pytest.mark.parametrize("seed", range(200))
def test_random_trees_match_each_sample_alone(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(tree_parts, "WORTHWHILE_COPIES", rng.choice([-1, 0, 2]))
    monkeypatch.setattr(tree_parts, "MOST_KEYS", rng.choice([0, 1, 2]))
    monkeypatch.setattr(sdpa, "STAIRCASE_KEYS", rng.choice([4, 1280]))
    monkeypatch.setattr(sdpa, "has_fused_passes", lambda q: seed % 4 > 0)
    assert run_case(random_case(rng), "auto", CPU, torch.float64) < 1e-10


def test_a_long_prompt_is_not_copied_and_a_short_one_is():
    own, shared = tree_parts.plan(group(1024, 48, 32), AttentionConfig(), CPU)
    assert own.kv_index is None and own.seq_info.kv_lengths == (1056, *[32] * 47)
    assert (shared.q_index, shared.kv_index) == (slice(1056, 2560), slice(0, 1024))
    (copying,) = tree_parts.plan(group(10, 4, 32), AttentionConfig(), CPU)
    assert copying.seq_info.kv_lengths == (42,) * 4


@pytest.mark.parametrize("settings", [{}, {"sliding_window": 200}, {"dropout": 0.1}])
def test_memory_follows_the_distinct_tokens(settings):
    def numbers_for_each_token(answers):
        seq_info, saved = group(400, answers, 4), {}
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.update({x.untyped_storage().data_ptr(): x.numel()}) or x, lambda x: x
        )
        with tensor_sizes() as sizes:
            with hooks:
                out = attend(*qkv(seq_info), seq_info, AttentionConfig(**settings))
            out.sum().backward()
        return max(sizes) / seq_info.segments.totals[0], sum(
            saved.values()
        ) / seq_info.segments.totals[0]

    # With ten times the answers, the copies for each distinct token would be four times as many.
    for few, many in zip(numbers_for_each_token(20), numbers_for_each_token(200), strict=True):
        assert many <= 1.01 * few


@pytest.mark.parametrize(
    ("prompt", "config"),
    [(2, AttentionConfig()), (40, AttentionConfig(sliding_window=30)), (40, AttentionConfig())],
    ids=["one call", "copies in several calls", "no copies"],
)
def test_a_shared_keys_gradient_is_summed_in_fp32(prompt, config):
    seq_info = group(prompt, 1500, 2)
    half = qkv(seq_info, torch.bfloat16)
    exact = [x.detach().double().requires_grad_() for x in half]
    ours, wanted = (
        torch.autograd.grad(attend(*inputs, seq_info, config).sum(), inputs[2])[0][:, :, :prompt]
        for inputs in (half, exact)
    )
    assert_same(ours.double(), wanted, 1e-2)


def test_dropout_on_a_tree_has_the_gradient_of_the_weights_that_it_drew():
    seq_info = group(20, 6, 2)

    def seeded(*inputs):
        torch.manual_seed(0)
        return attend(*inputs, seq_info, AttentionConfig(dropout=0.3))

    assert torch.autograd.gradcheck(seeded, qkv(seq_info, torch.float64), fast_mode=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tree_with_dropout_stays_on_flash(compiled, gpu):
    calls, seq_info = gpu((8, 0)), group(20, 6, 2)
    inputs = qkv(seq_info, torch.float16)
    torch.compiler.reset()
    run = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    # The stand-in kernels drop nothing.
    outputs = run(*inputs, seq_info, AttentionConfig(dropout=0.3)), attend(*inputs, seq_info)
    results = ((out, *torch.autograd.grad(out.square().sum(), inputs)) for out in outputs)
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs, 4e-3)
    assert set(calls) == {("flash-attn 2", torch.float16)} and len(calls) > 2


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_new_tree_is_no_new_graph_and_backward_repeats_no_forward(on_gpu, gpu):
    torch.compiler.reset()
    calls, counter = gpu((8, 0)) if on_gpu else None, CompileCounterWithBackend("aot_eager")
    compiled, graphs = torch.compile(attend, fullgraph=True, backend=counter), []
    for seq_info in (group(40, 9, 3), group(50, 7, 2), group(3, 2, 9), group(90, 20, 4)):
        inputs = qkv(seq_info, torch.float16 if on_gpu else torch.float32)
        ours = compiled(*inputs, seq_info)
        forwards = on_gpu and len(calls)
        ours = ours, *torch.autograd.grad(ours.square().sum(), inputs)
        assert not on_gpu or len(calls) == forwards > 0
        theirs = checkpoint(attend, *inputs, seq_info, use_reentrant=False)
        theirs = theirs, *torch.autograd.grad(theirs.square().sum(), inputs)
        for got, wanted in zip(ours, theirs, strict=True):
            assert_same(got, wanted, 4e-3 if on_gpu else 1e-5)
        graphs.append(counter.frame_count)
    assert graphs[-1] == graphs[1] <= 2


def test_a_tree_survives_pickling():
    tree = group(5, 3, 2)
    assert pickle.loads(pickle.dumps(tree)) == tree != SeqInfo.from_lengths(tree.lengths)


def test_what_cannot_follow_a_tree_is_refused():
    tree = group(5, 3, 2)
    with pytest.raises(UnsupportedError, match="need causal attention"):
        attend(*qkv(tree), tree, AttentionConfig(causal=False))
    masked = AttentionContext(seq_info=tree, attention_mask=torch.ones(1, 11))
    top_k = AttentionContext(seq_info=tree, indices=torch.zeros(1, 11, 2).long())
    for context, settings in (
        (masked, {}),
        (top_k, {"sliding_window": 3}),
        (top_k, {"chunk_size": 4}),
    ):
        with pytest.raises(UnsupportedError, match="cannot follow shared prefixes"):
            run_attention(*qkv(tree), config=AttentionConfig(**settings), context=context)
    with pytest.raises(InputError, match="needs an earlier parent"):
        tree_seq_info([2, 2], [2, 2], [-1, 2])
