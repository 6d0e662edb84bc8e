"""The memory estimate: how many tokens of a forward fit a GPU, beside the model and AdamW.

It goes by the model's shape, and leaves out the loss, whose chunks do not grow with the forward.
"""

from collections import Counter
from dataclasses import dataclass
from statistics import mean
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_attn.layers.mixture import ALIGNMENT
from hf_attn.models.parts import model_parts, spread_over
from hf_attn.models.widths import layer_widths
from hf_attn.parallel.ranks import is_sharded
from hf_attn.patches import lean_layers
from hf_attn.patches.experts import routable, stack_names

ADAMW_BYTES = 12  # for each trained parameter: its gradient and two moments
GRADIENT_BYTES = 4
RESERVED_SHARE = 0.05  # of a GPU, for the CUDA context and the loss's chunk
USABLE_SHARE = 0.8  # of the spare memory. The rest is for fragmentation, and for being wrong.
FEWEST_TOKENS, MOST_TOKENS, ROUNDING = 512, 16384, 256  # of a default max_tokens
RECURRENT_CHUNK = 64  # The delta rule's kernel keeps one state for so many tokens.
UNEVEN_EXPERTS = 2  # A rank of expert parallelism may get so many times its share of the tokens.
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Machine:
    """GPUs that are only supposed, for a model on the meta device. `memory` is each one's bytes."""

    memory: float
    ranks: int
    is_sharded: bool = False


