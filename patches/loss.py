"""TEMP-ALIAS"""

from hf_attn.patches.fused_loss import TargetScorer as TargetScorer  # TEMP-ALIAS
from hf_attn.patches.fused_loss import can_fuse as can_fuse  # TEMP-ALIAS
from hf_attn.patches.fused_loss import has_known_forward as has_known_forward  # TEMP-ALIAS
from hf_attn.patches.fused_loss import shifted_labels as shifted_labels  # TEMP-ALIAS
