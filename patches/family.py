"""What the patches need to know about a model family, and the options of one `patch` call."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Family:
    """Listing a family allows unpadding and the fused loss; the tests run both on each."""

    attention: str | None = None  # the class that the shared forward stands in for
    mlp: str | None = None  # likewise: down_proj(act_fn(gate_proj(x)) * up_proj(x))
    qk_norm: bool = False  # it has q_norm and k_norm over each head, before the rotation
    recurrent: bool = False  # it has gated delta-rule layers, as `linear_attn`
    logit_scale: str | None = None  # the setting that multiplies the logits
    logit_divisor: str | None = None
    logit_softcap: str | None = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    family: Family | None
    unpad: bool
    fused_loss: bool
    share_prefixes: bool
    cache_name: str  # transformers has renamed past_key_values to cache
