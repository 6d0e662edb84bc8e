"""Images in one pack: local windows in a layer of your own, then a Qwen2.5-VL model.

python examples/images_and_grids.py

It downloads nothing: the model is tiny, and its weights and pictures are random.
"""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import hf_attn

# 1. Three images of different sizes, in which each token sees the 7 x 7 tokens around it.
shapes = [(32, 32), (24, 40), (16, 16)]
grid_info = hf_attn.GridInfo.from_shapes(shapes, window=(7, 7))
tokens = torch.randn(1, sum(height * width for height, width in shapes), 128)
qkv = torch.nn.Linear(128, 3 * 128)
q, k, v = qkv(tokens).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)  # each [1, 4, tokens, 32]
out = hf_attn.neighborhood_attention(q, k, v, grid_info)
out.square().mean().backward()
print(f"{grid_info} gives {tuple(out.shape)}")

# 2. Four conversations with an image each. For a real model, use `from_pretrained`.
IMAGE, START, END = 100, 101, 102
SMALL = {"hidden_size": 64, "intermediate_size": 128}
config = AutoConfig.for_model(
    "qwen2_5_vl",
    text_config={
        **SMALL,
        **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"vocab_size": 128, "bos_token_id": 1, "eos_token_id": 2},
        "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]},
    },
    vision_config={**SMALL, "depth": 2, "num_heads": 4, "out_hidden_size": 64},
    image_token_id=IMAGE,
    vision_start_token_id=START,
    vision_end_token_id=END,
)
model = AutoModelForImageTextToText.from_config(config, attn_implementation="hf_attn")


def processed(height: int, width: int) -> dict[str, Any]:
    """Stands in for the model's processor. Each 2 x 2 patches become one token."""
    ids = torch.tensor([[5, 6, START, *[IMAGE] * (height * width // 4), END, 7, 8, 9]])
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == IMAGE).long(),
        "pixel_values": torch.randn(height * width, 3 * 2 * 14 * 14),
        "image_grid_thw": torch.tensor([[1, height, width]]),
    }


samples = [processed(*size) for size in [(4, 6), (12, 10), (8, 8), (2, 16)]]
alone = torch.cat([model(**sample).logits for sample in samples], dim=1)

for sample in samples:
    sample["position_ids"] = hf_attn.multimodal_position_ids(model, sample)
    sample["labels"] = sample["input_ids"].masked_fill(sample["input_ids"] >= IMAGE, -100)
with hf_attn.observe(model) as forwards:  # optional: shows that packing is active
    packed = model(**hf_attn.PackingCollator()(samples))
packed.loss.backward()
print(forwards[0])
print(f"packed logits differ from each sample's alone by {(packed.logits - alone).abs().max():.0e}")
