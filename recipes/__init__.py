"""The recipes of `hf-attn train`, as YAML files."""
