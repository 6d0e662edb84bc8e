"""`attn_implementation="hf_attn"`: what is registered with transformers, and the entry."""
