"""The errors that hf_attn raises on purpose. Any other exception is a bug, ours or a library's."""


class InputError(ValueError):
    """A mistake in the user's data, settings or files. The message names the cause and the fix."""


class UnsupportedError(InputError):
    """This model or batch cannot be computed exactly. The message says why, and what to do."""
