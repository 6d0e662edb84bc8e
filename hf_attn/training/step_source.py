"""`StepSource`: from a data set to this rank's steps. `PackedLoader` and the trainer share it."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedConfig

from hf_attn.attention.seq_info import ForwardMode
from hf_attn.errors import InputError, UnsupportedError
from hf_attn.integration.entry import patch_options
from hf_attn.integration.layout import NAME
from hf_attn.models.capabilities import capabilities
from hf_attn.models.parts import model_parts, spread_over
from hf_attn.models.widths import layer_widths
from hf_attn.parallel.metadata import DPMetadata, Work, gather_work
from hf_attn.parallel.ranks import Ranks, from_all, fsdp_units, tensor_parallel_size
from hf_attn.patches.memory_estimate import Estimate, decoder_layers
from hf_attn.planning.cost import Budget
from hf_attn.planning.epoch import StepSize
from hf_attn.planning.passes import GlobalBatch, OtherRanks, Pass, Purpose, Rules, StepPlan
from hf_attn.planning.step import plan_step
from hf_attn.training import checkpoints
from hf_attn.training.arguments import PackingOptions
from hf_attn.training.dataset import IndexedData, Place, Rows, open_data
from hf_attn.training.expert_parallel import ExpertLoad
from hf_attn.training.image_feed import ImageFeed, tower_cost
from hf_attn.training.metrics import peak_memory
from hf_attn.training.micro_batch import (
    MicroBatch,
    collate_pass,
    with_carries,
    with_key_exchange,
)
from hf_attn.training.objectives.base import Objective
from hf_attn.training.router_loss import RouterLoss, has_router_loss
from hf_attn.training.rows import RowReader
from hf_attn.training.step import Step

CPU_TOKENS = 1024  # Larger forwards are no faster on a CPU, and need more memory.
FORWARDS_PER_EVAL_STEP = 4
SHARING_PER_EVAL_STEP = 64  # samples of the longest length: a conversation's turns share a step


class StepSource:
    """A data set as optimizer steps of a given size, which are the same on any number of ranks.

    Every rank makes one, from the whole data set and a patched model.

    Args:
        evaluating: The steps keep the data's order, have no backward, and are sized here.
        predicting: Every row is kept, with a target or without.

    Attributes:
        budget, rules: What the planner is told. A change holds from the next step that is built.
        counts_experts: Whether a step counts the tokens that each of a mixture's experts gets.
        longest: The tokens of the longest sample on one device. 0 for a stream.
        max_tokens: As given or chosen. The budget's is lower if the model takes no such packs.
    """

    place: Place
    _upcoming: GlobalBatch | None  # the next step's, if its images are being decoded

    def __init__(
        self,
        dataset: Rows,
        model: nn.Module,
        accelerator: Accelerator,
        options: PackingOptions,
        objective: Objective,
        *,
        evaluating: bool = False,
        predicting: bool = False,
    ) -> None:
        (root, decoder), can = model_parts(model), capabilities(model)
        if decoder.config._attn_implementation != NAME:
            raise InputError("packed batches need a patched model: call hf_attn.patch(model) first")
        self.model, self.accelerator = model, accelerator
        self.objective = objective
        self.options = replace(options, seed=None) if evaluating else options
        self.ranks = Ranks(accelerator.num_processes, tensor_parallel_size(root, accelerator))
        self.has_fsdp = bool(fsdp_units(model))
        self.rules = rules_for(model, options, objective, self.ranks.count, evaluating=evaluating)
        if options.share_prefixes and can.why_not_share:
            warnings.warn(f"hf_attn: share_prefixes is off, as {can.why_not_share}.", stacklevel=3)
        if options.context_parallel and self.ranks.count > 1 and can.why_not_slice:
            raise UnsupportedError(
                f"this model's samples cannot be cut over the ranks, as {can.why_not_slice}. "
                "Switch context_parallel off."
            )
        if self.rules.context_parallel:
            self.ranks.exchange_group()  # which all ranks must make at once
        reader = replace(
            RowReader.of(decoder.config, options, objective.sides, evaluating=evaluating),
            text_only=self.rules.context_parallel and root.config is not decoder.config,
            keep_all=predicting,
        )
        self.data = open_data(dataset, reader)
        longest = int(self.data.lengths.max()) if isinstance(self.data, IndexedData) else 0
        self.longest = -(-longest // self.ranks.count) if self.rules.context_parallel else longest
        self.limit(options.max_tokens or self._default_max_tokens(longest))
        self.size = self._evaluation_size() if evaluating else options.step_size
        self.counts_experts = self.rules.router_loss or (spread_over(model) > 1 and not evaluating)
        self._images = ImageFeed(model)
        self.seek(0)

    def limit(self, max_tokens: int) -> None:
        """Set the size of a forward."""
        self.max_tokens = max_tokens
        self.budget = budget_for(self.model, max_tokens, self.ranks.count)

    def keep_logits(self) -> None:
        """Give every sample its logits in one piece, and so for each copy of a shared prefix."""
        whole = {"context_parallel": False, "chunk_trees": False, "chunk_samples": False}
        self.rules = replace(self.rules, costly_copies=True, **whole)
        if not self.rules.backward:
            self.size = self._evaluation_size()
            vars(self).pop("_length", None)
            self.seek(0)

    def __len__(self) -> int:
        """The steps in an epoch."""
        return self._length

    def __iter__(self) -> Iterator[Step]:
        """From where it stands to the end of the epoch."""
        while True:
            step = self.next_step()
            self.mark_done(step)
            yield step
            if step.batch.ends_epoch:
                return

    def next_step(self, *, stop_requested: bool = False) -> Step:
        """If one rank passes `stop_requested`, all see it in the step."""
        batch, self._upcoming = self._upcoming or next(self._batches), None
        if not self._ranks_agree:
            self._check_agreement(batch)
        step = self.build(batch, stop_requested=stop_requested)
        if self._images.is_used and not batch.ends_epoch:  # Decode while this step runs.
            self._upcoming = next(self._batches)
            plan = plan_step(self._upcoming, self.budget, self.rules)
            self._images.start(self._upcoming, plan[self.ranks.index])
        return step

    def mark_done(self, step: Step) -> None:
        """From now on, `state_dict` continues after this step."""
        self.place = Place(self.place.steps + 1, step.batch.checksum)

    def seek(self, steps: int) -> None:
        """Go on after so many steps."""
        self._batches = self.data.batches(self.size, self.options.seed, max(steps - 1, 0))
        self.place = Place(steps, next(self._batches).checksum if steps else None)
        self._upcoming = None
        self._ranks_agree = False

    def build(self, batch: GlobalBatch, *, stop_requested: bool = False) -> Step:
        """Plan a step, collate this rank's passes, and tell the other ranks what they hold."""
        plan = plan_step(batch, self.budget, self.rules)
        passes, device = plan[self.ranks.index], self.accelerator.device
        if isinstance(passes[-1].past, OtherRanks) and self.rules.backward and not self.has_fsdp:
            # DDP's reductions and the exchange of keys could overtake each other, and NCCL would
            # hang. So an idle pass carries the reduction.
            passes = [*passes, Pass()]
        self._images.start(batch, passes)
        kept = self.data.reader.keep_columns
        own = [collate_pass(batch, one, self.rules, kept, self._images) for one in passes]
        own = [with_key_exchange(one, batch, self.ranks) for one in with_carries(own)]
        if self.has_fsdp and self._images.sees_images:
            own = [
                replace(one, idle_tower=self._images.idle_tower(batch, one.plan, of_all_ranks))
                for one, of_all_ranks in zip(own, zip(*plan, strict=True), strict=True)
            ]
        mine = self._work(batch, own)._replace(stop_requested=stop_requested)
        work = gather_work(mine, _most_lengths(plan, self.rules), self.ranks, device)
        metadata, router_loss = DPMetadata(work, self.ranks.index, self.ranks.group), None
        if self.rules.router_loss:
            router_loss = RouterLoss(self.model, metadata, passes)
        return Step(
            metadata=metadata,
            work=work,
            batch=batch,
            micro_batches=own,
            objective=self.objective,
            accelerator=self.accelerator,
            running=own[0],
            router_loss=router_loss,
            expert_load=ExpertLoad(self.model) if self.counts_experts else None,
        )

    def state_dict(self) -> checkpoints.SavedState:
        return {
            "format": checkpoints.FORMAT,
            "step": self.place.steps,
            "seed": self.options.seed,
            "tokens_per_step": self.size.tokens,
            "samples_per_step": None if self.size.tokens else self.size.samples,
            "fingerprint": self.place.checksum,
        }

    def load_state_dict(self, state: checkpoints.SavedState) -> None:
        checkpoints.check_format(state)
        own = self.state_dict()
        for name in ("seed", "tokens_per_step", "samples_per_step"):
            if state[name] != own[name]:
                raise InputError(
                    f"cannot resume: {name} was {state[name]} and is now {own[name]}. Restore it, "
                    "or start a new run from the checkpoint's weights."
                )
        self.seek(state["step"])
        if self.place.checksum != state["fingerprint"]:
            raise InputError(
                "cannot resume: the data has changed (its rows, their order or their tokens, "
                "max_length, overlong or group_column). If you changed none of these, a newer "
                "hf_attn may have corrected how this data is read. Set ignore_data_skip to go on "
                "from the checkpoint's weights and optimizer with the data started anew, or "
                "restore the data."
            )

    @cached_property
    def _length(self) -> int:
        if not isinstance(self.data, IndexedData):
            raise TypeError("a stream has no length")
        return len(self.data.plan(self.size, None))

    def _default_max_tokens(self, longest: int) -> int:
        if self.accelerator.device.type != "cuda":
            return cpu_max_tokens(longest, self.rules)
        estimate = Estimate.of(self.model, self.accelerator)
        return min(from_all(estimate.default_max_tokens()))

    def _evaluation_size(self) -> StepSize:
        tokens = FORWARDS_PER_EVAL_STEP * self.max_tokens
        if self.rules.share_prefixes and self.rules.chunk_trees:
            tokens = max(tokens, SHARING_PER_EVAL_STEP * self.longest)
        return StepSize(tokens=tokens * self.ranks.count, samples=0)

    def _work(self, batch: GlobalBatch, micro_batches: list[MicroBatch]) -> Work:
        busy = [x for x in micro_batches if x.samples and x.plan.purpose is Purpose.LOSS]
        lengths: list[int] = []
        for one in busy:
            whole = [sample for index in one.plan.examples for sample in batch.fetch(index)]
            lengths += map(len, one.samples if isinstance(one.plan.past, OtherRanks) else whole)
        return Work(
            lengths=lengths,
            samples=self.rules.sides * sum(len(one.plan.examples) for one in busy),
            targets=sum(one.targets for one in busy),
            mode=ForwardMode.EXTEND if busy else ForwardMode.IDLE,
            computed=sum(one.tokens for one in busy),
            cost=round(sum(one.cost(self.budget) for one in busy)),
            memory=peak_memory(self.accelerator.device.type),
        )

    def _check_agreement(self, batch: GlobalBatch) -> None:
        own = (batch.checksum, self.options.seed, self.size, self.budget, self.rules, self.place)
        layers = [x.gradient_checkpointing for x in decoder_layers(self.model)]
        settings, checkpointed = zip(*from_all((own, layers)), strict=True)
        if any(other != own for other in settings):
            raise InputError(
                "the ranks differ in their data, seed or step size. Give every rank the whole data "
                "set in the same order, and the same settings: hf_attn does the sharding."
            )
        # A layer that is computed again exchanges its keys again.
        if self.rules.context_parallel and any(other != layers for other in checkpointed):
            raise InputError(
                "context_parallel needs all ranks to checkpoint the same layers. Enable gradient "
                "checkpointing on every rank, or on none."
            )
        self._ranks_agree = True


