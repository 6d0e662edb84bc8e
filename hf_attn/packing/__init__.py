"""Putting samples into packs."""
