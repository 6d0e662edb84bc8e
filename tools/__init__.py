"""Commands for those who develop hf_attn. They are not part of the installed package."""
