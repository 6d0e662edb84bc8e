"""`multimodal_position_ids`: the positions that a Qwen-VL model gives one sample alone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hf_attn.errors import InputError
from hf_attn.packing.pixels import IMAGES, inputs_alone
from hf_attn.packing.sample import read_column, read_sample

GRIDS = ("image_grid_thw", "video_grid_thw")


def multimodal_position_ids(model: nn.Module, sample: Mapping[str, Any]) -> Tensor:
    """One sample's positions, [4, tokens] on the CPU: token count, time, height and width.

    `sample` is a row of `load_samples`, or what the processor returns for one chat. Store the
    result in it as `position_ids`, for `PackingCollator`. The weights are not used, so the model
    may be wrapped, or on the meta device. Here one token of text precedes an image of 2 x 2:

    >>> from transformers import Qwen2VLConfig, Qwen2VLModel
    >>> config = Qwen2VLConfig(text_config={"num_hidden_layers": 1}, vision_config={"depth": 1})
    >>> with torch.device("meta"):
    ...     model = Qwen2VLModel(config)
    >>> sample = {"input_ids": [5] + [config.image_token_id] * 4, "image_grid_thw": [[1, 4, 4]]}
    >>> multimodal_position_ids(model, {**sample, "mm_token_type_ids": [0, 1, 1, 1, 1]}).tolist()
    [[0, 1, 2, 3, 4], [0, 1, 1, 1, 1], [0, 1, 1, 2, 2], [0, 1, 2, 1, 2]]
    """
    owner: Any = next((m for m in model.modules() if hasattr(m, "get_rope_index")), None)
    if owner is None:
        raise InputError(
            f"{type(model).__name__} has no multi-axis positions: pass a whole Qwen-VL model, or "
            "leave position_ids out of the sample."
        )
    if "input_ids" not in sample:
        raise InputError(f"the sample has no input_ids, only {list(sample)}. Process it first.")
    if sample.get(IMAGES) is not None:
        read = read_sample(sample, "the sample")
        sample = inputs_alone(read.ids, read.images)
    ids = torch.tensor(read_column(sample, "input_ids", "the sample", None))

    def column(key: str, default: Tensor) -> Tensor:
        if sample.get(key) is None:
            return default
        return torch.tensor(read_column(sample, key, "the sample", len(ids)))

    numbers = column("attention_mask", torch.ones_like(ids))
    if (numbers > 1).any():
        raise InputError("the attention_mask numbers several samples: pass one at a time")
    real = numbers > 0
    count = (real.cumsum(0) - 1).clamp(min=0)[None]
    media = {
        key: torch.as_tensor(sample[key]).cpu()
        for key in (*GRIDS, "second_per_grid_ts")
        if sample.get(key) is not None and len(sample[key])
    }
    if not media.keys() & GRIDS:
        return count.repeat(4, 1)
    if sample.get("mm_token_type_ids") is None:
        raise InputError(
            "the sample has images or videos, but no mm_token_type_ids to say where they are. "
            "Keep all that the processor returns."
        )
    kinds = column("mm_token_type_ids", ids)
    try:
        axes, _ = owner.get_rope_index(
            ids[None], mm_token_type_ids=kinds[None], attention_mask=real[None], **media
        )
    except (RuntimeError, StopIteration, TypeError) as error:
        raise InputError(
            "the sample's image and video tokens do not match its image_grid_thw and "
            "video_grid_thw. Pass one whole sample, and do not truncate inside an image."
        ) from error
    return torch.cat([count, axes[:, 0]])
