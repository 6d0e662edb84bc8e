import copy
import pickle

import numpy as np
import pytest
import torch
from torch import tensor

from hf_attn import SeqInfo
from hf_attn.attention.boundaries import upload


def test_lengths_give_int32_sums_and_maxima():
    info = SeqInfo.from_lengths([3, 0, 2], kv_lengths=np.array([4, 1, 6]))
    assert (info.cu_seqlens_q.tolist(), info.cu_seqlens_k.tolist()) == ([0, 3, 3, 5], [0, 4, 5, 11])
    assert info.cu_seqlens_q.dtype == info.cu_seqlens_k.dtype == torch.int32
    assert (info.max_seqlen_q, info.max_seqlen_k) == (3, 6)


@pytest.mark.parametrize(
    ("positions", "lengths"),
    [
        ([[0, 1, 2, 0, 1]], (3, 2)),
        ([[0, 1, 0, 1], [0, 1, 2, 0]], (2, 2, 3, 1)),
        ([[0, 1], [2, 3]], (2, 2)),
        ([5, 6, 8, 8], (2, 1, 1)),
        ([[[0, 1, 1, 1]], [[0, 1, 1, 2]], [[0, 1, 2, 1]]], (4,)),
        ([[[0, 1, 0, 0]], [[0, 1, 0, 1]], [[0, 1, 0, 0]]], (2, 2)),
        ([[[0, 1, 0, 1]], *[[[0, 7, 7, 7]]] * 3], (2, 2)),
    ],
)
def test_segments_from_positions(positions, lengths):
    assert SeqInfo.from_position_ids(tensor(positions)).lengths == lengths


@pytest.mark.parametrize("dtype", [torch.long, torch.float32, torch.bfloat16])
def test_segments_from_a_mask(dtype):
    mask = tensor([[0, 0, 1, 1, 1], [1, 1, 2, 2, 0], [0, 0, 0, 0, 0], [1, 0, 1, 0, 0]], dtype=dtype)
    assert SeqInfo.from_attention_mask(mask).lengths == (3, 2, 2, 0, 2)


def test_segments_from_cumulative_lengths():
    info = SeqInfo.from_cu_seqlens(tensor([0, 2, 5, 5]), tensor([0, 4, 9, 9]))
    assert (info.lengths, info.kv_lengths) == ((2, 3, 0), (4, 5, 0))


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (SeqInfo.from_lengths, ([3, -1],), "-1 at index 1"),
        (SeqInfo.from_lengths, ([2.5],), "2.5"),
        (SeqInfo.from_lengths, ([True],), "True"),
        (SeqInfo.from_lengths, (7,), "sequence of integers, got 7"),
        (SeqInfo.from_lengths, (tensor([1.5]),), r"\[1.5\]"),
        (SeqInfo.from_lengths, (tensor([[1, 2]]),), r"shape \(1, 2\)"),
        (SeqInfo.from_lengths, ([1, 2], [3]), r"\[1, 2\] and 1 kv_lengths \[3\]"),
        (SeqInfo.from_lengths, ([2**30, 2**30],), "2147483648.*int32"),
        (SeqInfo.from_cu_seqlens, (tensor([1, 3]),), r"start at 0.*\[1, 3\]"),
        (SeqInfo.from_cu_seqlens, (tensor([0, 3, 2]),), r"\[0, 3, 2\]"),
        (SeqInfo.from_cu_seqlens, (tensor([[0, 3]]),), r"shape \(1, 2\)"),
        (SeqInfo.from_position_ids, (torch.zeros(1, 1, 1, 2).long(),), r"\(1, 1, 1, 2\)"),
        (SeqInfo.from_position_ids, (tensor([[0.5]]),), "integers"),
        (SeqInfo.from_attention_mask, (tensor([1, 1]),), r"shape \(2,\)"),
        (SeqInfo.from_attention_mask, (tensor([[0, -torch.inf]]),), "-inf"),
    ],
)
def test_bad_input_is_named(build, arguments, message):
    with pytest.raises(ValueError, match=message):
        build(*arguments)


def test_it_is_an_immutable_value():
    info = SeqInfo.from_lengths([2, 3], [4, 3])
    with pytest.raises(AttributeError, match="immutable"):
        info.lengths = (5,)
    assert {pickle.loads(pickle.dumps(info)), copy.deepcopy(info)} == {info}
    assert info != SeqInfo.from_lengths([2, 3])


def test_moving_keeps_the_lengths_on_the_host():
    info = SeqInfo.from_lengths([2, 3])
    moved = info.to("meta")
    assert moved.cu_seqlens_q.is_meta and moved.cu_seqlens_k.is_meta
    assert moved.lengths == (2, 3) and info.cu_seqlens_q.is_cpu


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("from_lengths", [2, 3]),
        ("from_position_ids", [[0, 1]]),
        ("from_attention_mask", [[0, 1]]),
        ("from_cu_seqlens", [0, 1]),
    ],
)
def test_reading_a_tensor_while_compiling_says_to_build_beforehand(name, values):
    def build(x):
        return getattr(SeqInfo, name)(x).cu_seqlens_q

    torch.compiler.reset()
    with pytest.raises(Exception, match="SeqInfo beforehand"):
        torch.compile(build, fullgraph=True, backend="eager")(tensor(values))


@pytest.mark.parametrize(("device", "non_blocking"), [("cuda", True), ("mps", False)])
def test_only_cuda_gets_a_temporary_array_without_waiting(device, non_blocking, monkeypatch):
    asked = []
    monkeypatch.setattr(
        torch.Tensor, "to", lambda x, _, non_blocking: asked.append(non_blocking) or x.clone()
    )
    SeqInfo.from_lengths([2, 3]).to(device, non_blocking=True)
    upload(np.arange(3), torch.device(device))
    assert asked == [non_blocking] * 3
