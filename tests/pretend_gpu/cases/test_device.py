"""The pretend GPU itself computes, counts and refuses as a real one would."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_same
from tests.pretend_gpu.device import GPU, H100
from tests.pretend_gpu.inductor import planning_inductor
from tools.roofline import Launch


def test_tensors_of_two_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_a_product_is_counted_in_bytes_and_flops():
    left, right = torch.ones(3, 4, device="cuda"), torch.ones(4, 5, device="cuda")
    with GPU.recording() as recording:
        product = left @ right
    assert recording.launches == [
        Launch(name="mm", bytes_moved=4 * (12 + 20 + 15), flops=120, dtype=torch.float32)
    ]
    assert product.is_cuda and product.tolist() == [[4.0] * 5] * 3


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: torch.ones(2).to(x.device),
    ],
)
def test_a_wait_is_counted_where_it_is_asked_for(read):
    values = torch.ones(2, device="cuda")
    with GPU.recording() as recording:
        read(values)
    assert [place.partition(":")[0] for place, _ in recording.waits] == [__file__]
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        read(values)


def test_copies_through_pinned_memory_on_a_stream_do_not_wait():
    stream = torch.cuda.Stream()
    with GPU.recording() as recording, torch.cuda.stream(stream):
        values = torch.ones(2).pin_memory().to("cuda", non_blocking=True)
        values.record_stream(stream)
        host = torch.empty(2, pin_memory=True).copy_(values, non_blocking=True)
    assert (len(recording.uploads), recording.waits, host.tolist()) == (1, [], [1, 1])


def test_memory_is_counted_until_its_last_view_goes_and_can_run_out():
    with GPU.recording() as recording:
        view = (torch.ones(1000, device="cuda") + 1)[:1]
    assert (recording.peak_bytes, recording.kept_bytes) == (8000, 4000)
    GPU.card = replace(H100, memory=torch.cuda.memory_allocated() + 3999)
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1000, device="cuda")
    del view
    assert torch.ones(1000, device="cuda").sum() == 1000


def test_real_sizes_are_counted_without_computing():
    with GPU.without_computing(), GPU.recording() as recording:
        weight = torch.empty(2**15, 2**15, device="cuda", dtype=torch.bfloat16)
        product = weight @ weight
    assert [launch.flops for launch in recording.launches] == [2**46]
    assert recording.kept_bytes == weight.nbytes + product.nbytes == 2**32


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: F.rms_norm(x, [8], weight, 1e-5),
        lambda x, weight: F.scaled_dot_product_attention(x * weight, x, x, is_causal=True),
        lambda x, weight: F.scaled_dot_product_attention(x * weight, x, x, x[..., :5] > -1),
    ],
)
def test_a_stand_in_equals_the_cpu_forward_and_backward(function):
    results = []
    given = torch.randn(1, 2, 5, 8), torch.randn(8)
    for device in ("cuda", "cpu"):
        inputs = [x.to(device).requires_grad_() for x in given]
        output = function(*inputs)
        results.append([output, *torch.autograd.grad(output.sin().sum(), inputs)])
    for on_gpu, on_cpu in zip(*results, strict=True):
        assert_same(on_gpu.cpu(), on_cpu)


def test_half_precision_products_can_be_summed_in_fp32():
    left = torch.tensor([[1.0, 2**-10]], dtype=torch.bfloat16).cuda()
    right = torch.ones(2, 1, dtype=torch.bfloat16).cuda()
    total = torch.mm(left, right, out_dtype=torch.float32)
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    assert total.item() == 2 + 2**-9


def test_ops_that_inductor_fuses_count_as_one_launch():
    values = torch.randn(1000, device="cuda")
    with planning_inductor():
        compiled = torch.compile(lambda x: (x.sin() + 1) * x)
        compiled(values)
        with GPU.recording() as recording:
            result = compiled(values)
    assert [(x.name, x.bytes_moved) for x in recording.launches] == [("fused kernel", 8000)]
    assert_same(result, (values.sin() + 1) * values)
