"""What a hooked model keeps from one forward pass to the next."""

from dataclasses import dataclass

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from hf_attn.integration.forward_context import Arguments

STATE = "_hf_attn_hooks"
Call = tuple[tuple[object, ...], Arguments]  # as a pre-hook takes and returns it


@dataclass(frozen=True, kw_only=True)
class PatchOptions:
    """See `patch`."""

    unpad: bool
    fused_loss: bool
    share_prefixes: bool


@dataclass(kw_only=True)
class HookState:
    """It lies in the module's own attributes, so copies and pickles of the model have theirs.

    Attributes:
        parameters: The names of the positional parameters of `forward`.
        takes_keywords: Whether `forward` has `**kwargs`.
        backbones: The text backbones inside this model. Empty if it is one itself.
        options: On a backbone, those of `patch`. None if it only has the flag.
    """

    parameters: tuple[str, ...]
    takes_keywords: bool
    backbones: list[PreTrainedModel]
    handles: list[RemovableHandle]
    options: PatchOptions | None = None

    def by_name(self, args: tuple[object, ...], kwargs: Arguments) -> Arguments:
        return {**dict(zip(self.parameters, args, strict=False)), **kwargs}

    def as_call(self, args: tuple[object, ...], arguments: Arguments) -> Call:
        """The inverse of `by_name`, with as many positional arguments as `args` had."""
        names = self.parameters[: len(args)]
        kwargs = {name: value for name, value in arguments.items() if name not in names}
        return (*(arguments.get(name) for name in names), *args[len(names) :]), kwargs


def state_of(module: nn.Module) -> HookState:
    state: HookState = getattr(module, STATE)
    return state


def patch_options(backbone: nn.Module) -> PatchOptions | None:
    return state_of(backbone).options if STATE in vars(backbone) else None
