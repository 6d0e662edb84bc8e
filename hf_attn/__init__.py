"""Fast, exact packed attention for Hugging Face transformers.

Importing this package registers `attn_implementation="hf_attn"`.
"""

from hf_attn import _checkout  # noqa: F401  (before the patches are imported)
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.dispatch import AttentionContext, run_attention, select_attention_backend
from hf_attn.attention.mode import ForwardMode
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.integration.attention import register as _register
from hf_attn.integration.forward_context import ForwardContext, observe
from hf_attn.packing.collator import PackingCollator
from hf_attn.patches.apply import patch, unpatch

__version__ = "0.1.0"
__all__ = [
    "AttentionConfig",
    "AttentionContext",
    "ForwardContext",
    "ForwardMode",
    "PackingCollator",
    "SeqInfo",
    "observe",
    "patch",
    "run_attention",
    "select_attention_backend",
    "unpatch",
]

_register()
