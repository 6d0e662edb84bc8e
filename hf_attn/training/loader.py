"""`PackedLoader`: a data set as optimizer steps that do not depend on the number of ranks."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import FSDPModule

from hf_attn.errors import InputError
from hf_attn.models.capabilities import capabilities
from hf_attn.models.parts import model_parts
from hf_attn.packing.planner import Budget, StepSize
from hf_attn.parallel.ranks import Ranks, from_all, tensor_parallel_size
from hf_attn.training import memory, options, sliced
from hf_attn.training.batches import GlobalBatch
from hf_attn.training.division import Division, has_costly_copies
from hf_attn.training.idle_tower import vision_tower
from hf_attn.training.options import PackingOptions
from hf_attn.training.rows import RowReader
from hf_attn.training.sources import IndexedData, Rows, open_data
from hf_attn.training.step import Step, StepBuilder

FORMAT = 1  # of `state_dict`
START_ANEW = "Restore it, or start a new run from the checkpoint's weights."
SavedState = dict[str, Any]  # the place in the data, as a checkpoint holds it in JSON


class PackedLoader:
    """Yields a `Step` for each optimizer step. Each `for` loop over it runs to an epoch's end.

    >>> import hf_attn
    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> config = LlamaConfig(num_hidden_layers=1, hidden_size=64, vocab_size=9)
    >>> accelerator = Accelerator()
    >>> model = accelerator.prepare(hf_attn.patch(LlamaForCausalLM(config)))
    >>> for step in PackedLoader([[5, 6, 7], [8, 5]], model, accelerator, tokens_per_step=8):
    ...     for batch, weight in step.accumulate(model):
    ...         accelerator.backward(model(**batch).loss * weight)
    ...     print(step.metadata.targets)  # An optimizer would step here.
    (3,)

    Every rank passes the whole data set, and a patched model. The keywords are those that
    `PackedTrainingArguments` adds, `seed`, and `samples_per_step` as the other way to size a step.
    """

    def __init__(
        self, dataset: Rows, model: nn.Module, accelerator: Accelerator, **packing: Any
    ) -> None:
        purpose = packing.pop("_purpose", {})  # what the trainer adds to the RowReader
        chosen = PackingOptions(**packing)
        if chosen.tokens_per_step is None and chosen.samples_per_step is None:
            raise InputError("give tokens_per_step or samples_per_step")
        if accelerator.gradient_accumulation_steps != 1:
            raise InputError(
                "a step accumulates its own forwards: leave the Accelerator's "
                "gradient_accumulation_steps at 1, and raise tokens_per_step."
            )
        root, decoder = model_parts(model)
        config, can = decoder.config, capabilities(model)
        if config._attn_implementation != "hf_attn":
            raise InputError("packed batches need a patched model: call hf_attn.patch(model) first")
        ranks = Ranks(accelerator.num_processes, tensor_parallel_size(root, accelerator))
        if chosen.share_prefixes and can.why_not_share:
            warnings.warn(f"hf_attn: share_prefixes is off, as {can.why_not_share}.", stacklevel=2)
            chosen = replace(chosen, share_prefixes=False)
        if cutting := chosen.context_parallel and ranks.count > 1:
            sliced.check_model(can)
            ranks.exchange_group()
        reader = RowReader(
            max_length=chosen.max_length or options.context_length(config),
            overlong=chosen.overlong,
            vocabulary=config.vocab_size,
            group_column=chosen.group_column,
            keep_columns=tuple(chosen.keep_columns or ()),
            text_only=cutting and root.config is not config,
            **purpose,
        )
        self._packing, self._data = chosen, open_data(dataset, reader)
        self._size = StepSize(tokens=chosen.tokens_per_step, samples=chosen.samples_per_step or 0)
        longest = int(self._data.lengths.max()) if isinstance(self._data, IndexedData) else 0
        self._longest = -(-longest // ranks.count) if cutting else longest  # on one device
        if chosen.max_tokens:
            max_tokens = chosen.max_tokens
        elif accelerator.device.type == "cuda":
            max_tokens = memory.default_max_tokens(model, accelerator)
        else:
            max_tokens = options.cpu_max_tokens(longest, share_prefixes=chosen.share_prefixes)
        sharded = any(isinstance(module, FSDPModule) for module in model.modules())
        self._sharded = sharded or getattr(accelerator.state, "fsdp_plugin", None) is not None
        budget = Budget(ranks=ranks.count, max_tokens=1, attention=options.attention_cost(config))
        self._model, self._exact_tokens = model, can.max_pack_tokens
        self._builder = StepBuilder(
            accelerator=accelerator,
            ranks=ranks,
            division=Division(
                budget=budget,
                share_prefixes=chosen.share_prefixes,
                context_parallel=cutting,
                costly_copies=has_costly_copies(model),
            ),
            objective=reader.objective,
            keep_columns=reader.keep_columns,
            sharded_tower=vision_tower(model) if self._sharded else None,
        )
        self._stop = False  # set to have every rank see `stop` in the next step
        self._limit(max_tokens)
        self._seek(0)

    def _limit(self, max_tokens: int) -> None:
        """Set the size of a forward, for the steps that are built from now on."""
        division, exact = self._builder.division, int(min(max_tokens, self._exact_tokens))
        self._max_tokens, division.budget = max_tokens, replace(division.budget, max_tokens=exact)

    def _seek(self, position: int) -> None:
        self._batches = self._data.batches(self._size, self._packing.seed, max(position - 1, 0))
        self._checksum = next(self._batches).checksum if position else None
        self._position, self._agreed = position, False

    def __len__(self) -> int:
        """The steps in an epoch."""
        return self._length

    @cached_property
    def _length(self) -> int:
        if not isinstance(self._data, IndexedData):
            raise TypeError("a stream has no length")
        return len(self._data.plan(self._size, None))

    def __iter__(self) -> Iterator[Step]:
        for batch in self._batches:
            if not self._agreed:
                self._check_agreement(batch)
            self._position, self._checksum = self._position + 1, batch.checksum
            yield self._builder.build(batch, stop=self._stop)
            if batch.ends_epoch:
                return

    def state_dict(self) -> SavedState:
        """Where the loader stands. `accelerator.register_for_checkpointing(loader)` saves it."""
        return {
            "format": FORMAT,
            "step": self._position,
            "seed": self._packing.seed,
            "tokens_per_step": self._size.tokens,
            "samples_per_step": None if self._size.tokens else self._size.samples,
            "fingerprint": self._checksum,
        }

    def load_state_dict(self, state: SavedState) -> None:
        """Continue with the next samples, on any number of ranks and with any `max_tokens`."""
        check_format(state)
        own = self.state_dict()
        for name in ("seed", "tokens_per_step", "samples_per_step"):
            if state[name] != own[name]:
                raise InputError(
                    f"cannot resume: {name} was {state[name]} and is now {own[name]}. {START_ANEW}"
                )
        self._seek(state["step"])
        if self._checksum != state["fingerprint"]:
            raise InputError(
                "cannot resume: the data has changed (its rows, their order or their tokens, "
                "max_length, overlong or group_column). If you changed none of these, a newer "
                "hf_attn may have corrected how this data is tokenised or which tokens are "
                "targets. Set ignore_data_skip to go on from the checkpoint's weights and "
                "optimizer with the data started anew, or restore the data."
            )

    def _check_agreement(self, batch: GlobalBatch) -> None:
        division = self._builder.division
        own = (batch.checksum, self._packing.seed, self._size, division, self._position)
        if any(other != own for other in from_all(own)):
            raise InputError(
                "the ranks differ in their data, seed or step size. Give every rank the whole data "
                "set in the same order, and the same settings: hf_attn does the sharding."
            )
        if division.context_parallel:
            sliced.check_checkpointing(self._model)
        self._agreed = True


def check_format(state: SavedState) -> None:
    if state.get("format") != FORMAT:
        raise InputError(
            f"this checkpoint has format {state.get('format')}, and this hf_attn reads format "
            f"{FORMAT}. Upgrade hf_attn."
        )
