"""`RouterLoss`: a mixture's balancing loss, as one forward over all of a step's samples has it.

Take a row for each token in each layer, R in all. With C the number of rows that choose each of the
E experts, and p a row's probabilities, transformers' loss is

    E / R² · Σ C · p

C has no gradient. Once it is known the loss is a sum over tokens, to which each pass adds its own.
Previews count the choices of all passes but the first, which counts its own before its backward.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hf_attn.attention.boundaries import Ints, upload
from hf_attn.errors import UnsupportedError
from hf_attn.integration.layout import Arguments, Call
from hf_attn.models.parts import model_parts
from hf_attn.packing.prefix_tree import PrefixTree
from hf_attn.parallel.metadata import DPMetadata, gather_one_each
from hf_attn.patches.forwards import is_like
from hf_attn.patches.fused_loss import router_weight
from hf_attn.patches.memory_estimate import decoder_layers
from hf_attn.planning.passes import EarlierPasses, Pass, Piece, Purpose
from hf_attn.training.micro_batch import MicroBatch
from hf_attn.training.objectives.base import targets_or_one

FORMULA, SWITCH = "load_balancing_loss_func", "output_router_logits"
SWITCH_OFF = f"or set {SWITCH}=False in the model's config to train without it"


def has_router_loss(model: nn.Module) -> bool:
    """Whether the model's loss includes one. A formula that is not the usual one is refused."""
    root, decoder = model_parts(model)
    sources = (vars(sys.modules[cls.__module__]) for cls in type(root).__mro__)
    formula = next((source[FORMULA] for source in sources if FORMULA in source), None)
    if not (formula and getattr(decoder.config, SWITCH, False) and router_weight(root)):
        return False
    if not is_like(formula, f"mixtral.{FORMULA}"):
        raise UnsupportedError(
            f"{type(root).__name__} has a router loss of its own kind, which would depend on how a "
            f"step is divided into forwards. Train it with transformers' Trainer, {SWITCH_OFF}."
        )
    return True


