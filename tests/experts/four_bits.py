"""Compares LoRA over 4-bit experts with peft's over the same weights, dequantised. Then trains."""

import sys
from unittest import mock

import torch
from transformers import BitsAndBytesConfig

from hf_attn import patch, unpatch
from hf_attn.cli.main import main
from hf_attn.layers import mixture as layer
from hf_attn.patches.four_bit_experts import with_experts
from tests.experts.support import lora_on_experts, mixture
from tests.layers.common import assert_agree


def assert_exact(family):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    bits = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["lm_head", ".*_proj"])
    model = mixture(family, quantization_config=with_experts(bits), device_map="cpu")
    stock = mixture(family)
    for name, stack in stock.named_parameters():
        if stack.ndim == 3:
            assert model.get_parameter(name).nbytes == stack.numel() / 2
            for matrix in stack.data:
                packed = quantize_4bit(matrix, compress_statistics=True, quant_type="nf4")
                matrix.copy_(dequantize_4bit(*packed))
    model, stock = lora_on_experts(model), lora_on_experts(stock)
    for each in (model, stock):
        torch.manual_seed(0)
        for _, weight in sorted(each.named_parameters()):
            if weight.requires_grad:
                weight.data.normal_(std=0.1)
    assert_agree(model, stock)
    assert_agree(unpatch(patch(model)), stock)


if __name__ == "__main__":
    for family in ("qwen3_moe", "llama4_text"):
        assert_exact(family)
    with (  # as on a GPU, which dequantises whole stacks
        mock.patch.object(layer, "_has_grouped_kernel", return_value=True),
        mock.patch.object(layer, "MOST_AT_ONCE", 3000),
    ):
        assert_exact("gpt_oss")
    with mock.patch.object(layer.FourBitStack, "of", wraps=layer.FourBitStack.of) as made:
        for flag in ("false", "true"):
            flags = ["--output_dir", flag, "--quantise_experts", flag, *sys.argv[1:]]
            assert main(["train", "qlora", *flags]) == 0
            assert made.called == (flag == "true")
