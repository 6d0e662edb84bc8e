"""The monkey-patches behind `hf_attn.patch`. Each touches one model, and can be undone."""
