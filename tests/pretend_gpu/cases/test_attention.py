"""What attention asks of a GPU that has only torch's own kernels."""

import pytest
import torch

from hf_attn import AttentionConfig, AttentionContext, SeqInfo, run_attention
from hf_attn.attention.seq_info import tree_seq_info
from hf_attn.checks.conformance import CASES, TOLERANCES, run_case
from tests.pretend_gpu.device import GPU, H100, T4

CUDA = torch.device("cuda")


def record(seq_info, *, sinks=False, dims=(64, 64), window=None, dtype=torch.bfloat16):
    tokens = seq_info.segments.totals[0]
    shapes = (1, tokens, 8, dims[0]), (1, tokens, 2, dims[0]), (1, tokens, 2, dims[1]), (8,)
    q, k, v, logits = (torch.randn(x).to(CUDA, dtype).requires_grad_() for x in shapes)
    context = AttentionContext(seq_info=seq_info.to(CUDA), sinks=logits if sinks else None)
    inputs, config = [x.transpose(1, 2) for x in (q, k, v)], AttentionConfig(sliding_window=window)
    with GPU.recording() as recording:
        out = run_attention(*inputs, config=config, context=context)
        out.backward(torch.ones_like(out))
    return recording


def group(answers):
    lengths = [260] + [4] * (answers - 1)
    return tree_seq_info(lengths, lengths, [-1] + [255] * (answers - 1))


@pytest.mark.parametrize("options", [{"sinks": True, "window": 8}, {"dims": (96, 64)}])
def test_sinks_and_unequal_heads_take_one_flash_call_and_few_launches(options):
    recording = record(SeqInfo.from_lengths(range(1, 30)), **options)
    counts = recording.launch_counts
    assert counts["_flash_attention_forward"] == counts["_flash_attention_backward"] == 1
    assert len(recording.launches) <= 30 and not recording.waits


def test_a_shared_prompt_takes_two_flash_calls_and_memory_for_its_distinct_tokens():
    few, many = record(group(8)), record(group(64))
    assert few.launch_counts == many.launch_counts and not many.waits
    assert many.launch_counts["_flash_attention_forward"] == 2
    assert many.peak_bytes / sum(group(64).lengths) < 1.5 * few.peak_bytes / sum(group(8).lengths)


@pytest.mark.parametrize("card", [H100, T4])
def test_merged_calls_are_right_on_the_device(card):
    GPU.card = card
    for name, case in CASES.items():
        if case.sinks or case.parents:
            assert run_case(case, "auto", CUDA, torch.float16) < TOLERANCES[torch.float16], name


def test_top_k_waits_only_to_check_samples_that_are_no_longer_than_k():
    def waits(lengths):
        q = torch.randn(1, 2, sum(lengths), 16).to(CUDA, torch.bfloat16).requires_grad_()
        indices = (torch.arange(sum(lengths))[None, :, None] - torch.arange(8)).to(CUDA)
        context = AttentionContext(seq_info=SeqInfo.from_lengths(lengths).to(CUDA), indices=indices)
        with GPU.recording() as recording:
            run_attention(q, q, q, context=context).sum().backward()
        return len(recording.waits)

    assert (waits([20, 9]), waits([20, 8, 3])) == (0, 1)
