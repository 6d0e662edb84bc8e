"""The GPU checks run, and can fail."""

import pytest
import torch

from hf_attn.attention.backends import torch_varlen
from tools.gpu_check import __main__ as gpu_checks

CPU = torch.device("cpu")


def test_the_gpu_training_checks_pass_on_stand_ins_and_can_fail(gpu, monkeypatch):
    gpu((8, 0))
    gpu_checks.patched_training_follows_eager(CPU)
    monkeypatch.setenv("HF_ATTN_BACKEND", "torch_varlen")
    gpu_checks.bf16_training_follows_eager(CPU)
    gpu_checks.compiled_model_matches(CPU)
    monkeypatch.setattr(torch_varlen, "flash_window", lambda config: None)
    with pytest.raises(AssertionError, match="twice as far"):
        gpu_checks.bf16_training_follows_eager(CPU)


def test_the_dropout_check_passes_sdpa_and_fails_a_kernel_that_drops_nothing(gpu):
    gpu_checks.dropout_is_replayed_in_backward(CPU)
    gpu((8, 0))
    with pytest.raises(AssertionError, match="dropout is wrong in flash-attn 2"):
        gpu_checks.dropout_is_replayed_in_backward(CPU)
