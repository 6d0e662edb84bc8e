"""Compares LoRA over real 4-bit weights with peft's own, and prints what a layer keeps."""

import sys

import torch
from transformers import BitsAndBytesConfig

from hf_attn import patch
from tests.layers.common import assert_agree, kept_by_a_layer, loaded, with_lora


def quantised(dtype):
    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dtype)
    model = loaded(sys.argv[1], quantization_config=bits, dtype=dtype, device_map="cpu")
    return with_lora(model, lora_dropout=0.3)


if __name__ == "__main__":
    assert_agree(patch(quantised(torch.float32)), quantised(torch.float32))
    print(kept_by_a_layer(patch(quantised(torch.bfloat16))))
