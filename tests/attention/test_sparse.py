"""Top-k attention, against scores written out under a dense mask."""

import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from hf_attn import (
    AttentionConfig,
    AttentionContext,
    SeqInfo,
    run_attention,
    select_attention_backend,
)
from hf_attn.attention import sparse
from hf_attn.attention.backends import sdpa_blocks
from hf_attn.attention.seq_info import tree_seq_info
from hf_attn.errors import InputError, UnsupportedError
from tests.helpers import tensor_sizes


def qkv(rows, queries, keys, dtype=torch.float64):
    shapes = (rows, 4, queries, 16), (rows, 2, keys, 16), (rows, 2, keys, 8)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def causal_blocks(lengths):
    return torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool()[None]


def top_k(seen, count):
    """As an indexer chooses: where too few keys are visible, invisible ones fill the list."""
    return torch.rand(seen.shape).masked_fill(~seen, -torch.inf).topk(count).indices.int()


def written_out(q, k, v, seen, indices, softcap=None, sinks=None):
    chosen = (indices[..., None] == torch.arange(k.shape[2])).any(dim=2)
    k, v = (x.double().repeat_interleave(2, dim=1) for x in (k, v))
    scores = q.double() @ k.mT / q.shape[-1] ** 0.5
    scores = scores if softcap is None else (scores / softcap).tanh() * softcap
    weights = scores.exp() * (seen & chosen)[:, None]
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return (weights / (total + (total == 0)) @ v).transpose(1, 2)


