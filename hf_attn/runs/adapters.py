"""Adapters: one that was saved, a new one from the flags, and what LoRA adapts by default."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from copy import copy, deepcopy
from dataclasses import dataclass, fields
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any

import torch
from peft import (
    LoraConfig,
    PeftConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
)
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import AuxiliaryTrainingWrapper, get_pattern_key
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_attn.errors import InputError, as_input_error
from hf_attn.models.parts import PLAIN_DTYPES, in_routers, is_experts, layer_kinds, model_parts
from hf_attn.models.widths import layer_widths
from hf_attn.patches.experts import FOUR_BITS
from hf_attn.patches.forwards import origin
from hf_attn.runs import recipes
from hf_attn.training.checkpoints import with_loadable_keys

if TYPE_CHECKING:  # It would import the data's libraries, which the GPU checks do without.
    from hf_attn.runs.config import RunConfig

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."  # that peft puts before the model's own names
UNREADABLE = (OSError, ValueError, TypeError, KeyError, SafetensorError, UnpicklingError, EOFError)
HAVE_FLAGS = {  # settings of LoraConfig that must not be given twice
    "r": "lora_rank",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "modules_to_save": "lora_modules_to_save",
}


@dataclass(frozen=True, kw_only=True)
class SavedAdapter:
    """An adapter on the disk, ours or another tool's.

    Attributes:
        name: As the user gave it.
        shapes: Those of its weights, by their paths in the model.
    """

    name: str
    folder: Path
    config: PeftConfig
    shapes: dict[str, torch.Size]

    @classmethod
    def read(cls, name: str, folder: Path) -> "SavedAdapter":
        if not (folder / ADAPTER_CONFIG).exists() or not any(folder.glob("adapter_model.*")):
            raise InputError(
                f"cannot read the adapter {name}: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}"
            )
        with as_input_error(f"cannot read the adapter {name}", *UNREADABLE):
            config = PeftConfig.from_pretrained(str(folder))
            weights = load_peft_weights(str(folder), device="cpu")
        if config.is_prompt_learning:
            raise InputError(
                f"{name} holds a learnt prompt. Give an adapter of weights, such as LoRA."
            )
        shapes = {key.removeprefix(KEY_PREFIX): weight.shape for key, weight in weights.items()}
        return cls(name=name, folder=folder, config=config, shapes=shapes)

    @property
    def trained_tokens(self) -> set[int]:
        """The tokens whose embeddings it trains."""
        return _trained_tokens(self.config)

    def resize_embeddings(self, model: Any, vocabulary: int) -> None:
        """Give the model as many as it had in training. `vocabulary` is the tokenizer's size."""
        rows = model.get_input_embeddings().weight.shape[0]
        needed = max(rows, max(self.trained_tokens, default=-1) + 1)
        for layer in (model.get_output_embeddings(), model.get_input_embeddings()):
            path = next(path for path, module in model.named_modules() if module is layer)
            for part in ("", ".base_layer", ".token_adapter.base_layer"):
                saved = self.shapes.get(f"{path}{part}.weight", [needed])[0]
                # Only spare rows can have been cut, and new ones need their embeddings.
                if vocabulary <= saved < rows or layer is model.get_input_embeddings():
                    needed = saved
        if needed < min(rows, vocabulary):
            raise InputError(
                f"the adapter {self.name} does not fit {model.name_or_path}: it has {needed} "
                f"embeddings for {vocabulary} tokens. Give the model that it was trained on."
            )
        if needed != rows:
            model.resize_token_embeddings(needed, mean_resizing=False)
            # New rows began training at the mean, and peft does not always save the frozen ones.
            for layer in (model.get_output_embeddings(), model.get_input_embeddings()):
                for weight in layer.parameters():
                    weight.data[rows:] = weight.data[:rows].mean(0)

    def apply(
        self, model: PreTrainedModel, *, trainable: bool = False, in_place_of_weights: bool = False
    ) -> PeftModel:
        """All of its weights must find their place, and none may be missing.

        Args:
            in_place_of_weights: Its tensors replace the model's, and are not copied into them.
        """
        settings = deepcopy(self.config)
        settings.inference_mode, settings.base_model_name_or_path = not trainable, None
        _check_settings(model, settings)
        problem = f"the adapter {self.name} does not fit {model.name_or_path}"
        with as_input_error(problem, *UNREADABLE):
            adapted: Any = get_peft_model(model, settings, low_cpu_mem_usage=in_place_of_weights)
        with as_input_error(problem, RuntimeError, *UNREADABLE):  # The first is for other shapes.
            report = adapted.load_adapter(
                str(self.folder),
                "default",
                is_trainable=trainable,
                torch_device="cpu",
                low_cpu_mem_usage=in_place_of_weights,
                key_mapping=getattr(model, "_checkpoint_conversion_mapping", {}),
                strict_adapter_check="ignore",
            )
        # With resized embeddings, peft saves a second copy of what was trained in them.
        copies = re.compile(r"\.(modules_to_save|token_adapter)\.")
        stray = [key for key in report.unexpected_keys if not copies.search(key)]
        for keys, what in ((report.missing_keys, "lacks"), (stray, "has no place for")):
            if keys:
                raise InputError(
                    f"{problem}: it {what} {len(keys)} weights, such as "
                    f"{keys[0].removeprefix(KEY_PREFIX)}. Give the model that it was trained on."
                )
        return adapted  # type: ignore[no-any-return]


