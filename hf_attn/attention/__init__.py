"""Attention over packed, padded and plain batches. Knows torch and the kernel libraries only."""
