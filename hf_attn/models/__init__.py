"""What hf_attn knows about model families, and what it can therefore do with a model."""
