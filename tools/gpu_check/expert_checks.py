"""The check of a mixture's experts: grouped products, LoRA on the routed tokens, and 4 bits."""

import importlib.util
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoConfig

from hf_attn import patch
from hf_attn.checks.tiny import random_model, shrink
from hf_attn.layers.mixture import FourBitStack
from hf_attn.patches.experts import IMPLEMENTATION
from hf_attn.training.compile import LayerCompiler
from tools.gpu_check import Figures
from tools.gpu_check.small_model import (
    FP32_TOLERANCE,
    HALF_TOLERANCE,
    half_precision,
    require_close,
)

EXPERTS, WIDTH, TOKENS = 8, 64, 37
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def experts_follow_peft(device: torch.device) -> Figures:
    """In bf16 on a card that has the grouped kernel, any wait for the device is an error."""
    expected, half = experts_gradient(device, torch.float32, routed=False), half_precision(device)
    figures: Figures = {}
    for dtype, tolerance in ((torch.float32, FP32_TOLERANCE), (half, HALF_TOLERANCE)):
        has_kernel = dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
        result = experts_gradient(device, dtype, may_wait=not has_kernel)
        what = f"the experts' gradient in {dtype}"
        figures[what] = require_close(what, result, expected, tolerance)
    if importlib.util.find_spec("bitsandbytes") is not None:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        stack, what = torch.randn(EXPERTS, WIDTH, WIDTH, device=device), "a 4-bit stack"
        each = (quantize_4bit(x, compress_statistics=True, quant_type="nf4") for x in stack)
        expected = torch.stack([dequantize_4bit(*quantised) for quantised in each])
        figures[what] = require_close(what, FourBitStack.of(stack).to(half), expected, 1e-2)
    return figures


def experts_gradient(
    device: torch.device,
    dtype: torch.dtype,
    *,
    routed: bool = True,
    compiled: bool = False,
    may_wait: bool = True,
) -> Tensor:
    """That of one layer's input, routing weights and adapters.

    The routing is fixed, as rounding would change a router's choices. One expert gets no token.
    """
    sizes = {"hidden_size": WIDTH, "num_local_experts": EXPERTS, "num_hidden_layers": 1}
    base = random_model(shrink(AutoConfig.for_model("qwen3_moe"), **sizes), "eager").to(dtype)
    torch.manual_seed(0)
    lora = LoraConfig(r=3, target_modules=[], target_parameters=STACKS, init_lora_weights=False)
    model: Any = get_peft_model(base, lora)
    x, scores = torch.randn(TOKENS, WIDTH).to(dtype), torch.rand(TOKENS, EXPERTS - 1)
    x, weights, chosen = (each.to(device) for each in (x, *scores.topk(2)))
    experts = (patch(model) if routed else model).to(device).get_decoder().layers[0].mlp.experts
    inputs = [x.requires_grad_(), weights.requires_grad_()]
    inputs += [weight for weight in experts.parameters() if weight.requires_grad]
    if routed and experts.get_base_layer().config._experts_implementation != IMPLEMENTATION:
        raise AssertionError("the patch has left the experts to peft")
    if compiled:
        experts.compile(backend=LayerCompiler().compile_graph, fullgraph=True)
    torch.cuda.set_sync_debug_mode("default" if may_wait else "error")
    try:
        gradients = torch.autograd.grad(experts(x, chosen, weights), inputs, x.detach())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return torch.cat([gradient.flatten().float() for gradient in gradients])
