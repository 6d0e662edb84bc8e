"""Proofs that users can run: kernels against a reference, models against eager attention."""
