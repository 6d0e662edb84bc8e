"""`hf-attn merge`: an adapter and its base model, saved as one plain model."""

import shutil
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from peft import LoraConfig, PeftConfig
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer, replicate_layers
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_attn.errors import InputError, as_input_error
from hf_attn.models.parts import model_parts
from hf_attn.runs import result, saving
from hf_attn.runs.adapters import SavedAdapter, sharing_a_weight
from hf_attn.runs.base_model import MODEL_CONFIG, BaseModel, load_pretrained, own_class
from hf_attn.runs.config import RunConfig
from hf_attn.runs.folder import reading_of_result
from hf_attn.runs.result import Result
from hf_attn.runs.weights import StoredWeights, weight_files

# These change the base weights as the adapter is made, in ways that only its training knew.
UNREPEATABLE_STARTS = ("astra", "corda", "loftq", "lora_ga")


def merge(config: RunConfig) -> str:
    """Returns how well the saved model matches the base with its adapter."""
    base, folder = BaseModel.open(config, may_be_adapter=True), Path(config.output_dir)
    with result.locked(folder) as was_killed:
        if not was_killed and not result.is_empty(folder):
            raise InputError(f"{folder} is not empty. Choose another --output_dir.")
        reading = reading_of_result(base.own_folder)
        with result.publishing(folder, Result(reading=reading)) as staging:
            return save_merged(base, staging)


def save_merged(base: BaseModel, folder: Path) -> str:
    """Write the merged model into an empty folder, and verify it."""
    base.check_adapters_base()
    placement = saving.wherever_it_fits(base, "auto")
    expected = _predictions(base, placement) if placement else None
    clear_device_cache(garbage_collection=True)
    if base.adapter:
        _write_merged(base, base.adapter, folder)
    else:  # so that a script can merge any run's result
        indexes = base.folder.glob("*model.*.index.json")
        for file in (*base.weight_files, *indexes, base.folder / MODEL_CONFIG):
            shutil.copyfile(file, folder / file.name)
    saving.write_companions(base, folder)
    return saving.verify(folder, base, expected, placement)


def check_mergeable(model: nn.Module, settings: PeftConfig) -> None:
    layers = [x.get_base_layer() for x in model.modules() if isinstance(x, LoraLayer)]
    if getattr(settings, "lora_bias", False) and any(x.bias is None for x in layers):
        reason = "lora_bias adds biases to layers that have none in this model"
    elif not getattr(settings, "layer_replication", None) and sharing_a_weight(set(layers)):
        reason = "it adapts layers in different ways that share one weight"
    elif getattr(settings, "alora_invocation_tokens", None):
        reason = "it is active only after its invocation tokens"
    elif (start := getattr(settings, "init_lora_weights", None)) in UNREPEATABLE_STARTS:
        reason = f"its start, {start}, changed the base weights"
    else:
        return
    raise InputError(f"this adapter cannot be merged, as {reason}. Use it unmerged, with peft.")


class MergedWeights:
    """The weights of a model with an adapter. Each is read and merged in fp32 when it is asked for.

    peft does the merging, so every method that it can merge works. It wraps a skeleton whose
    weights are placeholders that take no memory, and one layer's are filled in at a time.

    Attributes:
        changed: The names of the weights that may differ from the stored ones.
        unreadable: Those of them that are quantised, or missing.
        tied: The names of the embeddings and the head, if the base ties them.
    """

    def __init__(self, base: BaseModel, adapter: SavedAdapter, files: list[Path]) -> None:
        self.skeleton = skeleton = base.skeleton()
        shapes = {name: weight.shape for name, weight in skeleton.state_dict().items()}
        adapter.resize_embeddings(skeleton, len(base.tokenizer))
        self.stored = StoredWeights(files, skeleton)
        self._placeholders = _give_placeholders(skeleton)
        layers = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
        shared = layers[0].weight if layers[0].weight is layers[1].weight else None
        self.tied = [name for name, weight in self._placeholders.items() if weight is shared]

        settings: Any = deepcopy(adapter.config)
        self._start = getattr(settings, "init_lora_weights", None)
        if isinstance(settings, LoraConfig):  # Neither would work on placeholders.
            settings.init_lora_weights, settings.layer_replication = True, None
        replace(adapter, config=settings).apply(skeleton, in_place_of_weights=True)
        check_mergeable(skeleton, adapter.config)
        saved = [layer.weight for layer in layers if layer.weight is not shared]
        if self.tied and len(saved) == 1:  # The adapter holds the tied weight under one name.
            layers[0].weight = layers[1].weight = saved[0]

        self._wrapper_of = {name: _wrapper_around(name, skeleton) for name in self._placeholders}
        self._merged_layer = lru_cache(maxsize=1)(self._merge_layer)
        self.changed = {
            name
            for name, placeholder in self._placeholders.items()
            if self._wrapper_of[name]
            or skeleton.get_parameter(name) is not placeholder
            or placeholder.shape != shapes[name]
        }
        self.unreadable = sorted(name for name in self.changed if not self.stored.has(name))

    def value_of(self, name: str) -> Tensor:
        if path := self._wrapper_of[name]:
            return self._merged_layer(path)[name.removeprefix(f"{path}.")]
        weight = self.skeleton.get_parameter(name)
        return self._stored_value(name) if weight is self._placeholders[name] else weight.detach()

    def _stored_value(self, name: str) -> Tensor:
        """With as many rows as the model now has. New ones start at the mean, as in training."""
        value, rows = self.stored.read(name), self._placeholders[name].shape[:1]
        if value.shape[:1] == rows:
            return value
        return torch.cat([value, value.mean(0).expand(*rows, *value.shape[1:])])[: rows[0]]

    @torch.no_grad()
    def _merge_layer(self, path: str) -> dict[str, Tensor]:
        filled = {
            id(placeholder): nn.Parameter(self._stored_value(name), requires_grad=False)
            for name, placeholder in self._placeholders.items()
            if self._wrapper_of[name] == path
        }
        wrapper: Any = deepcopy(self.skeleton.get_submodule(path), filled)
        if self._start in ("pissa", "olora") and isinstance(wrapper, LoraLinear):
            # These take the adapter's start out of the base weight, whenever peft loads it.
            trained = deepcopy((wrapper.lora_A, wrapper.lora_B))
            if self._start == "pissa":
                wrapper.pissa_init("default", "pissa")
            else:
                wrapper.olora_init("default")
            wrapper.lora_A, wrapper.lora_B = trained
        with as_input_error("peft cannot merge this adapter", NotImplementedError, ValueError):
            if hasattr(wrapper, "unload_and_optionally_merge_module"):
                layer = wrapper.unload_and_optionally_merge_module(True, False, None)
            else:
                wrapper.merge()
                layer = wrapper.get_base_layer()
        return dict(layer.state_dict())