@dataclass(frozen=True)
class Estimate:
    """For training a patched `model` on this process's GPU, with products in `dtype`.

    In its methods, `checkpointed` counts the layers that keep only their input, and with `offload`
    those inputs wait on the host. `carried` counts a prefix's tokens that earlier passes have left.
    """

    model: nn.Module
    dtype: torch.dtype
    device: torch.device
    supposed: Machine | None = None

    @classmethod
    def of(cls, model: nn.Module, accelerator: Accelerator) -> "Estimate":
        dtype = DTYPES.get(accelerator.mixed_precision, model_parts(model)[1].dtype)
        return cls(model, dtype, accelerator.device)

    def default_max_tokens(self, carried: int = 0, checkpointed: int | None = None) -> int:
        """Without `checkpointed`, for the layers that are checkpointed now."""
        checkpointed = checkpointed_layers(self.model) if checkpointed is None else checkpointed
        tokens = self.tokens_that_fit(checkpointed, carried=carried)
        return min(max(tokens // ROUNDING * ROUNDING, FEWEST_TOKENS), MOST_TOKENS)

    def tokens_that_fit(self, checkpointed: int, *, offload: bool = False, carried: int = 0) -> int:
        """The largest forward."""
        whole = self.bytes_per_token(checkpointed, offload=offload)
        one_layer = min(whole, self.bytes_per_token(checkpointed, offload=True))
        layers = model_parts(self.model)[1].config.num_hidden_layers
        taken, parameters = self._taken_by_weights(uncheckpointed=1 - checkpointed / layers)
        fitting = []
        for device, weights in taken.items():
            total = self._memory_of(device) * (1 - RESERVED_SHARE)
            # Under a device_map, each GPU keeps the activations of its own layers.
            share = parameters[device] / sum(parameters.values())
            spare = USABLE_SHARE * (total - weights) - share * carried * self._bytes_per_carried()
            fitting.append(spare / (one_layer + share * (whole - one_layer)))
        return max(0, int(min(fitting)))

    def bytes_taken(self, tokens: int, checkpointed: int) -> float:
        """The peak with forwards of this size, on a GPU that holds all layers."""
        layers = model_parts(self.model)[1].config.num_hidden_layers
        taken, _ = self._taken_by_weights(uncheckpointed=1 - checkpointed / layers)
        return max(taken.values()) + tokens * self.bytes_per_token(checkpointed)

    def bytes_per_token(self, checkpointed: int, *, offload: bool = False) -> int:
        """The peak of a forward and its backward."""
        decoder = model_parts(self.model)[1]
        config, size, parts = decoder.config, self.dtype.itemsize, list(decoder.modules())
        embeddings: Any = decoder.get_input_embeddings()
        state = config.hidden_size * max(embeddings.weight.dtype.itemsize, size)  # a hidden state
        widths = layer_widths(config)
        layers, experts = len(widths), max(x.experts for x in widths)
        queries, keys, inner = (
            size * mean(getattr(x, name) for x in widths) for name in ("queries", "keys", "mlp")
        )
        lean = any(map(lean_layers.is_mlp, parts)) and not experts

        # What one layer keeps for backward.
        attention = 2 * queries + 2 * keys + _norm_bytes(parts, state, queries, keys) / layers
        attention += size * _recurrent_state(config) / RECURRENT_CHUNK
        feed_forward = 2 * inner if lean else 4 * inner + 3 * state * (experts or 1)
        in_mlp = (3 if lean else 4) * inner
        if routable(decoder):
            feed_forward, in_mlp = self._routed_bytes(inner, experts * config.hidden_size * size)
            feed_forward += 3 * size * config.hidden_size  # their input, and the router's results
        adapters = _adapter_bytes(parts, self.dtype, experts) / layers
        layer = attention + feed_forward + adapters

        # What backward holds beside it: the embeddings, the last state and the gradients under way.
        # Attention's kernels sum the queries' gradient in fp32, and the keys' for each query head.
        in_attention = 6 * queries + 2 * keys
        passing = 4 * state + max(in_attention, in_mlp)
        if offload and lean:  # Norms and MLPs then run in tiles.
            return int(attention + adapters + 4 * state + in_attention)
        if offload:
            return int(state + layer + passing)
        # The last layers are not checkpointed, and are freed before the others are computed again.
        inputs = min(checkpointed + 1, layers) if checkpointed else 0
        return int(inputs * state + max(1, layers - checkpointed) * layer + passing)

    def has_large_gradients(self) -> bool:
        """Whether whole gradients would take more of a GPU than the estimate has to spare."""
        trained = sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)
        total = torch.cuda.get_device_properties(self.device).total_memory
        return bool(trained * GRADIENT_BYTES > RESERVED_SHARE * total)

    def _memory_of(self, device: int) -> float:
        gpu = self.supposed
        return gpu.memory if gpu else torch.cuda.get_device_properties(device).total_memory

    def _routed_bytes(self, inner: float, pairs: float) -> tuple[float, float]:
        """What a layer's experts keep for a token, and what their backward holds beside that.

        `pairs` is the size of a token's copies, one for each of its experts.
        """
        weighs_last = any(
            getattr(x, "has_bias", False) or getattr(x, "has_post_expert_norm", False)
            for x in routable(self.model)
        )
        kept, passing = 2 * inner + pairs * weighs_last, 2 * inner + 2 * pairs
        if spread_over(self.model) == 1:
            return kept, passing
        # The copies that a rank receives are kept, and so are the results that come back to it.
        return UNEVEN_EXPERTS * (kept + pairs) + pairs, UNEVEN_EXPERTS * passing + pairs

    def _taken_by_experts(self, uncheckpointed: float) -> float:
        """One stack at a time is cast or dequantised, and a trained one has a second gradient.

        Backward also keeps their adapters, with the rank filled up for the grouped products.
        """
        size, stacks = self.dtype.itemsize, _stacks(self.model)
        each = {
            x: size * (x.dtype != self.dtype) + GRADIENT_BYTES * x.requires_grad for x in stacks
        }
        adapters: list[Any] = [x for x in self.model.modules() if _adapts_experts(x)]
        filled = sum(x.num_experts * (x.in_features + x.out_features) for x in adapters) * ALIGNMENT
        return max((stacks[x] * each[x] for x in stacks), default=0) + uncheckpointed * filled

    def _bytes_per_carried(self) -> int:
        """A token's keys and values in all layers, and their gradients."""
        widths = layer_widths(model_parts(self.model)[1].config)
        numbers = sum(layer.keys + layer.values for layer in widths if layer.attends)
        return numbers * (self.dtype.itemsize + GRADIENT_BYTES)

    def _taken_by_weights(self, uncheckpointed: float) -> tuple[dict[int, float], Counter[int]]:
        """For each GPU: the bytes that do not grow with the forward, and its parameters."""
        own, ranks = self.device.index or 0, dist.get_world_size() if dist.is_initialized() else 1
        weights = list(self.model.parameters())
        sharded = is_sharded(self.model)
        share = 1.0  # of each weight that it sees, which this GPU would hold
        if self.supposed:
            ranks, sharded = self.supposed.ranks, self.supposed.is_sharded
            share = 1 / ranks if sharded else 1
        spread = len({weight.device for weight in weights}) > 1  # by a device_map
        taken: dict[int, float] = {}
        parameters, stacks = Counter[int](), _stacks(self.model)
        for weight in weights:
            local = weight.to_local() if isinstance(weight, DTensor) else weight
            if spread and not local.is_cuda:  # It is offloaded.
                continue
            each: float = local.element_size() + ADAMW_BYTES * weight.requires_grad
            if weight.requires_grad and ranks > 1 and not sharded:
                each += GRADIENT_BYTES  # DDP's buckets
            # Backward needs the copy that autocast makes. A frozen weight's goes with its layer.
            if local.dtype == torch.float32 != self.dtype and weight not in stacks:
                kept = 1 if weight.requires_grad and not sharded else uncheckpointed
                each += kept * self.dtype.itemsize * (ranks if sharded else 1)
            device = (local.device.index or 0) if spread else own
            taken[device] = taken.get(device, 0) + local.numel() * share * each
            parameters[device] += local.numel()
        if sharded:
            taken[own] += self._gathered_bytes()
        taken = {x: taken[x] + self._taken_by_experts(uncheckpointed) for x in taken}
        if not self.supposed:
            taken = {x: max(taken[x], torch.cuda.memory_allocated(x)) for x in taken}
        return taken, parameters

    def _gathered_bytes(self) -> float:
        """FSDP holds the embeddings, the head and two layers whole, with their gradients."""
        root, decoder = model_parts(self.model)
        ends = [root.get_input_embeddings(), root.get_output_embeddings()]
        outer = {weight for module in filter(None, ends) for weight in module.parameters()}
        two_layers: float = 2 / decoder.config.num_hidden_layers
        stacks = _stacks(self.model)
        return sum(
            stacks.get(weight, weight.numel())
            * (weight.element_size() + GRADIENT_BYTES * weight.requires_grad)
            * (1 if weight in outer else two_layers)
            for weight in self.model.parameters()
        )


def decoder_layers(model: nn.Module) -> list[GradientCheckpointingLayer]:
    decoder = model_parts(model)[1]
    return [x for x in decoder.modules() if isinstance(x, GradientCheckpointingLayer)]


def checkpointed_layers(model: nn.Module) -> int:
    """How many of the decoder's layers are checkpointed, by transformers or by torch's wrapper."""
    decoder = model_parts(model)[1]
    count = sum("checkpoint_fn" in vars(module) for module in decoder.modules())
    count += sum(layer.gradient_checkpointing for layer in decoder_layers(model))
    return min(count, int(decoder.config.num_hidden_layers))


def _stacks(model: nn.Module) -> dict[Tensor, int]:
    """The routed experts' parameters, each with how many of its weights a rank computes with."""
    modules, ranks = routable(model), spread_over(model)
    stacks = (getattr(module, name) for module in modules for name in stack_names(module))
    return {x: x.numel() * (1 if x.is_floating_point() else 2) // ranks for x in stacks}


def _adapts_experts(module: nn.Module) -> bool:
    return hasattr(module, "lora_A") and getattr(module, "num_experts", 1) > 1


def _recurrent_state(config: PreTrainedConfig) -> int:
    """The numbers in a gated delta-rule layer's state. 0 for a model without such layers."""
    names = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    heads, keys, values = (getattr(config, name, None) or 0 for name in names)
    return heads * keys * values


def _norm_bytes(parts: list[nn.Module], state: float, queries: float, keys: float) -> float:
    """A rewritten norm keeps its input. Any other also has its output kept."""
    total = 0.0
    for name, module in (child for part in parts for child in part.named_children()):
        if "Norm" in type(module).__name__:
            width = {"q_norm": queries, "k_norm": keys}.get(name, state)
            total += width if lean_layers.is_norm(module) else 3 * width
    return total


def _adapter_bytes(parts: list[Any], dtype: torch.dtype, experts: int) -> int:
    """LoRA keeps its low-rank product and dropout's mask. Variants keep inputs and outputs."""
    total = 0
    for layer in parts:
        for name, dropout in dict(layer.named_children()).get("lora_dropout", {}).items():
            if _adapts_experts(layer):  # These keep what dropout leaves, too.
                dropped = layer.in_features * (dtype.itemsize + 1) * isinstance(dropout, nn.Dropout)
                total += experts * (max(layer.r[name] * dtype.itemsize, ALIGNMENT) + dropped)
                continue
            total += layer.r[name] * dtype.itemsize
            total += layer.in_features * isinstance(dropout, nn.Dropout)
            total += 8 * (layer.in_features + layer.out_features) * (name in layer.lora_variant)
    return total