def _trained_tokens(settings: PeftConfig) -> set[int]:
    rows = getattr(settings, "trainable_token_indices", None) or []
    return set().union(*rows.values()) if isinstance(rows, dict) else set(rows)


def lora_config(config: "RunConfig") -> LoraConfig:
    """What the flags ask for, whatever the model."""
    known = [setting.name for setting in fields(LoraConfig)]
    for name in config.lora_config or ():
        if name in HAVE_FLAGS:
            raise InputError(f"{name} has a flag of its own: use --{HAVE_FLAGS[name]}")
        if name not in known:
            hint = recipes.suggestion(name, known, "It takes the fields of peft's LoraConfig.")
            raise InputError(f"--lora_config has a stray key {name!r}. {hint}")
    names = config.lora_target_modules or ["all-linear"]
    given: dict[str, Any] = {
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha or config.lora_rank,
        "lora_dropout": config.lora_dropout,
        "target_modules": "all-linear" if "all-linear" in names else names,
        "modules_to_save": config.lora_modules_to_save and list(config.lora_modules_to_save),
        "task_type": "CAUSAL_LM",
    }
    with as_input_error("--lora_config", ValueError, TypeError, ImportError):
        return LoraConfig(**given | (config.lora_config or {}))


def with_new_adapter(
    model: PreTrainedModel, config: "RunConfig", lora: LoraConfig, tokens: Collection[int]
) -> PeftModel:
    """`lora` is what the flags ask for, and `tokens` are those whose embeddings are trained too."""
    decoder = model_parts(model)[1]
    paths = {module: path for path, module in model.named_modules()}
    if config.train_vision:
        _exclude(lora, ".*audio.*")
    elif decoder.config is not model.config:
        kept = (re.escape(paths[part]) for part in (decoder, model.get_output_embeddings()))
        _exclude(lora, rf"(?!({'|'.join(kept)})(\.|$)).*")  # such as a vision tower
    named = named_by_flags(model, config)
    if tokens:
        layers, rows = _layers_with_token_rows(model, named), {*tokens, *_trained_tokens(lora)}
        lora.trainable_token_indices = {paths[x]: sorted(rows) for x in layers} or None
    also = set(config.lora_target_modules or ()) - {"all-linear"}
    set_default_targets(model, lora, with_towers=config.train_vision, also=also)
    if lora.target_parameters:  # `set_dropout` sets it in the layers themselves.
        lora.lora_dropout = 0.0
    return initialised(model, lora)


def _exclude(lora: LoraConfig, pattern: str) -> None:
    """Beside what the user excludes, which is a pattern or a list of names."""
    given = lora.exclude_modules or ()
    own = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(x)}" for x in sorted(given)]
    lora.exclude_modules = "|".join([*own, pattern])


def initialised(model: PreTrainedModel, settings: PeftConfig) -> PeftModel:
    """The model with an untrained adapter."""
    settings = deepcopy(settings)
    settings.inference_mode, settings.base_model_name_or_path = False, None
    _check_settings(model, settings)
    refusals = (ValueError, TypeError, NotImplementedError, IndexError, re.error)
    with as_input_error("peft cannot make this adapter", *refusals):
        adapted: Any = get_peft_model(model, settings)
    return adapted  # type: ignore[no-any-return]


def _check_settings(model: PreTrainedModel, settings: PeftConfig) -> None:
    """Refuse what peft would fail on, or accept and then fail to run."""
    whole = tuple(getattr(settings, "modules_to_save", None) or ())
    for path, module in model.named_modules():
        if path.endswith(whole) and not all(x.is_floating_point() for x in module.parameters()):
            raise InputError(
                f"{path} is quantised, so an adapter cannot hold it whole. Load the model "
                "unquantised, or train without it in --lora_modules_to_save."
            )
    layers = sum(stop - start for start, stop in getattr(settings, "layer_replication", None) or ())
    if 0 < len(layer_kinds(model.config.get_text_config())) < layers:
        raise InputError(
            "layer_replication cannot add layers to this model, as peft leaves its config's "
            "layer_types as they are. Save a model with the added layers first."
        )