def _predictions(base: BaseModel, options: dict[str, Any]) -> saving.SampleLogits:
    model = base.load(**options)
    new = sorted(base.adapter.trained_tokens)[:8] if base.adapter else []
    encoded = (base.tokenizer.encode(text) or range(3, 11) for text in saving.TEXTS)
    samples = ([*new, *ids][: saving.TOKENS] for ids in encoded)
    return saving.predict(model, samples, torch.bfloat16 if base.is_quantised else model.dtype)


def _write_merged(base: BaseModel, adapter: SavedAdapter, folder: Path) -> None:
    changes = _replicated_settings(base, adapter)
    with result.scratch(folder) as plain:
        merged = None if changes else MergedWeights(base, adapter, base.weight_files)
        is_rebuilt = False
        if merged is None or (base.is_quantised and merged.unreadable):
            config, is_rebuilt = _save_plain_base(base, adapter, changes, plain), True
            merged = MergedWeights(replace(base, config=config), adapter, weight_files(str(plain)))
        if merged.unreadable:
            raise InputError(f"cannot load the model {base.name}: it lacks {merged.unreadable[0]}")
        tied = merged.tied if merged.changed & set(merged.tied) else []
        untied = tied if tied and not torch.equal(*map(merged.value_of, tied)) else []
        merged.stored.write(folder, merged.changed | set(tied), merged.value_of, untied=untied)
    changes |= {"tie_word_embeddings": False} if untied else {}
    saving.write_config(base, merged.skeleton, folder, changes=changes, is_dequantised=is_rebuilt)


def _replicated_settings(base: BaseModel, adapter: SavedAdapter) -> dict[str, object]:
    """What peft's `layer_replication` changes in the decoder's config."""
    if not (ranges := getattr(adapter.config, "layer_replication", None)):
        return {}
    config = base.config.get_text_config()
    layers = [layer for start, stop in ranges for layer in range(start, stop)]
    by_layer = {
        name: [values[layer] for layer in layers]
        for name, values in vars(config).items()
        if "layer" in name and isinstance(values, list) and len(values) == config.num_hidden_layers
    }
    return {"num_hidden_layers": len(layers), **by_layer}


def _save_plain_base(
    base: BaseModel, adapter: SavedAdapter, changes: dict[str, object], folder: Path
) -> PreTrainedConfig:
    """The base dequantised, and with its layers replicated. This holds the whole model."""
    model = load_pretrained(own_class(base.config), base.name, dtype="auto", **base.hub_options)
    if getattr(model, "is_quantized", False):
        problem = f"{base.name} is quantised. Merge into the unquantised model, given as --model"
        with as_input_error(problem, NotImplementedError):
            model.dequantize()
        for path, stock in base.skeleton().named_modules():
            # GPT-2's layers come back as linear ones, whose weights lie the other way round.
            if isinstance(stock, Conv1D) and isinstance(
                layer := model.get_submodule(path), nn.Linear
            ):
                layer.weight.data = layer.weight.data.T.contiguous()
    if changes:
        decoder: Any = model_parts(model)[1]
        replicate_layers(decoder, vars(adapter.config)["layer_replication"])
        for number, block in enumerate(decoder.layers):  # The copies share their weights.
            decoder.layers[number] = deepcopy(block)
        decoder.config.update(changes)
    vars(model).pop("_weight_conversions", None)  # which would quantise it again
    model.generation_config = GenerationConfig()
    model.save_pretrained(folder, max_shard_size="5GB")
    return model.config


def _give_placeholders(skeleton: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Zeros of one element each, by name. On the meta device, peft would drop its own weights."""
    named = dict(skeleton.named_parameters(remove_duplicate=False))
    zeros = {x: nn.Parameter(torch.zeros(()).expand(x.shape), False) for x in named.values()}
    for name, weight in named.items():
        path, _, attribute = name.rpartition(".")
        setattr(skeleton.get_submodule(path), attribute, zeros[weight])
    return {name: zeros[weight] for name, weight in named.items()}


def _wrapper_around(name: str, model: nn.Module) -> str | None:
    """The path of the outermost layer of peft's that holds this weight."""
    paths = accumulate(name.split(".")[:-1], "{}.{}".format)
    wrappers = (BaseTunerLayer, AuxiliaryTrainingWrapper)
    return next((path for path in paths if isinstance(model.get_submodule(path), wrappers)), None)
