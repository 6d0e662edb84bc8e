"""Compiling a model's decoder layers one by one, so that Inductor fuses their elementwise work.

The token count is dynamic, and all layers share one graph, or two if only some are checkpointed.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch._functorch.config
import torch.fx.experimental._config
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_attn.integration.layout import request_in
from hf_attn.models.parts import layer_kinds, model_parts
from hf_attn.patches.lean_layers import is_long
from hf_attn.patches.memory_estimate import decoder_layers

# Compiling takes about a minute, and saves about a sixth of the time after it.
SECONDS_TO_REPAY = 400
# What training may reach, by the major compute capability. Triton supports none below 7.
FLOPS_PER_SECOND = {7: 25e12, 8: 120e12, 9: 400e12}
TRACING_SETTINGS = {
    # What Dynamo itself fails on runs uncompiled, with its own warning.
    "suppress_errors": True,
    # LoRA's scale would be a tensor on the host, whose kernel needs a C++ compiler.
    "specialize_float": True,
    # The kernels package sets and resets a variable in attention, which would break the graph.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
}
BACKWARD_SETTINGS = {
    # Compile it with the forward, since training could not go on from a failure inside a backward.
    "force_non_lazy_backward_lowering": True,
    # Compute norms and activations again, as the uncompiled layers do, so memory use is the same.
    "ban_recompute_materialized_backward": False,
    "ban_recompute_long_fusible_chains": False,
    "ban_recompute_used_far_apart": False,
}


def is_worth_compiling(model: nn.Module, tokens: float, device: torch.device) -> bool:
    """Whether a run in which this rank trains on so many tokens should compile its layers.

    It gains nothing on a CPU. Recurrent layers, quantised weights and a `device_map` over several
    devices would break a layer's graph into pieces. Compiled experts could not log their load.
    """
    if device.type != "cuda" or (major := torch.cuda.get_device_capability(device)[0]) < 7:
        return False
    root, decoder = model_parts(model)
    whole = not (
        getattr(decoder.config, "num_experts_per_tok", None)
        or any("attention" not in kind or "linear" in kind for kind in layer_kinds(decoder.config))
        or getattr(root, "is_quantized", False)
        or hasattr(root, "_hf_hook")
    )
    weights = [weight for layer in decoder_layers(model) for weight in layer.parameters()]
    flops = sum(weight.numel() * (4 + 2 * weight.requires_grad) for weight in weights)
    return whole and tokens * flops / FLOPS_PER_SECOND[min(major, 9)] > SECONDS_TO_REPAY


def compiles_by_layer(args: TrainingArguments) -> bool:
    """A mode, such as CUDA graphs, is for the whole model, which Trainer then compiles itself."""
    return bool(args.torch_compile) and args.torch_compile_mode is None


@contextmanager
def compiling_if_asked(trainer: Trainer) -> Iterator[None]:
    if trainer.model is None or not compiles_by_layer(trainer.args):
        yield
        return
    compiler = LayerCompiler(trainer.args.torch_compile_backend or "inductor")
    trainer.add_callback(compiler)
    try:
        with compiler.applied_to(trainer.model):
            yield
    finally:
        trainer.remove_callback(compiler)


class LayerCompiler(TrainerCallback):
    """Compiles the layers in training. If the compiler fails, it warns and the run goes on."""

    def __init__(self, backend: str = "inductor") -> None:
        self._backend = torch._dynamo.lookup_backend(backend)
        self._failed = self._stopped = False
        self._layers = 0

    @contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[None]:
        modules: list[Any] = [x for x in decoder_layers(model) if x._compiled_call_impl is None]
        self._layers = len(modules)
        for module in modules:
            module.compile(backend=self.compile_graph, dynamic=True)
            module._compiled_call_impl = partial(self._call, module, module._compiled_call_impl)
        # The chunked loss fuses its softmax if the head counts as compiled. It needs no graph.
        head = model_parts(model)[0].get_output_embeddings()
        if head is not None and head._compiled_call_impl is None:
            head._compiled_call_impl = head._call_impl
            modules.append(head)
        try:
            # With duck shapes, a pack as long as the model is wide compiles for that length only.
            with (
                torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
                torch._dynamo.config.patch(TRACING_SETTINGS),
            ):
                yield
        finally:
            for module in modules:
                del module._compiled_call_impl

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        """Not sooner, because checkpointing must run a layer again in the way that it first ran."""
        self._stopped = self._failed

    def _call(
        self, module: nn.Module, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """The number of a long sample's tiles varies, and so do the keys from other slices.

        A last layer that runs only at the targets saves more that way, and needs no second graph.
        If it is the only layer, it is compiled as asked.
        """
        request = request_in(kwargs)
        varies = (bool(args) and is_long(module, args[0])) or request.remote is not None
        at_targets = request.last_layer is module and self._layers > 1
        if self._stopped or varies or at_targets or not module.training:
            return module._call_impl(*args, **kwargs)
        if args and torch.is_grad_enabled() and not args[0].requires_grad:
            # Under LoRA the first layer's input needs no gradient, which would be a second graph.
            args = (args[0].detach().requires_grad_(), *args[1:])
        return compiled(*args, **kwargs)

    def compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        """A backend for `torch.compile`."""
        if not self._failed:
            try:
                with torch._functorch.config.patch(BACKWARD_SETTINGS):
                    return self._backend(graph, inputs)
            except (torch._dynamo.exc.RestartAnalysis, torch._dynamo.exc.SkipFrame):
                raise  # Dynamo's own signals
            except (RuntimeError, AssertionError, ImportError, OSError) as error:
                self._failed, reason = True, f"{type(error).__name__}: {error}".splitlines()[0]
                warnings.warn(
                    f"hf_attn: compiling failed, so training goes on uncompiled ({reason}). "
                    "Set torch_compile to false to skip the attempt.",
                    stacklevel=1,
                )
        return graph.forward
