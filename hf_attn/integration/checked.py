"""The model types that the sweep found exact, or refused where they cannot be."""

CHECKED = frozenset("llama mistral qwen2 qwen3".split())
