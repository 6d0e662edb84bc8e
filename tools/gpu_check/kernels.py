"""Checks of the attention kernels by themselves."""

from itertools import product

import torch

from hf_attn import AttentionConfig, AttentionContext, SeqInfo, run_attention
from hf_attn.attention.selection import BACKENDS
from hf_attn.checks.conformance import TOLERANCES, only_kernel
from hf_attn.checks.reference import relative_error
from hf_attn.cli import doctor


def kernels_match_the_reference(device: torch.device) -> None:
    """Its output also names the GPU and the libraries' versions."""
    if doctor.main([]):
        raise AssertionError("a kernel is wrong: see the table above")


def dropout_is_replayed_in_backward(device: torch.device) -> None:
    """One-hot values show the weights that forward kept. The values' gradient must use the same."""
    context = AttentionContext(seq_info=SeqInfo.from_lengths([24, 40]).to(device))
    q = torch.zeros(1, 1, 64, 64, device=device, dtype=torch.float16)
    for backend, kernels in list(BACKENDS.items()):
        config = AttentionConfig(backend=backend, causal=False, dropout=0.25)
        for kernel, boundaries in product(kernels, (context, None)):
            v = torch.eye(64).to(q)[None, None].requires_grad_()
            with only_kernel(backend, kernel):
                try:
                    weights = run_attention(q, q, v, config=config, context=boundaries)[0, :, 0]
                except ValueError:  # It declines.
                    continue
            (grad,) = torch.autograd.grad(weights, v, upstream := torch.randn_like(weights))
            kept = weights[:24, :24].count_nonzero().item() / 24**2
            error = relative_error(grad[0, 0], weights.float().T @ upstream.float())
            print(f"{backend}, {kernel.name}: kept {kept:.2f}, gradient off by {error:.1e}")
            if not (0.65 < kept < 0.85 and error < TOLERANCES[torch.float16]):
                raise AssertionError(f"dropout is wrong in {kernel.name}")