def named_by_flags(model: nn.Module, config: "RunConfig") -> set[nn.Module]:
    """The modules that LoRA's flags name. peft would pass over a name that matches nothing."""
    modules, named, (root, decoder) = dict(model.named_modules()), set(), model_parts(model)
    of_text = {*decoder.modules(), root.get_output_embeddings()}
    for flag in ("lora_target_modules", "lora_modules_to_save"):
        for name in set(getattr(config, flag) or ()) - {"all-linear"}:
            matching = {x for path, x in modules.items() if f".{path}".endswith(f".{name}")}
            if not matching:
                known = sorted({path.split(".")[-1] for path in modules} - {""})
                listed = ", ".join(each for each in known if not each.isdigit())
                hint = recipes.suggestion(name, known, f"It has {listed}.")
                raise InputError(f"--{flag}: the model has no {name}. {hint}")
            is_frozen = of_text.isdisjoint(matching) and not config.train_vision
            if flag == "lora_target_modules" and is_frozen and decoder.config is not root.config:
                raise InputError(
                    f"--{flag}: {name} is not in the text decoder, and the rest stays frozen. Add "
                    "--train_vision, or leave it out."
                )
            named |= matching
    return named


def _layers_with_token_rows(model: PreTrainedModel, named: set[nn.Module]) -> list[nn.Module]:
    """Those in which single tokens' rows must be trained, as the whole layer is not."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers: list[nn.Module] = [  # Gemma 4 has a second table, of embeddings for each layer.
        layer
        for layer in model_parts(model)[1].modules()
        if isinstance(layer, nn.Embedding) and layer.num_embeddings == embedding.num_embeddings
    ]
    if embedding.weight is not head.weight:  # peft gives a tied head its embeddings' rows.
        layers.append(head)
    elif (embedding in named) != (head in named):
        raise InputError(
            "this model ties its embeddings to its head, so to train the rows of single tokens, "
            "LoRA's flags must name both, such as embed_tokens and lm_head, or neither"
        )
    return [layer for layer in layers if layer not in named]


def set_default_targets(
    model: PreTrainedModel,
    lora: LoraConfig,
    *,
    with_towers: bool = False,
    also: Collection[str] = (),
) -> None:
    """Every linear layer and every expert, no router, and `also` the modules of these names.

    This takes the place of `all-linear`, which peft reads in another way for each mixture.
    """
    decoder = model_parts(model)[1]
    parts = set((model if with_towers else decoder).modules()) - {model.get_output_embeddings()}
    left_out = in_routers(decoder) | _unadaptable(parts)
    if lora.target_modules != "all-linear" or not (also or left_out or any(map(is_experts, parts))):
        return
    modules = {path: x for path, x in model.named_modules() if x in parts and x not in left_out}
    lora.target_modules = [*_endings(x for x in modules if _is_linear(modules[x])), *also]
    if lora.target_parameters is None:
        stacks = {path: names for path in modules if (names := _stacks(modules[path]))}
        _target_experts(lora, stacks, max(x.experts for x in layer_widths(decoder.config)))


def _target_experts(lora: LoraConfig, stacks: dict[str, list[str]], per_token: int) -> None:
    """`stacks` has the names of their weights, by the experts' paths."""
    chosen = copy(lora)  # peft heeds exclude_modules only for modules, and not for their weights.
    chosen.target_modules = [path.rpartition(".")[2] for path in stacks]
    kept = [path for path in stacks if check_target_module_exists(chosen, path)]
    names = {f"{path}.{name}" for path in kept for name in stacks[path]}
    if not names:
        return
    if lora.use_dora or lora.lora_bias or lora.init_lora_weights not in (True, False, "gaussian"):
        raise InputError(
            "peft cannot adapt experts with use_dora, lora_bias or this init_lora_weights. Leave "
            'that out, or leave the experts as they are: add "target_parameters": [] to '
            "--lora_config."
        )
    lora.target_parameters = _endings(names) if len(kept) == len(stacks) else sorted(names)
    # A token passes k experts, so each gets a k-th of the rank. Its alpha keeps the scale as it is.
    rank, given = max(1, lora.r // max(per_token, 1)), lora.rank_pattern or {}
    alpha = lora.lora_alpha * (math.sqrt(rank / lora.r) if lora.use_rslora else rank / lora.r)
    unset = (name for name in names if get_pattern_key(list(given), name) not in given)
    patterns = list(map(re.escape, _endings(unset)))
    lora.rank_pattern = given | dict.fromkeys(patterns, rank)
    lora.alpha_pattern = (lora.alpha_pattern or {}) | dict.fromkeys(patterns, alpha)


def _unadaptable(modules: set[Any]) -> set[nn.Module]:
    # Zamba's layers share one attention block, into which their adapters could not be merged.
    found = sharing_a_weight(modules)
    for module in modules:
        kind = type(module).__name__
        if re.search("Mamba|Mixer", kind) and hasattr(module, "conv1d"):
            # It reads these layers' weights itself, and would pass an adapter by.
            found.update(
                x for name, x in module.named_children() if name in ("out_proj", "dt_proj")
            )
        if kind.startswith("MistralLarge4") and hasattr(module, "experts"):
            found.update(module.modules())  # peft garbles these names as it loads an adapter.
    return found


def sharing_a_weight(modules: set[nn.Module]) -> set[nn.Module]:
    """The linear layers among them whose weight another one has too."""
    linear = [module for module in modules if isinstance(module, nn.Linear)]
    users = Counter(id(module.weight) for module in linear)
    return {module for module in linear if users[id(module.weight)] > 1}


def _is_linear(module: nn.Module) -> bool:
    """A family's own subclass may compute something else, as DeepSeek V4's grouped layer does."""
    is_own = origin(type(module).forward).startswith("transformers.models.")
    return isinstance(module, nn.Linear | Conv1D) and not is_own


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


def set_dropout(model: nn.Module, rate: float) -> None:
    """peft refuses an adapter on experts whose configuration has dropout, even to load it."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.lora_dropout.update({name: nn.Dropout(rate) for name in layer.lora_dropout})


def describe_adapter(model: nn.Module) -> list[str]:
    """What LoRA adapts in the decoder, and which of its matrices it leaves out."""
    decoder = model_parts(model)[1]
    modules: dict[str, Any] = dict(decoder.named_modules())
    layers: dict[str, Any] = {path: x for path, x in modules.items() if isinstance(x, LoraLayer)}
    if not layers:
        return []
    stacks = [x for x in layers.values() if isinstance(x, ParamWrapper) and x.num_experts > 1]
    routers = in_routers(decoder)
    plain = [path for path, x in layers.items() if x not in routers and x not in stacks]
    adapted = sorted({path.rpartition(".")[2] for path in plain})
    trained_whole = [x for x in modules.values() if isinstance(x, AuxiliaryTrainingWrapper)]
    covered = routers.union(*(x.modules() for x in (*layers.values(), *trained_whole)))
    bare = (path for path, x in modules.items() if isinstance(x, nn.Linear) and x not in covered)
    frozen = sorted(set(_endings(bare)) - set(_endings(plain)))
    if stacks:
        ranks = sorted({rank for stack in stacks for rank in stack.r.values()})
        adapted.append(f"the experts, each with rank {_listed(list(map(str, ranks)))}")
    elif any(is_experts(x) and x not in covered for x in modules.values()):
        frozen.append("the experts")
    if routers and routers.isdisjoint(trained_whole):
        (frozen if routers.isdisjoint(layers.values()) else adapted).append("the routers")
    lines = [f"LoRA adapts {', '.join(adapted)}"]
    return [*lines, f"  {_listed(frozen)} stay as they are"] if frozen else lines


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def has_random_start(settings: PeftConfig) -> bool:
    """Whether making the adapter takes a random part out of the base weights."""
    return str(getattr(settings, "init_lora_weights", "")).startswith("pissa_niter")


def random_start(model: nn.Module) -> dict[str, Tensor]:
    """The matrices of a new adapter that has a random start, for `subtract_start`."""
    if not isinstance(model, PeftModel) or not has_random_start(model.active_peft_config):
        return {}
    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    weights = with_loadable_keys(weights, model_parts(model)[0].config.model_type)
    matrix = re.compile(r".*\.lora_([AB]\.weight|embedding_[AB])")
    return {key: x.to("cpu", copy=True) for key, x in weights.items() if matrix.fullmatch(key)}


def subtract_start(folder: Path, start: dict[str, Tensor]) -> None:
    """Rewrite a saved adapter for the base's own weights, as BA - B₀A₀, of twice the rank."""
    weights = load_file(folder / ADAPTER_WEIGHTS)
    for key, initial in start.items():
        is_a = key.removesuffix(".weight").endswith("A")
        weights[key] = torch.cat([weights[key], initial if is_a else -initial], 0 if is_a else 1)
    save_file(weights, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    lora: Any = LoraConfig.from_pretrained(str(folder))
    growth = math.sqrt(2) if lora.use_rslora else 2  # of alpha, so that the scale stays
    lora.init_lora_weights, lora.r, lora.lora_alpha = True, 2 * lora.r, growth * lora.lora_alpha
    lora.rank_pattern = {key: 2 * rank for key, rank in lora.rank_pattern.items()}
    lora.alpha_pattern = {key: growth * alpha for key, alpha in lora.alpha_pattern.items()}
    lora.save_pretrained(str(folder))
