"""Losses that never hold all the logits."""
