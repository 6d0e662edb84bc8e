"""Checks every language model of the installed transformers, tiny, in every way into hf_attn."""
