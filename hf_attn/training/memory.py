"""Making a run fit its device: before its first step, and whenever it runs out of memory."""

import logging
import warnings
from bisect import bisect_left
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from accelerate import DistributedType
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from hf_attn.models.parts import model_parts
from hf_attn.parallel.ranks import from_all
from hf_attn.patches.lean_layers import offload_above
from hf_attn.patches.memory_estimate import (
    FEWEST_TOKENS,
    MOST_TOKENS,
    Estimate,
    checkpointed_layers,
    decoder_layers,
)
from hf_attn.planning.passes import EarlierPasses, OtherRanks, Rules
from hf_attn.training.dataset import IndexedData
from hf_attn.training.step import Step
from hf_attn.training.step_source import StepSource

# Below these sizes, what each forward costs whatever its tokens (launches, reading the weights and,
# under FSDP, gathering them) is taken to outweigh running the layers twice. Neither is measured.
SLOW_BELOW, SLOW_BELOW_SHARDED = 1024, 4096
MOST_CHUNKS = 64  # A prefix in so many chunks fills the memory by itself, however small they are.
TOO_LONG = (
    "Lower max_length and set overlong, spread it over more GPUs with context_parallel, or make "
    "room with LoRA, 4-bit weights or sharding."
)
# How the driver, Triton and cuBLAS say it. Only torch's allocator has a class for it.
OUT_OF_MEMORY = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a run asks of one GPU."""

    longest: int  # the tokens of the longest sample
    step_tokens: int
    max_tokens: int | None  # if the user gave it
    checkpointed: int  # the layers that the user has checkpointed
    is_sharded: bool


@dataclass(frozen=True, kw_only=True)
class Fit:
    """How a run is to fit its GPU."""

    rules: Rules
    checkpointed: int
    needed: int  # the size of forward for which so many layers are checkpointed
    carried: int  # the most tokens that earlier passes leave
    longest_whole: int  # the longest sample that fits in one forward, with every means


def choose_fit(estimate: Estimate, rules: Rules, demand: Demand) -> Fit:
    """The fewest checkpointed layers that leave room for the forwards. Every rank calls this."""
    layers, longest = model_parts(estimate.model)[1].config.num_hidden_layers, demand.longest

    def fitting(checkpointed: int, carried: int = 0, offload: bool = False) -> int:
        tokens = estimate.tokens_that_fit(checkpointed, offload=offload, carried=carried)
        return min(from_all(tokens))

    # The longest sample runs whole or in chunks: as the settings say, unless only one way fits.
    longest_whole = fitting(layers, offload=True)
    if fitting(layers, longest) < min(FEWEST_TOKENS, longest):
        rules = replace(rules, chunk_trees=False, chunk_samples=False)
    elif longest > longest_whole:
        rules = replace(rules, chunk_samples=rules.chunk_trees)
    carries = rules.chunk_samples or (rules.chunk_trees and rules.share_prefixes)
    carried = longest if carries else 0

    slow = SLOW_BELOW_SHARDED if demand.is_sharded else SLOW_BELOW
    wanted = min(demand.max_tokens or slow, demand.step_tokens)
    needed, count = wanted if rules.chunk_samples else max(wanted, longest), demand.checkpointed
    if fitting(count, carried) < needed:
        count = max(count, bisect_left(range(layers), needed, key=lambda n: fitting(n, carried)))
    return Fit(
        rules=rules, checkpointed=count, needed=needed, carried=carried, longest_whole=longest_whole
    )


class MemoryFitter(ExitStack[None]):
    """Chooses `max_tokens` and how many layers are checkpointed, for the steps of one source.

    What it changes in the model is undone as its `with` block ends.
    """

    def __init__(self, source: StepSource) -> None:
        super().__init__()
        self.source, self.model, self.accelerator = source, source.model, source.accelerator
        self.layers: int = model_parts(self.model)[1].config.num_hidden_layers
        self.is_offloading = False

    def fit(self) -> None:
        """Every rank calls this before the first step of training."""
        on_gpu = self.accelerator.device.type == "cuda"
        reason = self._fit_gpu() if on_gpu else ""
        count = checkpointed_layers(self.model)
        layers = {0: "off", self.layers: "on"}.get(count, f"on in {count} of {self.layers} layers")
        chosen = "as given" if self.source.options.max_tokens else "chosen"
        choices = f"max_tokens={self.source.max_tokens} ({chosen}), gradient checkpointing {layers}"
        if on_gpu:
            self.accelerator.print(f"hf_attn: {choices}{reason}")
        else:
            logging.getLogger("hf_attn").info(choices)

    def retrying(self, run: Callable[[Step], T], step: Step) -> tuple[Step, T]:
        """`run(step)`, with the step planned anew for as long as memory runs out."""
        while True:
            try:
                return step, run(step)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            for micro_batch in step.micro_batches:
                for chunk in micro_batch.frees:
                    chunk.saved.clear()
            if self.source.rules.backward:
                self.model.zero_grad()
            clear_device_cache(garbage_collection=True)
            self._make_room(step)
            step = self.source.build(step.batch, stop_requested=step.stop_requested)

    def _fit_gpu(self) -> str:
        """Returns why layers are checkpointed, if that is our choice."""
        source, estimate = self.source, Estimate.of(self.model, self.accelerator)

        demand = Demand(
            longest=source.longest,
            step_tokens=self._tokens_per_rank(),
            max_tokens=source.options.max_tokens,
            checkpointed=checkpointed_layers(self.model),
            is_sharded=source.has_fsdp,
        )
        fit, reason = choose_fit(estimate, source.rules, demand), ""
        if source.longest > fit.longest_whole and not fit.rules.chunk_samples:
            self._warn_of_longest(fit.longest_whole)
        source.rules = fit.rules
        if self._checkpoint(fit.checkpointed):
            reason = f", as forwards of {fit.needed:,} tokens do not fit otherwise"
        source.limit(demand.max_tokens or min(from_all(estimate.default_max_tokens(fit.carried))))

        # Between a step's forwards, FSDP would keep all gradients whole on each GPU.
        settings = self.accelerator.gradient_state.plugin_kwargs
        if source.has_fsdp and estimate.has_large_gradients():
            self.callback(settings.update, sync_each_batch=settings.get("sync_each_batch"))
            settings["sync_each_batch"] = True
        return reason

    def _make_room(self, step: Step) -> None:
        """After a step ran out of memory: let it take less, or raise with what would."""
        source, batch, past = self.source, step.running, step.running.plan.past
        smaller = max(1, min(batch.tokens, source.max_tokens) // 2)
        if isinstance(past, EarlierPasses):
            divisible = smaller * MOST_CHUNKS > max(piece.start for piece in batch.plan.pieces)
        elif isinstance(past, OtherRanks):
            divisible = batch.tokens <= source.max_tokens
        else:
            divisible = len(batch.plan.examples) > 1
        what = f"a forward of {batch.tokens:,} tokens"
        if batch.samples and not divisible:
            longest = int(step.batch.lengths[batch.plan.pieces[-1].example])
            what = f"{batch.samples[-1].where} ({longest:,} tokens)"
        training, checkpointed = source.rules.backward, checkpointed_layers(self.model)

        # The other ranks are in the middle of the step's collectives, and cannot be called back.
        if self.accelerator.distributed_type != DistributedType.NO:
            if divisible:
                raise torch.OutOfMemoryError(f"{what} ran out of memory. Set max_tokens={smaller}.")
            unchecked = training and checkpointed < self.layers
            fix = "Set gradient_checkpointing=True." if unchecked else TOO_LONG
            raise torch.OutOfMemoryError(f"{what} does not fit in memory by itself. {fix}")

        if divisible and smaller < source.max_tokens:
            source.limit(smaller)
            change = f"max_tokens={smaller}"
        elif training and self._checkpoint(self.layers):
            change = "gradient checkpointing"
        elif training and checkpointed and not self.is_offloading:
            self.is_offloading = True
            offload_above(self.model, min(batch.tokens - 1, source.max_tokens))
            change = "its layers' inputs in host memory"
        elif source.rules.chunk_trees and past is None and smaller < source.max_tokens:
            source.rules = replace(source.rules, chunk_samples=True)
            source.limit(smaller)
            change = f"samples in chunks of max_tokens={smaller}"
        else:
            raise torch.OutOfMemoryError(f"{what} does not fit in memory by itself. {TOO_LONG}")
        warnings.warn(
            f"hf_attn: {what} ran out of memory. The step is done again, and the run goes on, "
            f"with {change}.",
            stacklevel=1,
        )

    def _tokens_per_rank(self) -> int:
        """In one step. No forward is larger."""
        data, size = self.source.data, self.source.size
        mean = data.lengths.mean() if isinstance(data, IndexedData) else MOST_TOKENS
        return int(size.tokens or size.samples * mean) // self.source.ranks.count

    def _checkpoint(self, count: int) -> bool:
        """Checkpoint the first `count` layers. False if as many were already, or none can be."""
        root, before = model_parts(self.model)[0], checkpointed_layers(self.model)
        if count <= before or not getattr(root, "supports_gradient_checkpointing", False):
            return False
        layers = decoder_layers(self.model)
        if not before:
            # transformers is renaming gradient checkpointing.
            name = "activation" if hasattr(root, "activation_checkpointing_enable") else "gradient"
            getattr(root, f"{name}_checkpointing_enable")({"use_reentrant": False})
            root.disable_input_require_grads()  # Only reentrant checkpointing needs that.
            self.callback(getattr(root, f"{name}_checkpointing_disable"))
        for number, layer in enumerate(layers):
            self.callback(setattr, layer, "gradient_checkpointing", layer.gradient_checkpointing)
            layer.gradient_checkpointing = number < count
        return checkpointed_layers(self.model) > before

    def _warn_of_longest(self, fitting: int) -> None:
        """Only a warning, since the estimate leaves a margin."""
        data = self.source.data
        assert isinstance(data, IndexedData)
        where = data.example(int(data.lengths.argmax()))[0].where
        warnings.warn(
            f"hf_attn: {where} has {data.lengths.max():,} tokens, and about {fitting:,} fit this "
            f"GPU, so the run may stop there. {TOO_LONG}",
            stacklevel=1,
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Also where the compiler has wrapped the error in one of its own."""
    if isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error):
        return True
    if any(words in str(error) for words in OUT_OF_MEMORY):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)
