"""What a checkpointed model does in a forward that would not fit its GPU otherwise.

Its layers' inputs wait for backward in host memory, and its norms and MLPs run in tiles of tokens.
Both follow from the forward's token count and one limit, so a layer decides the same way when
checkpointing runs it again.
"""

from torch import Tensor, nn

LIMIT = "_hf_attn_offload_above"


def offload_above(model: nn.Module, tokens: int) -> None:
    """Sets the limit of a patched model. Call it between steps, never before a pending backward."""
    for module in model.modules():
        vars(module)[LIMIT] = tokens


def is_long(module: nn.Module, x: Tensor) -> bool:
    """Whether x, which is [batch, tokens] or [batch, tokens, width], is above the limit."""
    if x.ndim > 3 or LIMIT not in vars(module):
        return False
    return bool(x.shape[:2].numel() > vars(module)[LIMIT])


def needs_tiles(module: nn.Module, x: Tensor) -> bool:
    return x.ndim == 3 and is_long(module, x)
