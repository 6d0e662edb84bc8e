"""The log-probabilities of a batch's targets, for each token and for each sample."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_attn.attention.boundaries import upload
from hf_attn.errors import InputError, UnsupportedError
from hf_attn.integration import entry, reading
from hf_attn.integration.entry import STATE
from hf_attn.integration.layout import NAME, Arguments, request_in
from hf_attn.loss.chunked import IGNORE_INDEX, token_losses
from hf_attn.models.capabilities import why_row_wise
from hf_attn.models.parts import model_parts
from hf_attn.packing.prefix_tree import PrefixTree
from hf_attn.patches.forwards import has_foreign_forward, has_foreign_hooks
from hf_attn.patches.fused_loss import (
    TargetScorer,
    can_fuse,
    drop_targets_of_padding,
    shifted_labels,
)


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
    places, lengths = _samples(batch)
    sample = upload(np.repeat(np.arange(len(lengths)), lengths), logprobs.device)
    values = logprobs.flatten() if places is None else logprobs.flatten()[places]
    sums = logprobs.new_zeros(len(lengths)).index_add(0, sample, values)
    if (remote := request_in(batch).remote) is not None:
        return remote.sum_slices(sums)
    seq_info = batch.get("seq_info")
    return sums[:-1] if seq_info is not None and seq_info.segments.filler else sums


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
        entry.attach(model)  # Without the flag, they do nothing but hand over the hidden states.
    by_row = any(map(why_row_wise, model.modules())) or "adapter_names" in arguments
    changed = has_foreign_forward(root) or has_foreign_hooks(root) or has_foreign_hooks(model)
    if by_row or changed or not can_fuse(root):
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
    labels, known = arguments["labels"], request_in(arguments).targets
    if arguments.get("shift_labels") is not None or (known is not None and known.are_of(labels)):
        return
    places, lengths = _samples(arguments)
    counts = np.array(lengths)
    starts = upload((counts.cumsum() - counts)[counts > 0], labels.device)
    starts = starts if places is None else places[starts]
    arguments["labels"] = labels.flatten().index_fill(0, starts, IGNORE_INDEX).view_as(labels)


def _is_packed(arguments: Arguments) -> bool:
    has_tree = isinstance(arguments.get("position_ids"), PrefixTree)
    if has_tree or arguments.get("seq_info") is not None:
        return True
    return reading.read_layout(arguments, arguments["labels"]).is_packed


def _samples(batch: Mapping[str, Any]) -> tuple[Tensor | None, list[int]]:
    """The flattened positions that are in a sample (None for all), and each sample's count."""
    if isinstance(tree := batch.get("position_ids"), PrefixTree) and "seq_info" not in batch:
        return None, tree.sample_lengths.tolist()
    labels, seq_info = shifted_labels(dict(batch)), reading.explicit_boundaries(batch)
    if seq_info is not None and sum(seq_info.segments.sample_lengths) == labels.numel():
        return None, list(seq_info.segments.sample_lengths)
    layout = reading.read_layout(batch, labels)
    if layout.slices is None or not layout.is_packed:
        return None, [labels.shape[1]] * labels.shape[0]
    return layout.slices.q_index, list(layout.slices.seq_info.lengths)
