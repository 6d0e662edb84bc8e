"""The check of a pack with images, on Gemma 3, where the tokens of an image see each other."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText

from hf_attn import PackingCollator, patch
from hf_attn.checks.tiny import random_model, shrink
from tools.gpu_check import Figures
from tools.gpu_check.small_model import (
    FP32_TOLERANCE,
    HALF_TOLERANCE,
    half_precision,
    require_close,
)

IMAGE, IMAGE_TOKENS, SIDE = 100, 16, 8
TEXT_AROUND = [(3, 9), (40, 2), (1, 20)]  # the tokens before and after each sample's image


def images_follow_eager(device: torch.device) -> Figures:
    """The gradient of one pack, against that of each sample alone."""
    settings = shrink(AutoConfig.for_model("gemma3")).to_dict()
    settings["vision_config"] |= {"image_size": SIDE, "patch_size": 2}
    settings |= {"mm_tokens_per_image": IMAGE_TOKENS, "image_token_index": IMAGE}
    model: Any = random_model(
        AutoConfig.for_model(**settings), "eager", AutoModelForImageTextToText
    )
    model, samples = model.to(device).train(), [_sample(*lengths) for lengths in TEXT_AROUND]

    def gradient(loss: Tensor) -> Tensor:
        parts = torch.autograd.grad(loss, list(model.get_decoder().parameters()))
        return torch.cat([part.flatten() for part in parts])

    def on_device(inputs: dict[str, Any]) -> dict[str, Any]:
        return {name: value.to(device) for name, value in inputs.items()}

    logits = torch.cat([model(**on_device(x), use_cache=False).logits[0, :-1] for x in samples])
    targets = torch.cat([sample["input_ids"][0, 1:] for sample in samples])
    expected = gradient(F.cross_entropy(logits, targets.to(device)))
    batch, half = on_device(PackingCollator()(samples)), half_precision(device)
    figures: Figures = {}
    for dtype, tolerance in ((torch.float32, FP32_TOLERANCE), (half, HALF_TOLERANCE)):
        with torch.autocast(device.type, half, enabled=dtype == half):
            loss = patch(model)(**batch).loss
        what = f"the gradient of a pack with images in {dtype}"
        figures[what] = require_close(what, gradient(loss), expected, tolerance)
    return figures


def _sample(before: int, after: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(before)
    ids = torch.randint(3, IMAGE, (1, before + IMAGE_TOKENS + after), generator=generator)
    ids[:, before : before + IMAGE_TOKENS] = IMAGE
    pixels = torch.randn(1, 3, SIDE, SIDE, generator=generator)
    return {"input_ids": ids, "token_type_ids": (ids == IMAGE).long(), "pixel_values": pixels}