def rules_for(
    model: nn.Module,
    options: PackingOptions,
    objective: Objective,
    ranks: int,
    *,
    evaluating: bool = False,
) -> Rules:
    """What the planner may do with this model, these settings and this loss."""
    decoder, can = model_parts(model)[1], capabilities(model)
    in_chunks = objective.takes_pieces(model) and not can.why_not_chunk
    # An unfused loss computes logits for each copy, and attention's dropout keeps its keys.
    patch = patch_options(decoder)
    unfused = can.why_not_fuse_loss or (patch and not patch.fused_loss)
    rates = (getattr(decoder.config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
    return Rules(
        sides=len(objective.sides),
        share_prefixes=options.share_prefixes and not can.why_not_share,
        context_parallel=options.context_parallel and ranks > 1 and not can.why_not_slice,
        chunk_trees=in_chunks,
        # A max_tokens of our own choosing is no limit for a sample that fits the memory whole.
        chunk_samples=in_chunks and options.max_tokens is not None,
        costly_copies=bool(unfused) or any(rates),
        backward=not evaluating,
        reference=objective.reference is not None and not objective.reference.is_precomputed,
        router_loss=not evaluating and objective.uses_model_loss and has_router_loss(model),
    )


def budget_for(model: nn.Module, max_tokens: int, ranks: int) -> Budget:
    """No forward of several samples is larger than the model can keep exact."""
    config = model_parts(model)[1].config
    return Budget(
        ranks=ranks,
        max_tokens=int(min(max_tokens, capabilities(model).max_pack_tokens)),
        attention=attention_cost(config),
        tower=tower_cost(model, _products_per_token(config)),
    )


def attention_cost(config: PreTrainedConfig) -> float:
    """The `a` for which a sample of n tokens costs as much as n + a * n**2 tokens of products."""
    return sum(x.queries for x in layer_widths(config) if x.attends) / _products_per_token(config)


def _products_per_token(config: PreTrainedConfig) -> int:
    widths = sum(2 * x.queries + x.keys + x.values + 3 * x.mlp for x in layer_widths(config))
    return int(config.hidden_size * widths)


def cpu_max_tokens(longest: int, rules: Rules) -> int:
    """With sharing, a forward has room for a long prompt's other answers too."""
    return 2 * max(CPU_TOKENS, longest) if rules.share_prefixes else CPU_TOKENS


def _most_lengths(plan: StepPlan, rules: Rules) -> int:
    """At least as many samples and slices as any one rank has."""
    return max(
        sum(max(len(one.pieces), rules.sides * len(one.examples)) for one in passes)
        for passes in plan
    )
