"""Putting the entry's hooks on a model, as it is built, switched to the flag or patched."""

import inspect
from functools import wraps

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from hf_attn.errors import UnsupportedError
from hf_attn.integration import entry, indexers, towers
from hf_attn.integration.entry import STATE, HookState, state_of
from hf_attn.integration.layout import NAME
from hf_attn.models.parts import text_backbones, why_never_called


def attach_to_new_models() -> None:
    """From now on, every model that takes the flag gets the hooks."""
    nn.modules.module.register_module_module_registration_hook(_on_registration)
    switch = PreTrainedModel.set_attn_implementation

    @wraps(switch)
    def set_attn_implementation(model: PreTrainedModel, *args: object, **kwargs: object) -> None:
        switch(model, *args, **kwargs)  # type: ignore[arg-type]
        if _has_flag(model):
            attach(model)

    PreTrainedModel.set_attn_implementation = set_attn_implementation  # type: ignore[method-assign,assignment]


def attach(model: nn.Module) -> None:
    """Hook the text backbones in `model`, and the models around them. Twice is as once."""
    for module in model.modules():
        if _is_model(module):
            _hook(module, text_backbones(module))
    for backbone in text_backbones(model):
        state_of(backbone).handles += indexers.hook(backbone.config, backbone)


def detach(model: nn.Module) -> None:
    for module in model.modules():
        if STATE in vars(module):
            for handle in vars(module).pop(STATE).handles:
                handle.remove()


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """torch calls this for each submodule of any module, just before the parent holds it."""
    if child is None or not _is_model(parent):
        return
    if isinstance(parent, PreTrainedModel):
        if not _has_flag(parent):
            return
        _refuse_if_never_called(parent)
        towers.hook_if_tower(parent, name, child)
        backbones = text_backbones(parent)
        if inner := text_backbones(child):
            backbones = [x for x in backbones if x is not parent] + inner
        _hook(parent, backbones)
        if backbones == [parent]:
            state_of(parent).handles += indexers.hook(parent.config, child)
    elif name == "base_model":
        _hook(parent, [x for x in text_backbones(child) if STATE in vars(x)])


def _hook(module: nn.Module, backbones: list[PreTrainedModel]) -> None:
    """A model that is being built looks like a backbone until it gets one, so this may change."""
    inner = [backbone for backbone in backbones if backbone is not module]
    state: HookState | None = vars(module).get(STATE)
    if state is not None and bool(state.backbones) == bool(inner) and backbones:
        state.backbones = inner
        return
    for handle in vars(module).pop(STATE).handles if state else ():
        handle.remove()
    if not backbones:
        return
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    if inner:
        handles = [module.register_forward_pre_hook(entry.enter_outer, with_kwargs=True)]
    else:
        handles = [
            module.register_forward_pre_hook(entry.enter, with_kwargs=True),
            module.register_forward_hook(entry.leave, with_kwargs=True, prepend=True),
        ]
    vars(module)[STATE] = HookState(
        parameters=tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD),
        takes_keywords=any(x.kind is x.VAR_KEYWORD for x in parameters),
        backbones=inner,
        handles=handles,
    )


def _is_model(module: nn.Module) -> bool:
    """Whether it is a transformers model or a `PeftModel`."""
    return isinstance(module, PreTrainedModel) or hasattr(type(module), "active_peft_config")


def _has_flag(model: PreTrainedModel) -> bool:
    if (config := vars(model).get("config")) is None:
        return False
    configs = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    return any(getattr(each, "_attn_implementation", None) == NAME for each in configs)


def _refuse_if_never_called(model: PreTrainedModel) -> None:
    """Such a language model would accept a packed batch, and mix the samples."""
    config, cls = model.config, type(model)
    if not isinstance(model, GenerationMixin) or not cls.__module__.startswith("transformers"):
        return
    # A composite's text model comes from another file.
    if config.get_text_config() is config and (problem := why_never_called(model)):
        raise UnsupportedError(
            f'{cls.__name__} {problem}, so attn_implementation="hf_attn" would do nothing and '
            "packed samples would see each other. Load it without the flag, and do not pack."
        )
