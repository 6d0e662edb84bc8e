"""Cases for every rank that call attention directly, against the float64 reference."""

import random

import numpy as np
import torch

from hf_attn import AttentionConfig, AttentionContext
from hf_attn.checks.conformance import reference_attention
from hf_attn.packing.sample import read_sample
from hf_attn.parallel.ranks import Ranks
from hf_attn.planning.cost import Budget
from hf_attn.planning.passes import GlobalBatch, Rules
from hf_attn.planning.step import plan_step
from hf_attn.training.micro_batch import collate_pass, with_key_exchange
from tests.helpers import assert_same

CONFIGS = [
    {},
    {"sliding_window": 1},
    {"sliding_window": 5, "softcap": 2.0},
    {"chunk_size": 4},
    {"chunk_size": 6, "sliding_window": 3},
]


def sliced_forwards(lengths, ranks, max_tokens):
    """This rank's exchange in each round that has one, and its tokens. An id is a token's place."""
    rows = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    examples = [(read_sample(row, ""),) for row in rows]
    batch = GlobalBatch(lengths=np.array(lengths), fetch=examples.__getitem__)
    rules, place = Rules(context_parallel=True), Ranks(ranks, 1)
    for one in plan_step(batch, Budget(ranks=ranks, max_tokens=max_tokens), rules)[place.index]:
        own = with_key_exchange(collate_pass(batch, one, rules), batch, place)
        if own.remote is not None:
            yield own.remote, own.inputs["input_ids"][0] if own.samples else torch.full((2,), -1)


def as_row(tokens):
    return tokens.transpose(0, 1)[None]


def slices_attend_as_whole_samples_do(rank, ranks, _):
    for seed in range(20):
        rng, config = random.Random(seed), AttentionConfig(**CONFIGS[seed % 5])
        cap = rng.choice([1, 6, 15])
        lengths = [rng.randint(cap + 1, 4 * cap), *rng.choices(range(1, 2 * cap + 1), k=seed % 4)]
        torch.manual_seed(seed)
        shapes = [(4, 8), (2, 8), (2, rng.choice([6, 8]))]
        whole = [torch.randn(sum(lengths), *shape, requires_grad=True) for shape in shapes]
        sinks = torch.randn(4) if seed % 3 == 0 else None
        expected = reference_attention(*whole, lengths, lengths, config, sinks)
        upstream = torch.randn_like(expected)
        grads = torch.autograd.grad(expected, whole, upstream)
        for exchange, tokens in sliced_forwards(lengths, ranks, cap):
            own = [x.detach()[tokens].requires_grad_() for x in whole]
            out = exchange.attend(None, *map(as_row, own), config, AttentionContext(sinks=sinks))
            out.backward(upstream[tokens][None].float())
            if tokens.min() >= 0:
                assert_same(out[0], expected[tokens])
                for ours, grad in zip(own, grads, strict=True):
                    assert (ours.grad - grad[tokens]).abs().max() < 1e-5, seed


def a_rank_keeps_only_its_own_keys_for_the_backward(rank, ranks, _):
    ((exchange, tokens),) = sliced_forwards([512], ranks, 256)
    q, k, v = (torch.randn(1, 2, len(tokens), 64, requires_grad=True) for _ in range(3))
    exchange.attend(None, q, k, v, AttentionConfig(), AttentionContext()).sum().backward()
    outs, kept = [], []
    for _ in range(20):  # The profiler misses a buffer's release if gloo's thread is the last user.
        with torch.profiler.profile(profile_memory=True) as profile:
            outs.append(exchange.attend(None, q, k, v, AttentionConfig(), AttentionContext()))
        kept.append(sum(event.self_cpu_memory_usage for event in profile.events()))
    # The keys and values that it sees are three times as many as its own.
    assert q.nbytes < min(kept) < 3 * q.nbytes + 1.2 * (k.nbytes + v.nbytes), kept
