"""The keywords under which per-forward state travels through a model to its attention layers."""

OBSERVERS = "hf_attn_observers"  # `observe`'s callbacks
GATHER_IDS = "hf_attn_gather_ids"  # the positions that the fused loss needs logits for
PREPARED = "hf_attn_prepared"  # the patch made this pack, and saw to positions and recurrent layers
MEMO = "hf_attn_memo"  # a dict for the layers to share, where there is no mask to keep one on
PIECES = "hf_attn_pieces"  # the boundaries of a vision tower's images and windows
SHARED_KEYS = "hf_attn_shared_keys"  # where each segment's keys lie, if segments share them
DP_METADATA = "hf_attn_dp_metadata"  # the step's `DPMetadata`
