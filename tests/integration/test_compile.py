import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from hf_attn import AttentionConfig, AttentionContext, PackingCollator, SeqInfo, run_attention
from tests.helpers import (
    assert_equals_alone,
    assert_same,
    logits_alone,
    model_pair,
    pack,
    pad,
    patched_pair,
    random_samples,
)

PACKINGS = [[7, 9], [9, 7], [3, 3, 10], [16], [1] * 16, [5, 0, 4, 4, 3], [2, 14]]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def collated(samples):
    return pack(samples, "position_ids", "seq_info")


@pytest.mark.parametrize("family", ["qwen2", "llama4_text", "gemma2"])
def test_new_packings_reuse_one_whole_graph(family):
    (model, eager), counter = model_pair(family), CompileCounterWithBackend("aot_eager")
    compiled, graphs = torch.compile(model, fullgraph=True, backend=counter), []
    for lengths in PACKINGS:
        samples = random_samples(lengths)
        logits = compiled(**collated(samples), use_cache=False).logits[0]
        assert_equals_alone(model, logits, eager, [ids for ids in samples if len(ids)])
        graphs.append(counter.frame_count)
    assert graphs[-1] == graphs[1] <= 2


def test_a_checkpointed_tree_is_one_graph():
    (model, eager), samples = patched_pair("llama", num_hidden_layers=1), random_samples([7, 9])
    samples = [torch.cat([samples[0], ids]) for ids in samples]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = PackingCollator(share_prefixes=True)(samples)
    del batch["labels"]
    logits = torch.compile(model, fullgraph=True, backend="eager")(**batch).logits[0]
    assert_equals_alone(model, logits, eager, samples)


def test_inductor_with_checkpointing():
    (model, eager), samples = model_pair("gpt2", n_layer=1), random_samples([7, 9])
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    logits = torch.compile(model, fullgraph=True)(**collated(samples), use_cache=False).logits[0]
    assert_equals_alone(model, logits, eager, samples)


@pytest.mark.parametrize("backend", ["flash_varlen", "torch_varlen", "xformers"])
def test_gpu_backends_compile_without_recompiling(backend, gpu):
    calls, counter = gpu((8, 0)), CompileCounterWithBackend("aot_eager")

    def attend(q, k, v, seq_info, backend=backend):
        config = AttentionConfig(backend=backend, sliding_window=4)
        return run_attention(q, k, v, config=config, context=AttentionContext(seq_info=seq_info))

    compiled, graphs = torch.compile(attend, fullgraph=True, backend=counter), []
    for lengths in PACKINGS:
        inputs = [torch.randn(1, heads, 16, 32).half().requires_grad_() for heads in (4, 2, 2)]
        seq_info = SeqInfo.from_lengths(filter(None, lengths))
        outputs = compiled(*inputs, seq_info), attend(*inputs, seq_info, "sdpa")
        results = ((out, *torch.autograd.grad(out.sum(), inputs)) for out in outputs)
        for ours, theirs in zip(*results, strict=True):
            assert torch.allclose(ours, theirs, atol=2e-2)
        graphs.append(counter.frame_count)
    assert graphs[-1] == graphs[1] <= 2 and len(calls) >= len(PACKINGS)


def test_compiled_dropout_replays_in_backward():
    def attend(v, seq_info):
        q, config = torch.zeros(1, 1, 12, 8), AttentionConfig(dropout=0.5)
        return run_attention(q, q, v, config=config, context=AttentionContext(seq_info=seq_info))[
            0, :, 0
        ]

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    v, seq_info = torch.eye(12)[None, None].requires_grad_(), SeqInfo.from_lengths([5, 7])
    weights = compiled(v, seq_info)
    weights.backward(grad := torch.randn(12, 12))
    assert_same(v.grad[0, 0], weights.T @ grad)
    assert not torch.equal(weights, compiled(v, seq_info))


def test_without_seq_info_the_graph_breaks_or_says_to_build_it():
    model, eager = model_pair("mistral", num_hidden_layers=1)
    samples = random_samples([7, 9])
    for batch in (pack(samples, "position_ids"), pad(samples, "left")):
        logits = torch.compile(model, backend="eager")(**batch).logits[batch["input_ids"] > 0]
        assert_same(logits, logits_alone(eager, samples))
    torch.compiler.reset()
    with pytest.raises(Exception, match="SeqInfo beforehand"):
        torch.compile(model, fullgraph=True, backend="eager")(**pack(samples, "position_ids"))


def test_refusals_hold_in_compiled_code():
    model, _ = model_pair("llama4_text", floor_scale=8)
    with pytest.raises(ValueError, match="floor_scale"):
        torch.compile(model, backend="eager")(**collated(random_samples([7, 9])))


def test_compiled_code_refuses_a_pack_without_absolute_positions():
    compiled = torch.compile(model_pair("gpt2")[0], backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="has no position_ids"):
        compiled(**pack(random_samples([7, 9]), "seq_info"))


def test_static_cache_decoding_compiles_whole():
    model, eager = model_pair("llama", num_hidden_layers=1)
    batch = pad(random_samples([2, 6]), "left")
    forward, counter = model.forward, CompileCounterWithBackend("eager")
    decode = torch.compile(forward, fullgraph=True, backend=counter)
    options = {"max_new_tokens": 6, "eos_token_id": None, "cache_implementation": "static"}
    model.get_compiled_call = lambda _: decode
    model._valid_auto_compile_criteria = lambda *_: True  # as on a GPU
    assert torch.equal(model.generate(**batch, **options), eager.generate(**batch, **options))
    assert 1 <= counter.frame_count <= 2