class RouterLoss:
    """The router loss of one step. It takes the place of the model's own in each pass's output."""

    def __init__(self, model: nn.Module, metadata: DPMetadata, passes: Sequence[Pass]) -> None:
        self._root, self._decoder = model_parts(model)
        _refuse_reentrant_checkpointing(model)
        self._metadata, self._reach = metadata, _reach_in_chunks(passes)
        self._own_choices: Tensor | int = 0  # C of this rank's previews
        self._choices: Tensor | None = None  # C of the step
        self._seeds: dict[tuple[Piece, ...], int] = {}  # of the passes that were previewed

    @contextmanager
    def running(self, batch: MicroBatch) -> Iterator[None]:
        """Around a pass. It draws the same random numbers as its preview, and so routes alike."""
        self._batch, pieces = batch, batch.plan.pieces
        if batch.plan.purpose is Purpose.ROUTING and pieces:
            self._seeds[pieces] = int(torch.randint(2**62, ()))
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if pieces in self._seeds:
                stack.enter_context(torch.random.fork_rng(devices=[]))
                torch.manual_seed(self._seeds[pieces])
            # The decoder records the logits, but the model around it never sees them.
            for handle in (
                self._root.register_forward_pre_hook(self._before_model, with_kwargs=True),
                self._decoder.register_forward_pre_hook(self._before_decoder, with_kwargs=True),
                self._decoder.register_forward_hook(self._take_logits, prepend=True),
                self._root.register_forward_hook(self._add_to_output, prepend=True),
            ):
                stack.enter_context(handle)
            yield

    def _before_model(self, _: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Call:
        as_dict = kwargs.get("return_dict")
        self._as_dict = self._root.config.return_dict if as_dict is None else as_dict
        return args, kwargs | {SWITCH: False, "return_dict": True}

    def _before_decoder(self, _: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Call:
        is_needed = torch.is_grad_enabled() or self._batch.plan.purpose is Purpose.ROUTING
        return args, kwargs | {SWITCH: is_needed}

    def _take_logits(self, _: nn.Module, __: object, output: Any) -> None:
        self._logits: Sequence[Tensor] = output.get("router_logits") or ()
        output.router_logits = output["router_logits"] = None

    def _add_to_output(self, _: nn.Module, __: object, output: Any) -> object:
        logits, self._logits = self._logits, ()
        if logits and self._batch.plan.purpose is Purpose.ROUTING:
            self._own_choices += self._sums(logits)[0]
        elif logits:
            # The caller weighs this pass's loss by its share of the targets, which is undone here.
            undo = sum(self._metadata.targets) / (targets_or_one(self._batch) or 1)
            aux_loss = undo * self._share(*self._sums(logits))
            changes = {"aux_loss": aux_loss, "router_logits": self._for_each_sample(logits, output)}
            if output.get("loss") is not None:
                weighted = router_weight(self._root) * aux_loss.to(output.loss.device)
                changes["loss"] = output.loss + weighted
            output = type(output)(**{**output, **changes})
        return output if self._as_dict else output.to_tuple()

    def _sums(self, logits: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """This pass's C and its sum of p. A token counts once for each sample that holds it."""
        device, experts = logits[0].device, logits[0].shape[-1]
        held = self._copies()
        virtual = logits[0].numel() // experts - len(held)  # the tokens of a learnt prompt
        copies = upload(np.pad(held, (virtual, 0), "edge"), device)[:, None]
        choices = copies.new_zeros(experts)
        probabilities = torch.zeros(experts, device=device)
        for layer in logits:
            rows = layer.to(device).reshape(-1, experts).softmax(dim=1, dtype=torch.float32)
            chosen = rows.topk(self._top_k).indices
            choices.scatter_add_(0, chosen.flatten(), copies.expand_as(chosen).flatten())
            probabilities = probabilities + (rows * copies).sum(dim=0)
        return choices, probabilities

    def _share(self, choices: Tensor, probabilities: Tensor) -> Tensor:
        """This pass's part of the loss. In the step's first, the ranks add up their choices."""
        if self._choices is None:
            is_counted = self._batch.plan.pieces in self._seeds
            own = self._own_choices + choices * (not is_counted)
            self._choices = gather_one_each(own, self._metadata).sum(dim=0)
        rows = self._choices.sum() / self._top_k
        return len(choices) * (self._choices / rows * probabilities).sum() / rows

    @property
    def _top_k(self) -> int:
        own = getattr(self._root, "num_experts_per_tok", None)
        return int(own or self._decoder.config.num_experts_per_tok)

    def _copies(self) -> Ints:
        """For each token that the pass computes, the number of samples that hold it."""
        batch, tree = self._batch, self._batch.inputs["position_ids"]
        if not batch.samples or not isinstance(tree, PrefixTree):
            return np.full(batch.tokens, bool(batch.samples), np.int64)
        if batch.plan.chunk is None:
            return np.bincount(tree.path)
        # A chunk's longest piece is all of it. Other samples have pieces only at their targets.
        lengths = np.array([len(sample) for sample in batch.samples])
        whole = tree.path[lengths[: lengths.argmax()].sum() :][: lengths.max()]
        places = batch.plan.pieces[lengths.argmax()].start + np.arange(len(whole))
        reach = np.sort(list(self._reach[batch.plan.chunk].values()))
        holders = len(reach) - reach.searchsorted(places, "right")
        return np.bincount(whole, holders).astype(np.int64)

    def _for_each_sample(self, logits: Sequence[Tensor], output: Any) -> tuple[Tensor, ...]:
        """Beside the head's logits, the routers' have a row for each copy of a shared token too."""
        tree = self._batch.inputs["position_ids"]
        if not (isinstance(tree, PrefixTree) and isinstance(output.get("logits"), Tensor)):
            return tuple(logits)
        return tuple(x.reshape(-1, x.shape[-1])[upload(tree.path, x.device)] for x in logits)


def _reach_in_chunks(passes: Sequence[Pass]) -> dict[int, Counter[int]]:
    """For each chunk, the samples that hold some of it, each with a token up to which it does."""
    reach: dict[int, Counter[int]] = defaultdict(Counter)
    for one in passes:  # A chunk has its loss after all the passes that continue it.
        if one.purpose is not Purpose.LOSS or not isinstance(one.past, EarlierPasses):
            continue
        if one.chunk is None:
            samples = Counter({piece.example: piece.start for piece in one.pieces})
        else:
            samples = reach[one.chunk]
            samples |= Counter({piece.example: piece.stop or 0 for piece in one.pieces})
        if one.past.parent is not None:
            reach[one.past.parent] |= samples
    return reach


def _refuse_reentrant_checkpointing(model: nn.Module) -> None:
    for layer in decoder_layers(model):
        settings = getattr(vars(layer).get("_gradient_checkpointing_func"), "keywords", {})
        if layer.gradient_checkpointing and settings.get("use_reentrant"):
            raise UnsupportedError(
                "the router loss gets no gradient under reentrant checkpointing. Set "
                f"use_reentrant=False, {SWITCH_OFF}."
            )
