from hf_attn.bench.measure import plot as plot  # TEMP-ALIAS
