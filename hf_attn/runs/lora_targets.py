"""What LoRA adapts by default: every linear layer and every expert, and no router."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from copy import copy
from typing import Any

from peft import LoraConfig
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import nn
from transformers import PreTrainedModel

from hf_attn.errors import InputError
from hf_attn.models.parts import PLAIN_DTYPES, in_routers, is_experts, model_parts
from hf_attn.models.widths import layer_widths
from hf_attn.patches.experts import FOUR_BITS
from hf_attn.patches.forwards import origin

MAMBA = re.compile("Mamba|Mixer")  # in the names of its layers' classes


def set_default_targets(
    model: PreTrainedModel, lora: LoraConfig, *, with_towers: bool = False
) -> None:
    """In place of `all-linear`, which peft reads in another way for each family of mixtures."""
    decoder = model_parts(model)[1]
    parts = set((model if with_towers else decoder).modules()) - {model.get_output_embeddings()}
    left_out = in_routers(decoder) | {x for part in parts for x in _cannot_be_adapted(part)}
    left_out |= _with_tied_weights(parts)
    if lora.target_modules != "all-linear" or not (left_out or any(map(is_experts, parts))):
        return
    modules = {path: x for path, x in model.named_modules() if x in parts and x not in left_out}
    lora.target_modules = _endings(x for x in modules if _is_linear(modules[x]))
    if lora.target_parameters is None:
        stacks = {path: names for path in modules if (names := _stacks(modules[path]))}
        _target_stacks(lora, stacks, max(layer.experts for layer in layer_widths(decoder.config)))


def _target_stacks(lora: LoraConfig, stacks: dict[str, list[str]], per_token: int) -> None:
    """`stacks` has the names of their weights, by the experts' paths."""
    chosen = copy(lora)  # peft heeds exclude_modules only for modules, and not for their weights.
    chosen.target_modules = [path.rpartition(".")[2] for path in stacks]
    kept = [path for path in stacks if check_target_module_exists(chosen, path)]
    names = {f"{path}.{name}" for path in kept for name in stacks[path]}
    if not names:
        return
    _refuse_variants(lora)
    lora.target_parameters = _endings(names) if len(kept) == len(stacks) else sorted(names)
    # A token passes k experts, so each gets a k-th of the rank. Its alpha keeps the scale as it is.
    rank, given = max(1, lora.r // max(per_token, 1)), lora.rank_pattern or {}
    share = math.sqrt(rank / lora.r) if lora.use_rslora else rank / lora.r
    unset = (name for name in names if get_pattern_key(list(given), name) not in given)
    patterns = list(map(re.escape, _endings(unset)))
    lora.rank_pattern = given | dict.fromkeys(patterns, rank)
    lora.alpha_pattern = (lora.alpha_pattern or {}) | dict.fromkeys(
        patterns, lora.lora_alpha * share
    )


def set_dropout(model: nn.Module, rate: float) -> None:
    """peft refuses an adapter on experts whose configuration has dropout, even to load it."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.lora_dropout.update({name: nn.Dropout(rate) for name in layer.lora_dropout})


def describe_adapter(model: nn.Module) -> list[str]:
    """What LoRA adapts in a mixture of experts. Nothing for any other model."""
    decoder = model_parts(model)[1]
    layers: dict[str, Any] = {
        path: x for path, x in decoder.named_modules() if isinstance(x, LoraLayer)
    }
    if not (layers and any(map(is_experts, decoder.modules()))):
        return []
    stacks = [x for x in layers.values() if isinstance(x, ParamWrapper) and x.num_experts > 1]
    routers = in_routers(decoder)
    linear = [path for path, x in layers.items() if x not in routers and x not in stacks]
    ranks = " and ".join(map(str, sorted({rank for x in stacks for rank in x.r.values()})))
    parts = sorted({path.rpartition(".")[2] for path in linear})
    parts += [f"the experts, each with rank {ranks}"] if stacks else []
    adapts_routers = not routers.isdisjoint(layers.values())
    parts += ["the routers"] if adapts_routers else []
    adapted = {"the experts": stacks, "the routers": adapts_routers}
    frozen = [name for name, is_adapted in adapted.items() if not is_adapted]
    lines = [f"LoRA adapts {', '.join(parts)}"]
    return lines + ([f"  {' and '.join(frozen)} stay as they are"] if frozen else [])


def _cannot_be_adapted(module: Any) -> Iterable[nn.Module]:
    kind = type(module).__name__
    if MAMBA.search(kind) and hasattr(module, "conv1d"):
        return [module.out_proj]  # Its kernels read the weight, and would pass an adapter by.
    if kind == "LagunaSparseMoeBlock":  # peft garbles these names as it loads an adapter.
        return list(module.shared_experts.modules())
    if kind.startswith("MistralLarge4") and hasattr(module, "experts"):  # and all of these
        return list(module.modules())
    return []


def _with_tied_weights(modules: set[nn.Module]) -> set[nn.Module]:
    """Zamba's layers share one attention block, into which their adapters could not be merged."""
    linear = [module for module in modules if isinstance(module, nn.Linear)]
    users = Counter(id(module.weight) for module in linear)
    return {module for module in linear if users[id(module.weight)] > 1}


def _is_linear(module: nn.Module) -> bool:
    """A family's own subclass may compute something else, as DeepSeek V4's grouped layer does."""
    is_own = origin(type(module).forward).startswith("transformers.models.")
    return isinstance(module, nn.Linear) and not is_own


def _stacks(module: nn.Module) -> list[str]:
    """Weights in FP8 or MXFP4 have scales, of which peft knows nothing."""
    if not is_experts(module):
        return []
    weights = dict(module.named_parameters(recurse=False))
    if any(x.dtype not in PLAIN_DTYPES for x in weights.values()):
        return list(vars(module).get(FOUR_BITS, ()))
    return [name for name, weight in weights.items() if weight.ndim == 3]


def _endings(paths: Iterable[str]) -> list[str]:
    """The last two parts of each path. peft would take a bare `down_proj` for the experts'."""
    ending = re.compile(r"([^.]*[^.\d][^.]*\.)?[^.]*[^.\d][^.]*$")  # A number names too much.
    return sorted({found[0] if (found := ending.search(path)) else path for path in paths})


def _refuse_variants(lora: LoraConfig) -> None:
    variants = {
        "use_dora": lora.use_dora,
        "lora_bias": lora.lora_bias,
        "init_lora_weights": lora.init_lora_weights not in (True, False, "gaussian"),
    }
    for name, is_set in variants.items():
        if is_set:
            raise InputError(
                f"peft cannot adapt experts with this {name}. Leave it out, or leave the experts "
                'as they are: add "target_parameters": [] to --lora_config.'
            )
