"""Decoder layers and losses of real sizes, for the pretend GPU to count and a real one to time."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from peft import LoraConfig, PeftModel
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from hf_attn import PackingCollator, patch
from hf_attn.loss.chunked import Logits, summed_loss
from hf_attn.models.parts import model_parts
from hf_attn.runs.adapters import set_default_targets, set_dropout
from hf_attn.training.compile import LayerCompiler

Forward = Callable[[], torch.Tensor]  # gives a tensor to run backward from
COMPILER = LayerCompiler()  # one for all models, so that they share their graphs


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    name: str
    vocabulary: int
    width: int
    mlp_width: int
    heads: int = 32
    kv_heads: int = 8
    mixture: Mapping[str, int] | None = None  # further settings, which make it a Qwen3-MoE


LLAMA_1B = ModelShape(name="Llama-1B", vocabulary=128256, width=2048, mlp_width=8192)
LLAMA_8B = ModelShape(name="Llama-8B", vocabulary=128256, width=4096, mlp_width=14336)
GEMMA_1B = ModelShape(name="Gemma-3-1B", vocabulary=262144, width=1152, mlp_width=6912)
QWEN3_30B = ModelShape(
    name="Qwen3-30B-A3B",
    vocabulary=151936,
    width=2048,
    mlp_width=6144,
    kv_heads=4,
    mixture={
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "head_dim": 128,
    },
)


def config_of(shape: ModelShape, layers: int) -> PreTrainedConfig:
    config: PreTrainedConfig = AutoConfig.for_model(
        "qwen3_moe" if shape.mixture else "llama",
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        num_hidden_layers=layers,
        **shape.mixture or {},
    )
    return config


def lora_model(shape: ModelShape, layers: int, *, dropout: float = 0.0) -> PeftModel:
    """A patched model in bf16 with random weights and the default adapter, on the GPU."""
    lora = LoraConfig(r=16, target_modules="all-linear")
    with torch.device("cuda"):
        base = AutoModelForCausalLM.from_config(config_of(shape, layers), dtype=torch.bfloat16)
        set_default_targets(base, lora)
        model = PeftModel(base, lora)
    if dropout:
        set_dropout(model, dropout)
    return patch(model).train()


def lora_layers(
    shape: ModelShape,
    layers: int,
    tokens: int,
    *,
    dropout: float = 0.0,
    compiled: bool = False,
    checkpointed: bool = False,
) -> Forward:
    """The backbone of a `lora_model` on a pack of short chats."""
    model = lora_model(shape, layers, dropout=dropout)
    root, decoder = model_parts(model)
    root.enable_input_require_grads()  # The first layer then does what all the others do.
    if checkpointed:
        root.gradient_checkpointing_enable({"use_reentrant": False})
    if compiled:
        for layer in decoder.get_submodule("layers").children():
            layer.compile(dynamic=True, backend=COMPILER.compile_graph)
    batch = PackingCollator()([[5] * length for length in _chat_lengths(tokens)])
    inputs = {key: value.to("cuda") for key, value in batch.items() if key != "labels"}

    def forward() -> torch.Tensor:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            hidden: torch.Tensor = decoder(**inputs, use_cache=False).last_hidden_state
        return hidden

    return forward


def head_loss(shape: ModelShape, targets: int, *, trained: bool, compiled: bool = False) -> Forward:
    """The chunked loss under autocast. A trained head is held in fp32, and a frozen one in bf16."""
    dtype = torch.float32 if trained else torch.bfloat16
    head = nn.Linear(shape.width, shape.vocabulary, bias=False, device="cuda", dtype=dtype)
    head.requires_grad_(trained)
    if compiled:
        head.compile()
    hidden = torch.randn(targets, shape.width, device="cuda", dtype=dtype, requires_grad=True)
    labels = torch.zeros(targets, dtype=torch.long, device="cuda")

    def forward() -> torch.Tensor:
        hidden.grad = head.weight.grad = None
        with torch.autocast("cuda", torch.bfloat16):
            return summed_loss(head, hidden, labels, Logits(vocabulary=shape.vocabulary))

    return forward


def backward_from(output: torch.Tensor) -> None:
    output.backward(output.detach())  # Any gradient of that shape will do.


def _chat_lengths(total: int) -> list[int]:
    generator, lengths = random.Random(0), list[int]()
    while (left := total - sum(lengths)) > 0:
        lengths.append(min(26 + int(generator.lognormvariate(4.6, 0.7)), left))
    return lengths
