"""Leaner forms of the layers around attention. They know nothing of transformers."""
