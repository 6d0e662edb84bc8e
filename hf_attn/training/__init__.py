"""The trainer, its arguments, and the loader that plans its steps."""
