"""Which of hf_attn's savings a run gets, from the capabilities that the trainer reads too."""

from torch import nn

from hf_attn.models.capabilities import capabilities
from hf_attn.training.arguments import PackedTrainingArguments

Features = dict[str, str | None]  # for each one, None if the run gets it, and else why not


def features_of(model: nn.Module, args: PackedTrainingArguments) -> Features:
    """The model may be on the meta device."""
    can = capabilities(model)
    unshared = None if args.share_prefixes else "--share_prefixes is false"
    if args.neftune_noise_alpha:  # The model shows this only once training has begun.
        unshared = "NEFTune gives each sample a noise of its own"
    unfused = "label smoothing needs all the logits" if args.label_smoothing_factor else None
    return {
        "packing": can.why_not_pack,
        "shared_prefixes": can.why_not_share or unshared,
        "fused_loss": can.why_not_fuse_loss or unfused,
    }


def describe(features: Features) -> list[str]:
    """
    >>> describe({"packing": None, "fused_loss": "it has its own"})
    ['this run gets: packing', '  no fused loss, as it has its own']
    """
    reasons = {name.replace("_", " "): reason for name, reason in features.items()}
    given = ", ".join(name for name, reason in reasons.items() if reason is None)
    lacking = [f"  no {name}, as {reason}" for name, reason in reasons.items() if reason]
    return [f"this run gets: {given or 'one sample in each forward, without padding'}", *lacking]
