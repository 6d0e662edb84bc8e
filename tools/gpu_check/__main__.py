"""Everything that needs a real GPU, in a few minutes, without network: `make gpu-check`."""

import sys
import traceback
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from transformers import AutoConfig

from hf_attn import (
    AttentionConfig,
    AttentionContext,
    PackingCollator,
    SeqInfo,
    patch,
    run_attention,
)
from hf_attn.attention.selection import BACKENDS
from hf_attn.checks.conformance import TOLERANCES, only_kernel
from hf_attn.checks.reference import relative_error
from hf_attn.checks.tiny import random_model, shrink
from hf_attn.cli import bench, doctor
from tools.gpu_check.grids import grids_match_the_reference

LENGTHS = (150, 3, 61, 298)


def kernels_match_the_reference(device: torch.device) -> None:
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


def bf16_training_follows_eager(device: torch.device) -> None:
    """At each step, our gradient is as near the fp32 one as eager attention's own is in bf16."""
    ours, eager = _model("hf_attn", device), _model("eager", device)
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.05)
    for step in range(10):
        ours.load_state_dict(eager.state_dict())
        batch = _batch(step, device)
        samples = batch["input_ids"].split(LENGTHS, dim=1)
        with torch.autocast(device.type, _half(device)):
            packed = ours(**batch, use_cache=False).loss
            stock = _loss_alone(eager, samples)
        gradients = [_gradient(ours, packed), _gradient(eager, stock)]
        exact = _gradient(eager, _loss_alone(eager, samples))
        our_error, their_error = (float((x - exact).norm() / exact.norm()) for x in gradients)
        print(
            f"step {step}: loss {packed.item():.4f}, error {our_error:.1e}, eager's "
            f"{their_error:.1e}"
        )
        if not our_error < 2 * their_error:
            raise AssertionError("the packed gradient is more than twice as far off as eager's")
        optimizer.step()


def no_layer_synchronises(device: torch.device) -> None:
    """In half precision and in fp32, which take different kernels."""
    for dtype in (_half(device), torch.float32):
        model = _model("hf_attn", device).to(dtype)
        for mode in ("default", "error"):  # the first pass warms up
            batch = _batch(0, device)
            torch.cuda.set_sync_debug_mode(mode)
            try:
                # Without a cache, transformers itself reads position_ids once, before any layer.
                model(**batch, use_cache=True).loss.backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")


def compiled_model_matches(device: torch.device) -> None:
    model = _model("hf_attn", device).to(_half(device))
    batch = _batch(0, device)
    results = [
        _gradient(model, forward(**batch, use_cache=False).loss)
        for forward in (torch.compile(model, fullgraph=True, backend="aot_eager"), model)
    ]
    if not (error := relative_error(*results)) < 3e-2:
        raise AssertionError(f"compiled gradients are off by {error:.1e}")


def patched_training_follows_eager(device: torch.device) -> None:
    """Shared prefixes, the fused projections and the fused loss, with a frozen head and without."""
    ids = _batch(0, device)["input_ids"][0].cpu()
    samples = [torch.cat([ids[:100], part]) for part in ids.split(LENGTHS)]
    batch = PackingCollator(share_prefixes=True)(samples)
    for trained in (True, False):
        ours, eager = patch(_model("eager", device)), _model("eager", device)
        for model in (ours, eager):
            model.lm_head.requires_grad_(trained)
        exact = _gradient(eager, _loss_alone(eager, [x[None].to(device) for x in samples]))
        for half, tolerance in ((False, 1e-3), (True, 5e-2)):
            with torch.autocast(device.type, _half(device), enabled=half):
                loss = ours(**{key: value.to(device) for key, value in batch.items()}).loss
            error = float((_gradient(ours, loss) - exact).norm() / exact.norm())
            print(f"trained head: {trained}, half precision: {half}, off by {error:.1e}")
            if not error < tolerance:
                raise AssertionError("the patched model's gradient is wrong")


def kernel_benchmarks(device: torch.device) -> None:
    bench.main(["attention", "grids", "--model=smollm2-135m", f"--device={device}"])


def training_benchmark(device: torch.device) -> None:
    """Padded batches of 24 hold about as many tokens as the packs."""
    sizes = "--samples=384 --batch_size=24 --max_tokens=16384 --max_length=1024 --rounds=2"
    bench.main(["training", "--model=llama-1b", f"--device={device}", *sizes.split()])


def _half(device: torch.device) -> torch.dtype:
    old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if old_gpu else torch.bfloat16


def _model(attention: str, device: torch.device) -> Any:
    config = shrink(
        AutoConfig.for_model("qwen2"),
        hidden_size=256,
        num_key_value_heads=2,
        initializer_range=0.05,
        use_sliding_window=True,
        sliding_window=32,
        layer_types=["sliding_attention", "full_attention"],
    )
    return random_model(config, attention).to(device).train()


def _batch(seed: int, device: torch.device) -> dict[str, Any]:
    ids = torch.randint(1, 100, (sum(LENGTHS),), generator=torch.Generator().manual_seed(seed))
    return {key: value.to(device) for key, value in PackingCollator()(ids.split(LENGTHS)).items()}


def _loss_alone(model: Any, samples: Sequence[torch.Tensor]) -> Any:
    targets = sum(ids.numel() - 1 for ids in samples)
    return sum(
        model(ids, labels=ids, num_items_in_batch=targets, use_cache=False).loss for ids in samples
    )


def _gradient(model: Any, loss: Any) -> torch.Tensor:
    model.zero_grad()
    loss.backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])


CHECKS: tuple[Callable[[torch.device], None], ...] = (
    kernels_match_the_reference,
    dropout_is_replayed_in_backward,
    bf16_training_follows_eager,
    no_layer_synchronises,
    compiled_model_matches,
    patched_training_follows_eager,
    kernel_benchmarks,
    training_benchmark,
    grids_match_the_reference,
)


def main() -> int:
    if not torch.cuda.is_available():
        print("gpu-check needs a CUDA GPU, and torch sees none. `hf-attn doctor` runs anywhere.")
        return 1
    failed = []
    for check in CHECKS:
        print(f"\n== {check.__name__.replace('_', ' ')}", flush=True)
        try:
            check(torch.device("cuda"))
        except (Exception, SystemExit):  # GPU time is dear: report it and go on.
            traceback.print_exc()
            failed.append(check.__name__)
    print(f"\n{len(CHECKS) - len(failed)} passed, {len(failed)} failed", *failed, sep="\n  ")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
