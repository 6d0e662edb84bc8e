"""Refusals and warnings, for what attention alone cannot make exact."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_attn.attention.layout import Tokens, same_sample, upload
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.integration import families
from hf_attn.integration.callers import Caller
from hf_attn.integration.checked import CHECKED

PAD_INSTEAD = "Use a padded batch, one sample a row."
NO_POSITIONS = (
    "depends on absolute positions, and this packed batch has no position_ids. Pass position_ids "
    "that restart with each sample, as PackingCollator does."
)


def is_packed(tokens: Tokens) -> bool:
    """Whether the samples are anything other than the rows."""
    rows = tokens.q_real.sum(axis=1)
    return not np.array_equal(tokens.lengths[tokens.lengths > 0], rows[rows > 0])


def check_model(config: Any, calls: list[Caller]) -> None:
    _warn_if_unchecked(config)
    for module, arguments in calls:
        if (reason := _works_by_row(module)) and _brings_boundaries(arguments):
            raise ValueError(reason)
        routed = arguments.get(
            "output_router_logits", getattr(config, "output_router_logits", False)
        )
        seq_info: Any = arguments.get("seq_info")
        if routed and getattr(seq_info, "_filler", 0) and len(seq_info.lengths) > 1:  # not idle
            _warn(
                "The router loss counts the filler tokens of pad_to_multiple_of. Leave that unset."
            )


def _works_by_row(module: Any) -> str | None:
    """Why this wrapper or head takes each row for one sample, or None."""
    if getattr(module, "_is_replica", False):
        return (
            "nn.DataParallel cannot split a pack, and Trainer would still scale its loss by the "
            "number of GPUs. Launch with torchrun or accelerate, or show the process one GPU."
        )
    if type(module).__name__.endswith(("ForSequenceClassification", "ForMultipleChoice")):
        return f"{type(module).__name__} gives one result a row, not one a sample. {PAD_INSTEAD}"
    if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
        return (
            "prefix and prompt tuning put their virtual tokens once in front of each row, so a "
            f"packed batch cannot be exact. {PAD_INSTEAD} LoRA works with packing."
        )
    if uses_activated_lora(module):
        return f"activated LoRA switches on once a row, not once a sample. {PAD_INSTEAD}"
    return None


def uses_activated_lora(module: Any) -> bool:
    return bool(
        getattr(getattr(module, "active_peft_config", None), "alora_invocation_tokens", None)
    )


def _brings_boundaries(arguments: dict[str, Any]) -> bool:
    if arguments.keys() & {"seq_info", "cu_seq_lens_q", "seq_idx"}:
        return True
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        mask = None
    if mask is not None and mask.max() > 1:
        return True
    if positions is None:
        return False
    if positions.ndim == 3 and len(positions) == 3:  # An image's positions repeat and step back.
        restarts = (positions[..., 1:] == 0).all(dim=0)
    else:
        restarts = (positions[0] if positions.ndim == 3 else positions).diff(dim=-1) < 1
    if mask is not None:
        real = mask[:, -positions.shape[-1] :].bool()
        restarts = restarts & real[:, 1:] & real[:, :-1]
    return bool(restarts.any())


def warn_if_rope_couples(config: Any, tokens: Tokens) -> None:
    lengths = tokens.kv_lengths[tokens.lengths > 0]
    kind, limit = families.length_dependent_rope(config)
    if len(lengths) and lengths.max() > limit:
        affected = lengths.min() <= limit if kind == "longrope" else lengths.min() < lengths.max()
        if affected:
            _warn_rope(kind, limit)


def check_samples(config: Any, calls: list[Caller], tokens: Tokens) -> None:
    if families.minds_left_padding(config) and not tokens.q_real[:, :1].all():
        raise ValueError(
            f"{config.model_type} lets padding on the left change its positions or its state. "
            "Pad on the right, and generate one prompt at a time."
        )
    if not is_packed(tokens):
        return
    stateful = any(getattr(call.module, "_is_stateful", False) for call in calls)
    if reason := families.why_not_packed(config, tokens.q_real.shape[1], stateful=stateful):
        raise ValueError(f"{reason} {PAD_INSTEAD}")
    positioned = not calls or any("position_ids" in call.arguments for call in calls)
    if not positioned and not families.only_distances_matter(config):
        raise ValueError(f"{config.model_type} {NO_POSITIONS}")


def check_compiled(
    config: Any, seq_info: SeqInfo, rows: int, width: int, positions: Tensor | None
) -> None:
    """`check_samples`, reading so little of `seq_info` that a new packing reuses the graph."""
    _warn_if_unchecked(config)
    kind, limit = families.length_dependent_rope(config)
    if width > limit and seq_info._longest[1] > limit:
        _warn_rope(kind, limit)
    if positions is not None and not families.only_distances_matter(config):
        whole_rows = (seq_info.cu_seqlens_q.to(positions.device) % width == 0).all()
        restarts = (positions.diff(dim=-1) != 1).any()
        torch._assert_async(whole_rows | restarts, f"{config.model_type} {NO_POSITIONS}")
    reason = families.why_not_packed(config, width, stateful=False)
    if reason and seq_info.cu_seqlens_q.shape[0] - 1 != rows:
        raise ValueError(f"{reason} {PAD_INSTEAD}")


def check_unpacked_on_cache(new: Tokens) -> None:
    if is_packed(new):
        raise ValueError(
            "this batch is packed, but its cache already holds tokens, and nothing says which "
            "sample they belong to. Start from an empty cache, or pass a seq_info with kv_lengths."
        )


def check_cache(cache: Any, *, continued: bool, packed: bool = False) -> None:
    """A cache keeps no boundaries, so the next token would see every sample in it."""
    if cache is None:
        return
    if not continued:
        cache._hf_attn_holds_pack = packed
    elif getattr(cache, "_hf_attn_holds_pack", False):
        raise ValueError(
            "this cache was filled by a packed batch, and cannot be continued. To generate, pad "
            "the prompts on the left, one a row."
        )


def check_no_leak(tokens: Tokens, mask: Tensor | None, config: Any) -> None:
    """A model that makes its own mask may have let it cross the samples, and used it already."""
    if not is_packed(tokens):
        return
    if mask is not None and mask.ndim == 4 and mask.shape[-1] == tokens.kv_real.shape[1]:
        seen = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2
        real = upload(tokens.q_real, mask.device)[:, None, :, None]
        if not (seen & real & ~same_sample(tokens, mask.device)).any():
            return
    raise ValueError(
        f"{config.model_type} chooses what to attend to by itself, and did so across the samples "
        "of this pack. Pass cu_seq_lens_q and cu_seq_lens_k, which some such models honour, with "
        f"DataCollatorWithFlattening(return_flash_attn_kwargs=True). Or else: {PAD_INSTEAD}"
    )


def warn_general_mask() -> None:
    _warn(
        "This attention mask is more than sample boundaries, causality and a window, so hf_attn "
        "applies it in full. The result is exact, but time and memory grow with the length squared."
    )


def _warn_rope(kind: str, limit: float) -> None:
    _warn(
        f"With {kind} RoPE, a sample longer than {limit} tokens changes the rotary frequencies of "
        "its whole batch, so the other samples differ from running alone. Batch long samples apart."
    )


def _warn_if_unchecked(config: Any) -> None:
    model_type = getattr(config, "model_type", "this model")
    if model_type not in CHECKED:
        _warn(
            f"hf_attn is not known to be exact for {model_type}. Run `hf-attn check MODEL --tiny` "
            "to compare it with eager attention."
        )


@torch.compiler.assume_constant_result  # so that compiled code warns while it is traced
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
