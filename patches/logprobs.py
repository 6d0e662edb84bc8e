"""`sequence_logprobs`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_attn.attention.layout import upload
from hf_attn.integration.attention import NAME
from hf_attn.integration.reader import explicit_boundaries
from hf_attn.loss.chunked import token_losses
from hf_attn.patches.apply import family_of, has_stock_loss, model_parts
from hf_attn.patches.loss import Job, drop_targets_of_padding, logits_of, shifted, summing_inside


def sequence_logprobs(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """Each sample's summed target log-probability: fp32, differentiable, in the collator's order.

    `batch` comes from `PackingCollator`, or is padded with one sample a row. It holds `labels`.
    As in the fused loss, logits are computed at the targets only, in chunks.
    """
    root, decoder = model_parts(model)
    inputs, seq_info = {**batch, "use_cache": False}, explicit_boundaries(dict(batch))
    if inputs.get("labels") is None:
        raise ValueError("sequence_logprobs needs labels in the batch, with -100 for no target")
    if seq_info is not None and decoder.config._attn_implementation != NAME:
        raise ValueError("a packed batch needs a patched model: call hf_attn.patch(model) first")
    drop_targets_of_padding(inputs)
    targets = shifted(inputs)
    inputs = {name: value for name, value in inputs.items() if "labels" not in name}
    family = family_of(decoder)
    if family is not None and has_stock_loss(root, decoder):
        head, logits = root.get_output_embeddings(), logits_of(root.config, family)
        losses = _chunked(model, decoder, inputs, Job(head, logits, targets, token_losses))
    else:  # Only the model knows what it does to its logits.
        scores = model(**inputs).logits.flatten(0, 1).float()
        losses = F.cross_entropy(scores, targets.flatten().to(scores.device), reduction="none")
    lengths = [targets.shape[1]] * len(targets) if seq_info is None else seq_info._given
    if sum(lengths) != len(losses):
        raise ValueError("the sample boundaries must cover every label, those of padding too")
    sample = upload(np.repeat(np.arange(len(lengths)), lengths), losses.device)
    sums = losses.new_zeros(len(lengths)).index_add(0, sample, -losses)
    return sums[:-1] if seq_info is not None and seq_info._filler else sums


def _chunked(model: nn.Module, decoder: nn.Module, inputs: dict[str, Any], job: Job) -> Tensor:
    """The whole model is called, so that DDP, FSDP and autocast see an ordinary forward."""

    def through_the_head(_: nn.Module, args: Any, output: Any) -> None:
        job.summed(job.head, output[0])

    if hasattr(job.head, "unshard"):
        with summing_inside(job.head, job):
            output = model(**inputs)
    else:
        with decoder.register_forward_hook(through_the_head):
            output = model(**inputs, logits_to_keep=1)
    assert job.total is not None and job.gather_ids is not None
    found = job.total[: len(job.gather_ids)]
    losses = found.new_zeros(len(job.targets)).index_copy(0, job.gather_ids.to(found.device), found)
    if not torch.distributed.is_initialized():
        return losses
    tied: Tensor = losses + output.logits.flatten()[:0].sum()  # They hook their work to the output.
    return tied
