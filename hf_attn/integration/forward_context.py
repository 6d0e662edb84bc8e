"""TEMP-ALIAS"""

from hf_attn.integration.layout import CONTEXT as CONTEXT  # TEMP-ALIAS
from hf_attn.integration.layout import Arguments as Arguments  # TEMP-ALIAS
