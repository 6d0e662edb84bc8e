"""What the loss asks of a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hf_attn.loss import chunked
from hf_attn.loss.chunked import GPU_SHARE, Logits, summed_loss, token_losses
from tests.pretend_gpu.device import GPU, H100, T4

TARGETS = 8192


def record(vocabulary, width, trained, half=torch.bfloat16):
    dtype = torch.float32 if trained else half
    with GPU.without_computing():
        head = nn.Linear(width, vocabulary, bias=False, device="meta", dtype=dtype)
        head = head.to_empty(device="cuda").requires_grad_(trained)
        hidden = torch.empty(TARGETS, width, device="cuda", dtype=half, requires_grad=True)
        targets = torch.zeros(TARGETS, dtype=torch.long, device="cuda")
        with GPU.recording() as recording:
            with torch.autocast("cuda", half):
                loss = summed_loss(head, hidden, targets, Logits(vocabulary=vocabulary))
            loss.backward()
    return recording


@pytest.mark.parametrize(
    ("vocabulary", "width", "trained"), [(128256, 2048, False), (262144, 1152, True)]
)
def test_the_loss_takes_the_fewest_products_and_two_passes_over_the_logits(
    vocabulary, width, trained
):
    recording = record(vocabulary, width, trained)
    products = sum(launch.flops for launch in recording.launches if launch.flops > 2 * 8**3)
    assert products == (2 + trained) * 2 * TARGETS * vocabulary * width
    elementwise = sum(launch.bytes_moved for launch in recording.launches if not launch.flops)
    over_weights, over_states = 14 * trained * vocabulary * width, 40 * TARGETS * width
    assert elementwise < 14 * TARGETS * vocabulary + over_weights + over_states
    assert len(recording.launches) < 150 and not recording.waits


@pytest.mark.parametrize("card", [H100, T4])
def test_a_chunk_takes_a_small_share_of_the_device(card):
    GPU.card = card
    own_gradient = 3 * TARGETS * 2048 * 4
    peak = record(128256, 2048, False, torch.float16).peak_bytes
    assert peak < GPU_SHARE * card.memory + own_gradient


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("loss", [summed_loss, token_losses])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_fp32_as_stock_is(half, loss, compiled, monkeypatch):
    monkeypatch.setattr(chunked, "GPU_ROWS", 16)
    head = nn.Linear(16, 50).to(half).float().cuda()
    hidden, targets = torch.randn(500, 16).to(half).float().cuda(), torch.randint(50, (500,)).cuda()
    leaves, fused_chunks = [hidden.requires_grad_(), head.weight], []
    monkeypatch.setattr(chunked, "has_triton", lambda: True)
    monkeypatch.setattr(
        chunked._compiled_softmax,
        "function",
        lambda *a: fused_chunks.append(1) or chunked._softmax_for_inductor(*a),
    )

    def stock():
        return F.cross_entropy(head(hidden).float(), targets, reduction="sum")

    wanted = torch.autograd.grad(stock(), leaves)
    with torch.autocast("cuda", half):
        theirs = stock()
        if compiled:
            head.compile(backend="eager")
        ours = loss(head, hidden, targets, Logits(vocabulary=50)).sum()
    grads = (torch.autograd.grad(total, leaves) for total in (ours, theirs))
    for exact, our_grad, their_grad in zip(wanted, *grads, strict=True):
        assert (our_grad - exact).norm() < 1.5 * (their_grad - exact).norm()
    assert bool(fused_chunks) == compiled
