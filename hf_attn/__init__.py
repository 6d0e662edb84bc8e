"""Fast, exact packed attention for Hugging Face transformers.

Importing this package registers `attn_implementation="hf_attn"`.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from hf_attn import _checkout  # noqa: F401  (before the patches are imported)
from hf_attn.attention.attention_config import AttentionConfig
from hf_attn.attention.dispatch import AttentionContext, run_attention, select_attention_backend
from hf_attn.attention.seq_info import ForwardMode, SeqInfo
from hf_attn.errors import UnsupportedError
from hf_attn.integration.attention_function import register as _register
from hf_attn.integration.observe import ForwardContext, observe
from hf_attn.packing.collator import PackingCollator
from hf_attn.parallel.metadata import DPMetadata
from hf_attn.patches.apply import patch, unpatch
from hf_attn.patches.logprobs import sequence_logprobs, token_logprobs
from hf_attn.patches.trainers import patch_trainer

if _TYPE_CHECKING:
    from hf_attn.data.load import load_samples
    from hf_attn.grids.info import GridInfo
    from hf_attn.grids.neighborhood import neighborhood_attention
    from hf_attn.grids.positions import multimodal_position_ids
    from hf_attn.training.arguments import PackedTrainingArguments
    from hf_attn.training.loader import PackedLoader
    from hf_attn.training.trainer import PackedTrainer

_register()

# Imported on first use: Trainer and datasets take seconds, and text needs no grids.
_LAZY = {
    "GridInfo": "grids.info",
    "PackedLoader": "training.loader",
    "PackedTrainer": "training.trainer",
    "PackedTrainingArguments": "training.arguments",
    "load_samples": "data.load",
    "multimodal_position_ids": "grids.positions",
    "neighborhood_attention": "grids.neighborhood",
}

__version__ = "0.1.0"
__all__ = [
    "AttentionConfig",
    "AttentionContext",
    "DPMetadata",
    "ForwardContext",
    "ForwardMode",
    "GridInfo",
    "PackedLoader",
    "PackedTrainer",
    "PackedTrainingArguments",
    "PackingCollator",
    "SeqInfo",
    "UnsupportedError",
    "load_samples",
    "multimodal_position_ids",
    "neighborhood_attention",
    "observe",
    "patch",
    "patch_trainer",
    "run_attention",
    "select_attention_backend",
    "sequence_logprobs",
    "token_logprobs",
    "unpatch",
]


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'hf_attn' has no attribute {name!r}")
    return getattr(_import_module(f"hf_attn.{_LAZY[name]}"), name)