def assert_same_with_gradients(ours, theirs, leaves, tolerance=1e-10):
    upstream = torch.randn(ours.shape)
    results = ((x, *torch.autograd.grad((x * upstream).sum(), leaves)) for x in (ours, theirs))
    for got, wanted in zip(*results, strict=True):
        torch.testing.assert_close(got.double(), wanted.double(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("seed", range(120))
def test_random_calls_attend_to_the_chosen_and_visible_keys(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(sdpa_blocks, "BLOCK", rng.choice([3, 256]))
    monkeypatch.setattr(sparse, "CHECKED_AT_ONCE", rng.choice([20, 2**20]))
    form = rng.choice(["pack", "pack", "rows", "padded", "cache", "mask"])
    rows, queries, more = 1 if form == "pack" else 3, 4 if form == "cache" else 20, {}
    distance = torch.arange(20 - queries, 20)[:, None] - torch.arange(20)
    seen, window = (distance >= 0).expand(rows, -1, -1), rng.choice([None, None, 5])
    if form == "pack":
        lengths = torch.tensor([0, *sorted(rng.choices(range(21), k=3)), 20]).diff().tolist()
        seen, more = causal_blocks(lengths), {"seq_info": SeqInfo.from_lengths(lengths)}
    elif form in ("padded", "cache"):
        real = torch.arange(20) >= torch.tensor([[0], [6], [17]])
        seen, more = seen & real[:, None] & real[:, -queries:, None], {"attention_mask": real}
    seen = seen & (distance < (window or 20))
    if form == "mask":
        more = {"attention_mask": seen[:, None]}
    count = rng.choice([1, 6, 20])
    junk = torch.randint(-3, 25, (rows, queries, count))  # repeats, and places out of range
    indices = top_k(seen, count) if seed % 3 else junk
    sinks = torch.randn(4).double().requires_grad_() if rng.random() < 0.3 else None
    config = AttentionConfig(sliding_window=window, softcap=rng.choice([None, None, 2.0]))
    inputs = qkv(rows, queries, 20)
    context = AttentionContext(indices=indices, sinks=sinks, **more)
    assert_same_with_gradients(
        run_attention(*inputs, config=config, context=context),
        written_out(*inputs, seen, indices, config.softcap, sinks),
        inputs if sinks is None else [*inputs, sinks],
    )


@pytest.mark.parametrize(
    ("lengths", "backend"), [([5, 8, 3], "flash_varlen"), ([5, 20, 8], "sdpa")]
)
def test_samples_no_longer_than_k_take_one_call_of_the_usual_kernel(lengths, backend, gpu):
    calls, seen = gpu(), causal_blocks(lengths)
    inputs, indices = qkv(1, sum(lengths), sum(lengths), torch.float16), top_k(seen, 8)
    context = AttentionContext(seq_info=SeqInfo.from_lengths(lengths), indices=indices)
    out = run_attention(*inputs, context=context)
    assert calls == [("flash-attn 3", torch.float16)]
    assert select_attention_backend(*inputs, context=context) == backend
    assert_same_with_gradients(out, written_out(*inputs, seen, indices), inputs, 1e-2)


def test_a_backend_that_cannot_run_a_long_sample_says_so(gpu):
    gpu()
    context = AttentionContext(indices=top_k(causal_blocks([9]), 4))
    with pytest.raises(UnsupportedError, match="the xformers backend"):
        config = AttentionConfig(backend="xformers")
        run_attention(*qkv(1, 9, 9, torch.float16), config=config, context=context)


@pytest.mark.parametrize("samples", [1, 64])
def test_memory_is_linear_in_the_pack(samples):
    def cost(tokens):
        indices = torch.arange(tokens)[None, :, None] - torch.arange(32)
        seq_info, saved = SeqInfo.from_lengths([tokens // samples] * samples), []
        context = AttentionContext(seq_info=seq_info, indices=indices)
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.numel()) or x, lambda x: x
        )
        with tensor_sizes() as sizes:
            with hooks:
                out = run_attention(*qkv(1, tokens, tokens, torch.float32), context=context)
            out.sum().backward()
        return max(sizes), sum(saved)

    for small, large in zip(cost(512), cost(2048), strict=True):
        assert large <= 4.1 * small


def test_dropout_has_the_gradient_of_the_weights_that_it_drew():
    context = AttentionContext(indices=top_k(causal_blocks([9]), 4))

    def seeded(*inputs):
        torch.manual_seed(0)
        return run_attention(*inputs, config=AttentionConfig(dropout=0.3), context=context)

    assert torch.autograd.gradcheck(seeded, qkv(1, 9, 9), fast_mode=True)


def test_new_packings_reuse_one_whole_graph():
    def attend(q, k, v, seq_info, indices):
        return run_attention(q, k, v, context=AttentionContext(seq_info=seq_info, indices=indices))

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, fullgraph=True, backend=counter)
    for lengths in ([3, 9, 4], [4, 4, 4, 4], [10, 6]):
        inputs, seen = qkv(1, 16, 16), causal_blocks(lengths)
        indices = top_k(seen, 4)
        out = compiled(*inputs, SeqInfo.from_lengths(lengths), indices)
        assert_same_with_gradients(out, written_out(*inputs, seen, indices), inputs)
    assert counter.frame_count == 1


@pytest.mark.parametrize("indices", [torch.zeros(1, 5, 2), torch.zeros(1, 4, 2).long()])
def test_indices_that_do_not_fit_are_refused(indices):
    with pytest.raises(InputError, match=r"indices must be integers \[1, 5, k\]"):
        run_attention(*qkv(1, 5, 5), context=AttentionContext(indices=indices))


@pytest.mark.parametrize("count", [3, 15])
def test_queries_in_a_tree_attend_to_the_ancestors_that_they_chose(count):
    lengths = [6, 3, 2, 4]  # a prompt of four with two answers, a fork in the second, a stranger
    seen = causal_blocks(lengths)
    seen[0, 6:11, :4] = seen[0, 9:11, 6:8] = True
    indices = top_k(seen, count)
    indices = indices.masked_fill(~seen.gather(2, indices.long()), -1)
    tree, inputs = tree_seq_info(lengths, lengths, [-1, 3, 7, -1]), qkv(1, 15, 15)
    out = run_attention(*inputs, context=AttentionContext(seq_info=tree, indices=indices))
    assert_same_with_gradients(out, written_out(*inputs, seen, indices), inputs)
