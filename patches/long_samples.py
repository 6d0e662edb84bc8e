"""TEMP-ALIAS"""

from hf_attn.patches.lean_layers import is_long as is_long  # TEMP-ALIAS
from hf_attn.patches.lean_layers import offload_above as offload_above  # TEMP-ALIAS
