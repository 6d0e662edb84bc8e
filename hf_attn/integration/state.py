"""TEMP-ALIAS"""

from hf_attn.integration.entry import patch_options as patch_options  # TEMP-ALIAS
from hf_attn.integration.layout import Call as Call  # TEMP-ALIAS
