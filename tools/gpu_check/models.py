"""Checks of a small model that is called directly, with the flag or the patch."""

import torch

from hf_attn import patch
from hf_attn.checks.reference import relative_error
from tools.gpu_check import Figures
from tools.gpu_check.small_model import (
    FP32_TOLERANCE,
    HALF_TOLERANCE,
    distance,
    gradient,
    half_precision,
    load_model,
    loss_alone,
    packed_batch,
    random_samples,
    require_close,
)


def bf16_training_follows_eager(device: torch.device, steps: int = 10) -> Figures:
    """At each step, our gradient is as near the fp32 one as eager attention's own is in bf16."""
    ours, eager = load_model("hf_attn", device), load_model("eager", device)
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.05)
    figures: Figures = {}
    for step in range(steps):
        ours.load_state_dict(eager.state_dict())
        samples = random_samples(step)
        with torch.autocast(device.type, half_precision(device)):
            packed = ours(**packed_batch(samples, device), use_cache=False).loss
            stock = loss_alone(eager, samples)
        gradients = [gradient(ours, packed), gradient(eager, stock)]
        exact = gradient(eager, loss_alone(eager, samples))
        our_error, their_error = (distance(each, exact) for each in gradients)
        figures[f"step {step}"] = {"our error": our_error, "eager's error": their_error}
        if not our_error < 2 * their_error:
            raise AssertionError(
                f"our gradient is more than twice as far off as eager's: {figures}"
            )
        optimizer.step()
    return figures


def patched_training_follows_eager(device: torch.device) -> Figures:
    """Shared prefixes, the fused layers and the fused loss, with a frozen head and without."""
    samples = random_samples(0, common=100)
    batch = packed_batch(samples, device, share_prefixes=True)
    errors: Figures = {}
    for trained in (True, False):
        ours, eager = patch(load_model("eager", device)), load_model("eager", device)
        for model in (ours, eager):
            model.get_submodule("lm_head").requires_grad_(trained)
        exact = gradient(eager, loss_alone(eager, samples))
        for half, tolerance in ((False, FP32_TOLERANCE), (True, HALF_TOLERANCE)):
            with torch.autocast(device.type, half_precision(device), enabled=half):
                loss = ours(**batch).loss
            case = f"the gradient with trained head={trained} and half precision={half}"
            errors[case] = require_close(case, gradient(ours, loss), exact, tolerance)
    return errors


def compiled_model_matches(device: torch.device) -> None:
    """The whole model, with the flag, is one graph."""
    model = load_model("hf_attn", device).to(half_precision(device))
    batch = packed_batch(random_samples(0), device)
    results = [
        gradient(model, forward(**batch, use_cache=False).loss)
        for forward in (torch.compile(model, fullgraph=True, backend="aot_eager"), model)
    ]
    if not (error := relative_error(*results)) < 3e-2:
        raise AssertionError(f"compiled gradients are off by {error:.1e}")
