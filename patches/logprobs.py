"""The log-probabilities of a batch's targets, for each token and for each sample."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_attn.attention.boundaries import upload
from hf_attn.errors import InputError, UnsupportedError
from hf_attn.integration import hooks, reading
from hf_attn.integration.forward_context import NAME, Arguments, ForwardContext, continued
from hf_attn.integration.state import STATE
from hf_attn.loss.chunked import IGNORE_INDEX, token_losses
from hf_attn.models.capabilities import why_row_wise
from hf_attn.models.parts import model_parts
from hf_attn.packing.prefix_tree import PrefixTree
from hf_attn.patches.loss import TargetScorer, can_fuse, drop_targets_of_padding, shifted_labels
from hf_attn.patches.mechanism import has_foreign_forward


def token_logprobs(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """Each target's log-probability, shaped like `labels`, and 0 elsewhere: fp32, differentiable.

    `batch` holds `labels`, and is packed or padded. As in the fused loss, logits are computed at
    the targets only, in chunks.

    >>> import hf_attn
    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> config = LlamaConfig(num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    >>> model = hf_attn.patch(LlamaForCausalLM(config))
    >>> (token_logprobs(model, hf_attn.PackingCollator()([[5, 6, 7], [8, 9]])) < 0).tolist()
    [[False, True, True, False, True]]
    """
    return F.pad(_by_position(model, batch), (1, 0))[..., : batch["labels"].shape[-1]]


def sequence_logprobs(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """Each sample's summed target log-probability, in the batch's order: fp32, differentiable.

    `batch` holds `labels`, and is packed or padded. As in the fused loss, logits are computed at
    the targets only, in chunks.

    >>> import hf_attn
    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> config = LlamaConfig(num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    >>> model = hf_attn.patch(LlamaForCausalLM(config))
    >>> sequence_logprobs(model, hf_attn.PackingCollator()([[5, 6, 7], [8, 9]])).shape
    torch.Size([2])
    """
    logprobs = _by_position(model, batch)
    places, lengths = _samples(batch, logprobs.shape)
    sample = upload(np.repeat(np.arange(len(lengths)), lengths), logprobs.device)
    values = logprobs.flatten() if places is None else logprobs.flatten()[places]
    sums = logprobs.new_zeros(len(lengths)).index_add(0, sample, values)
    if (remote := continued(batch)._remote) is not None:
        return remote.sum_slices(sums)
    return sums[:-1] if getattr(batch.get("seq_info"), "_filler", 0) else sums


def _by_position(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """[B, T]: the log-probability of the label that each position predicts."""
    root, decoder = model_parts(model)
    arguments = {**batch, "use_cache": False}
    if arguments.get("labels") is None:
        raise InputError("log-probabilities need labels in the batch, with -100 for no target")
    if decoder.config._attn_implementation != NAME and _is_packed(arguments):
        raise UnsupportedError(
            "a packed batch needs a patched model: call hf_attn.patch(model) first"
        )
    drop_targets_of_padding(arguments)
    _drop_first_labels(arguments)
    targets = shifted_labels(arguments)
    if STATE not in vars(root):
        hooks.attach(model)  # Without the flag, they do nothing but hand over the hidden states.
    adds_tokens = any(map(why_row_wise, model.modules()))
    if adds_tokens or not can_fuse(root) or has_foreign_forward(root):
        # Only the model knows what it does to its logits.
        logits = model(**{name: x for name, x in arguments.items() if "labels" not in name}).logits
        scores = logits[:, -targets.shape[1] :].flatten(0, 1).float()
        losses = F.cross_entropy(scores, targets.flatten().to(scores.device), reduction="none")
        return -losses.view(targets.shape)

    # The whole model is called, so that DDP, FSDP and autocast see an ordinary forward.
    scorer = TargetScorer(root, arguments, token_losses)
    with scorer.scoring(arguments) as inputs:
        output = model(**inputs)
    losses = scorer.take_result()
    if (rows := scorer.gather_ids) is not None:
        found, rows = losses[: len(rows)], rows.to(losses.device)
        losses = found.new_zeros(targets.numel()).index_copy(0, rows, found)
    if torch.distributed.is_initialized():  # They hook their work to the model's output.
        losses = losses + output.logits.flatten()[:0].sum()
    return -losses.view(targets.shape)


def _drop_first_labels(arguments: Arguments) -> None:
    """In a pack, a sample's first label would be predicted from the sample before it."""
    labels = arguments["labels"]
    if arguments.get("shift_labels") is not None or continued(arguments)._knows_targets_of(labels):
        return
    places, lengths = _samples(arguments, labels.shape)
    counts = np.array(lengths)
    starts = upload((counts.cumsum() - counts)[counts > 0], labels.device)
    starts = starts if places is None else places[starts]
    arguments["labels"] = labels.flatten().index_fill(0, starts, IGNORE_INDEX).view_as(labels)


def _is_packed(arguments: Arguments) -> bool:
    if arguments.get("seq_info") is not None or isinstance(
        arguments.get("position_ids"), PrefixTree
    ):
        return True
    return _read(arguments, arguments["labels"].shape)._is_packed


def _samples(batch: Mapping[str, Any], shape: torch.Size) -> tuple[Tensor | None, list[int]]:
    """The flattened positions that are in a sample (None for all), and each sample's count."""
    if isinstance(tree := batch.get("position_ids"), PrefixTree) and "seq_info" not in batch:
        return None, tree.sample_lengths.tolist()
    seq_info = reading.explicit_boundaries(batch)
    if seq_info is not None and sum(seq_info._given) == shape.numel():
        return None, list(seq_info._given)
    context = _read(dict(batch), shape)
    if context._slices is None or not context._is_packed:
        return None, [shape[1]] * shape[0]
    return context._slices.q_index, list(context._slices.seq_info.lengths)


def _read(arguments: Arguments, shape: torch.Size) -> ForwardContext:
    context = ForwardContext()
    context._shape = shape[0], shape[1]
    reading.read_call(context, arguments, arguments["labels"].device)
    return context
