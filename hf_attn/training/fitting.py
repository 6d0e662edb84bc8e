"""Making a run fit its device: before its first step, and whenever it runs out of memory."""

import logging
import warnings
from contextlib import ExitStack

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import nn

from hf_attn.models.parts import model_parts
from hf_attn.parallel.ranks import from_all
from hf_attn.patches.long_samples import offload_above
from hf_attn.patches.memory import Saving
from hf_attn.training import memory
from hf_attn.training.batches import MicroBatch
from hf_attn.training.loader import PackedLoader
from hf_attn.training.sources import IndexedData
from hf_attn.training.step import Step

# Below these sizes, what each forward costs whatever its tokens (launches, reading the weights and,
# under FSDP, gathering them) is taken to outweigh running the layers twice. Neither is measured.
SLOW_BELOW, SLOW_BELOW_SHARDED = 1024, 4096
TOO_LONG = (
    "Lower max_length and set overlong, spread it over more GPUs with context_parallel, or make "
    "room with LoRA, 4-bit weights or sharding."
)


class Fitter:
    """Chooses `max_tokens` and gradient checkpointing for one call of `train`.

    What it changes in the model is undone when `undo` closes.
    """

    def __init__(
        self, model: nn.Module, accelerator: Accelerator, loader: PackedLoader, undo: ExitStack
    ) -> None:
        self.model, self.accelerator, self.loader, self.undo = model, accelerator, loader, undo
        self.root, self.offloading = model_parts(model)[0], False

    def fit(self) -> None:
        """Every rank calls this before the first step."""
        given, on_gpu = self.loader._packing.max_tokens, self.accelerator.device.type == "cuda"
        reason = self._why_checkpoint() if on_gpu else None
        if reason and self._switch_checkpointing_on():
            self.loader._limit(given or memory.default_max_tokens(self.model, self.accelerator))
            checkpointing = f"switched on, {reason}"
        else:
            checkpointing = "on" if memory.is_checkpointed(self.model, self.accelerator) else "off"
        choices = (
            f"max_tokens={self.loader._max_tokens} ({'as given' if given else 'chosen'}), "
            f"gradient checkpointing {checkpointing}"
        )
        if on_gpu:
            self._shard_large_gradients_early()
            self.accelerator.print(f"hf_attn: {choices}")
            self._warn_of_longest()
        else:
            logging.getLogger("hf_attn").info(choices)

    def make_room(self, batch: MicroBatch) -> None:
        """After `batch` ran out of memory: let the step take less, or raise with what would."""
        tokens = batch.inputs["input_ids"].numel()
        smaller = max(1, min(tokens, self.loader._max_tokens) // 2)
        # A slice that is within max_tokens could be cut again. An idle forward has no piece.
        several = _holds_several(batch) or (
            bool(batch.slices) and tokens <= self.loader._max_tokens
        )
        what = f"a forward of {tokens:,} tokens"
        if not several and batch.pieces:
            what = f"{batch.pieces[0].where} ({tokens:,} tokens)"
        # The other ranks are in the middle of the step's collectives, and cannot be called back.
        alone = self.accelerator.distributed_type == DistributedType.NO
        checkpointed = memory.is_checkpointed(self.model, self.accelerator)
        if alone and several and self.loader._max_tokens > 1:
            self.loader._limit(smaller)
            change = f"max_tokens={smaller}"
        elif alone and self._switch_checkpointing_on():
            change = "gradient checkpointing"
        elif alone and checkpointed and not self.offloading:
            self.offloading = True
            offload_above(self.model, min(tokens - 1, self.loader._max_tokens))
            change = "its layers' inputs in host memory"
        elif several and not alone:
            raise torch.OutOfMemoryError(f"{what} ran out of memory. Set max_tokens={smaller}.")
        else:
            fix = TOO_LONG if alone or checkpointed else "Set gradient_checkpointing=True."
            raise torch.OutOfMemoryError(f"{what} does not fit in memory by itself. {fix}")
        warnings.warn(
            f"hf_attn: {what} ran out of memory. The step is done again, and training goes on, "
            f"with {change}.",
            stacklevel=1,
        )

    def _why_checkpoint(self) -> str | None:
        fitting = min(from_all(memory.tokens_that_fit(self.model, self.accelerator, Saving.NONE)))
        wanted = self.loader._packing.max_tokens
        needed = max(self.loader._longest, min(wanted or 0, self._tokens_per_rank()))
        if fitting < needed:
            return f"as {needed:,} tokens do not fit without it"
        slow = SLOW_BELOW_SHARDED if self.loader._sharded else SLOW_BELOW
        if not wanted and fitting < min(slow, self._tokens_per_rank()):
            return f"as only {fitting:,} tokens fit without it"
        return None

    def _tokens_per_rank(self) -> int:
        """In one step. No forward is larger."""
        data, size = self.loader._data, self.loader._size
        mean = data.lengths.mean() if isinstance(data, IndexedData) else memory.MOST_TOKENS
        return int(size.tokens or size.samples * mean) // self.loader._builder.ranks.count

    def _switch_checkpointing_on(self) -> bool:
        """False if it was on already, or the model has none."""
        # transformers is renaming gradient checkpointing.
        name = "activation" if hasattr(self.root, "activation_checkpointing_enable") else "gradient"
        supported = getattr(self.root, "supports_gradient_checkpointing", False)
        if not supported or memory.is_checkpointed(self.model, self.accelerator):
            return False
        getattr(self.root, f"{name}_checkpointing_enable")({"use_reentrant": False})
        self.root.disable_input_require_grads()  # Only reentrant checkpointing needs that.
        self.undo.callback(getattr(self.root, f"{name}_checkpointing_disable"))
        return True

    def _shard_large_gradients_early(self) -> None:
        """Between a step's forwards, FSDP would keep all gradients whole on each GPU."""
        settings = self.accelerator.gradient_state.plugin_kwargs
        if self.loader._sharded and memory.has_large_gradients(self.model, self.accelerator):
            self.undo.callback(settings.update, sync_each_batch=settings.get("sync_each_batch"))
            settings["sync_each_batch"] = True

    def _warn_of_longest(self) -> None:
        """Only a warning, since the estimate leaves a margin."""
        data = self.loader._data
        fitting = memory.tokens_that_fit(self.model, self.accelerator, Saving.OFFLOAD)
        if isinstance(data, IndexedData) and self.loader._longest > fitting:
            where = data.example(int(data.lengths.argmax()))[0].where
            warnings.warn(
                f"hf_attn: {where} has {data.lengths.max():,} tokens, and about {fitting:,} fit "
                f"this GPU, so the run may stop there. {TOO_LONG}",
                stacklevel=1,
            )


def is_out_of_memory(error: RuntimeError) -> bool:
    """Not every kind of device has a class of its own for it."""
    return isinstance(error, torch.OutOfMemoryError) or bool(should_reduce_batch_size(error))


def in_smaller_forwards(step: Step, loader: PackedLoader) -> Step:
    """An evaluation's step again, after it ran out of memory. Raises if that cannot help."""
    clear_device_cache(garbage_collection=True)
    largest = max(step._micro_batches, key=lambda batch: batch.inputs["input_ids"].numel())
    tokens = largest.inputs["input_ids"].numel()
    if not _holds_several(largest) and largest.pieces:
        raise torch.OutOfMemoryError(
            f"evaluation ran out of memory at {largest.pieces[0].where} ({tokens:,} tokens). Lower "
            "max_length and set overlong, or evaluate without compute_metrics, which needs logits."
        )
    if loader._builder.accelerator.distributed_type != DistributedType.NO:
        raise torch.OutOfMemoryError(f"evaluation ran out of memory. Set max_tokens={tokens // 2}.")
    loader._limit(max(1, min(tokens, loader._max_tokens) // 2))
    return loader._builder.build(largest.global_batch)


def _holds_several(batch: MicroBatch) -> bool:
    """Whether a lower `max_tokens` would part its samples. A carried prefix has none of its own."""
    parts = batch.example_indices if batch.samples else batch.inputs["seq_info"].lengths
    return len(parts) > 1
