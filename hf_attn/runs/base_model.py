"""`BaseModel`: the checkpoint that a command starts from, read once. All of it loads, or none."""

import importlib.util
import json
import os
import warnings
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, StrictDataclassError
from safetensors import SafetensorError
from tqdm import tqdm
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from hf_attn.data.chat.template import stop_tokens
from hf_attn.data.images import LazyProcessor
from hf_attn.errors import InputError, as_input_error
from hf_attn.models.parts import AutoClass, auto_class
from hf_attn.patches.four_bit_experts import with_experts
from hf_attn.runs import recipes, weights
from hf_attn.runs.adapters import ADAPTER_CONFIG, SavedAdapter, has_random_start
from hf_attn.runs.config import RunConfig
from hf_attn.runs.result import CONFIGS, RECORD, Result
from hf_attn.runs.tokenizer import customised, load_processor, load_tokenizer, with_tokens
from hf_attn.training import checkpoints
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.objectives.base import Objective
from hf_attn.training.rows import RowReader

# How transformers reports a model that it cannot load.
UNLOADABLE = (OSError, ValueError, KeyError, ImportError, SafetensorError, StrictDataclassError)
MODEL_CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
# The files that belong to a model, beside its weights. Its folder may hold the user's own too.
TOKENIZER_FILES = (
    "tokenizer.json tokenizer_config.json tokenizer.model tokenizer.model.v[0-9] tekken.json "
    "spiece.model sentencepiece.model sentencepiece.bpe.model tiktoken.model *.tiktoken vocab.json "
    "vocab.txt merges.txt bpe.codes added_tokens.json special_tokens_map.json chat_template.jinja "
    "chat_template.json additional_chat_templates/*.jinja"
).split()
OTHER_FILES = (
    "config.json generation_config.json processor_config.json preprocessor_config.json "
    "video_preprocessor_config.json audio_tokenizer_config.json params.json LICEN[CS]E "
    "LICEN[CS]E.md LICEN[CS]E.txt LICENSE-MODEL LICENSE-CODE NOTICE NOTICE.txt USE_POLICY.md"
).split()


@dataclass(frozen=True, kw_only=True)
class BaseModel:
    """A model's files and what they say, without its weights.

    Attributes:
        name: Its absolute path, or its name on the Hub. An adapter records this.
        folder: Where its small files lie on this machine.
        revision: Its commit, if it is from the Hub.
        auto_class: What loads it: the class that it names, unless its adapter was made on another.
        stock_tokenizer: As the model came.
        tokenizer: The adapter's if that has one, with the run's template and tokens.
        stop_tokens: Those that training taught. The first ends a plain reply.
    """

    name: str
    folder: Path
    revision: str | None
    trust_remote_code: bool
    config: PreTrainedConfig
    auto_class: AutoClass
    adapter: SavedAdapter | None
    stock_tokenizer: PreTrainedTokenizerBase
    tokenizer: PreTrainedTokenizerBase
    stop_tokens: tuple[str, ...]

    @classmethod
    def open(
        cls, run: RunConfig, *, may_be_adapter: bool = False, checkpoint: Path | None = None
    ) -> "BaseModel":
        """The model that the settings name, with their adapter, template and tokens.

        Args:
            may_be_adapter: Whether `run.model` may name an adapter, and so imply its base.
            checkpoint: One that training will resume from. The class and the tokens are as then.
        """
        name, folder, adapter = _locate(run, may_be_adapter)
        revision = None if Path(name).is_dir() else folder.name
        trust = {"trust_remote_code": run.trust_remote_code}
        config = _load_config(name, revision=revision, **trust)
        tokenizer = stock = load_tokenizer(name, config=config, revision=revision, **trust)
        if adapter and (adapter.folder / TOKENIZER_CONFIG).exists():
            tokenizer = load_tokenizer(str(adapter.folder), config=config, **trust)
            tokenizer.chat_template = tokenizer.chat_template or stock.chat_template
        model_class = _class_for(config, adapter)
        if checkpoint and (checkpoint / TOKENIZER_CONFIG).exists():
            then = load_tokenizer(str(checkpoint), config=config, **trust)
            own = {*(run.add_tokens or ()), *stop_tokens(then, run.chat_template_kwargs)}
            new = (x for _, x in sorted(then.added_tokens_decoder.items()) if x.content in own)
            tokenizer = with_tokens(tokenizer, new)  # in the order that gives them their ids
        if checkpoint and run.lora_rank:
            model_class = _class_for(config, SavedAdapter.read(str(checkpoint), checkpoint))
        elif checkpoint:
            model_class = own_class(_load_config(str(checkpoint), **trust))
        tokenizer = customised(tokenizer, run)
        return cls(
            name=name,
            folder=folder,
            revision=revision,
            trust_remote_code=run.trust_remote_code,
            config=config,
            auto_class=model_class,
            adapter=adapter,
            stock_tokenizer=stock,
            tokenizer=tokenizer,
            stop_tokens=_taught_by(adapter, folder, tokenizer, run) if adapter else (),
        )

    @property
    def own_folder(self) -> Path:
        """Where the run that made this has left its record, if one did."""
        return self.adapter.folder if self.adapter else self.folder

    @property
    def stop_token_ids(self) -> list[int]:
        added = self.tokenizer.get_added_vocab()
        return [added[token] for token in self.stop_tokens]

    @property
    def hub_options(self) -> dict[str, Any]:
        """For each `from_pretrained` that is given this model's name."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    @property
    def preprocessor(self) -> PreTrainedTokenizerBase | LazyProcessor:
        """What its data is read with: its processor if it sees images, and else its tokenizer."""
        if self.auto_class is not AutoModelForImageTextToText:
            return self.tokenizer
        is_stock = self.tokenizer.chat_template == self.stock_tokenizer.chat_template
        files = sorted(
            [*self.folder.glob("*processor_config.json"), *self.folder.glob("chat_template.*")]
        )
        return LazyProcessor(
            tokenizer=self.tokenizer,
            load=partial(load_processor, self.name, keep_template=is_stock, **self.hub_options),
            identity=ascii([self.config.model_type, is_stock, *map(Path.read_bytes, files)]),
        )

    @cached_property
    def weight_files(self) -> list[Path]:
        if not (files := weights.weight_files(self.name, self.revision)):
            raise InputError(f"cannot load the model {self.name}: it has no {weights.SINGLE}")
        return files

    @cached_property
    def checksum(self) -> int | None:
        """None for quantised weights, which may stand for those that they were made from."""
        return None if self.is_quantised else weights.checksum(self.weight_files)

    @cached_property
    def adapter_checksum(self) -> int | None:
        files = sorted(self.adapter.folder.glob("adapter_model.*")) if self.adapter else []
        return weights.checksum(files) if files else None

    @property
    def is_quantised(self) -> bool:
        return bool(getattr(self.config, "quantization_config", None))

    @property
    def dtype(self) -> torch.dtype:
        """That which its config names."""
        return self.config.dtype if isinstance(self.config.dtype, torch.dtype) else torch.float32

    def has_checksums(self, model: int | None, adapter: int | None) -> bool:
        """Whether it is still what a run started from, as far as these two can tell."""
        is_same_model = None in (model, self.checksum) or model == self.checksum
        return is_same_model and adapter == self.adapter_checksum

    def differs_from_base_of(self, folder: Path) -> bool:
        """Whether the result or the checkpoint in the folder was trained from other weights."""
        recorded = Result.read(folder).base_checksum
        return recorded is not None and self.checksum not in (None, recorded)

    def check_adapters_base(self) -> None:
        """Refuse an adapter that was trained on other weights than these."""
        if self.adapter and has_random_start(self.adapter.config):
            raise InputError(
                f"{self.adapter.name} was trained on what PiSSA's randomised SVD left of the base "
                "weights, and those cannot be made again. Take the result of its run, and not a "
                "checkpoint: resuming a finished run of hf-attn train saves that anew."
            )
        if self.adapter and self.differs_from_base_of(self.adapter.folder):
            raise InputError(
                f"the adapter {self.adapter.name} was trained on other weights than those of "
                f"{self.name}. Name its base with --model, or delete its {RECORD} to use it on "
                "these all the same."
            )

    def row_reader(self, args: PackedTrainingArguments, objective: Objective) -> RowReader:
        config = self.config.get_text_config()
        reader = RowReader.of(config, args.packing_options(), objective.sides)
        grown = len(self.tokenizer) if self.tokenizer is not self.stock_tokenizer else 0
        return replace(reader, vocabulary=max(reader.vocabulary, grown))

    def skeleton(self) -> PreTrainedModel:
        """The modules, in fp32 on the meta device."""
        return _skeleton(self.auto_class, self.config, self.trust_remote_code)

    def load(self, *, trainable: bool = False, **options: Any) -> Any:
        """The model with its adapter, if it has one. `options` go to `from_pretrained`."""
        self.check_adapters_base()
        options |= self.hub_options | {"config": deepcopy(self.config)}
        model = load_pretrained(self.auto_class, self.name, **options)
        if self.adapter is None:
            return model
        self.adapter.resize_embeddings(model, len(self.tokenizer))
        return self.adapter.apply(model, trainable=trainable)


def load_pretrained(model_class: AutoClass, name: str, **options: object) -> PreTrainedModel:
    """transformers would fill a missing weight at random."""
    if "USE_HUB_KERNELS" not in os.environ:  # By default they are fetched in the middle of a run.
        options["use_kernels"] = False
    problem = f"cannot load the model {name}"
    try:
        with as_input_error(problem, *UNLOADABLE):
            loaded: Any = model_class.from_pretrained(
                name, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
    except (RuntimeError, UnpicklingError, EOFError) as error:
        if "conversion" in str(error):
            raise InputError(f"{problem}: its experts or fused layers lack weights") from error
        if isinstance(error, RuntimeError) and "PytorchStreamReader" not in str(error):
            raise
        raise InputError(
            f"{problem}: its weights are damaged. Download or copy them again."
        ) from error
    model, report = loaded
    if lacking := sorted([*report["missing_keys"], *(x[0] for x in report["mismatched_keys"])]):
        raise InputError(
            f"{problem}: {len(lacking)} of the weights that its config.json describes are missing "
            f"or have another shape, such as {lacking[0]}. Download or copy the model again."
        )
    for module in model.modules():
        # bitsandbytes would repack these on a CPU in the first evaluation, beyond training's reach.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model  # type: ignore[no-any-return]


def compute_dtype(args: PackedTrainingArguments) -> torch.dtype:
    """The type that matrix products run in."""
    if args.fp16 and args.device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if args.bf16 else torch.float32


def on_device(run: RunConfig, args: PackedTrainingArguments) -> dict[str, Any]:
    """The options that load frozen weights onto this process's device, in the run's precision."""
    options: dict[str, object] = {"dtype": compute_dtype(args), "device_map": {"": args.device}}
    if not run.load_in_4bit:
        return options
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("4-bit weights need bitsandbytes: pip install 'hf-attn[qlora]'")
    quantisation = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype(args),
    )
    if run.quantise_experts:
        quantisation = with_experts(quantisation)
    return options | {"quantization_config": quantisation}


def own_class(config: PreTrainedConfig) -> AutoClass:
    """The class that a checkpoint names. `AutoModelForCausalLM` may leave a vision tower out."""
    whole: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if whole and whole.__name__ in (config.architectures or [whole.__name__]):
        return AutoModelForImageTextToText
    return auto_class(config)


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    with as_input_error(f"{file} is not valid JSON", ValueError):
        return dict(json.loads(file.read_bytes())) if file.exists() else {}


def stop_ids(settings: dict[str, Any]) -> list[int]:
    """Those that a model's config or its generation config lists."""
    stops = settings.get("eos_token_id")
    return stops if isinstance(stops, list) else [] if stops is None else [stops]


def _locate(run: RunConfig, may_be_adapter: bool) -> tuple[str, Path, SavedAdapter | None]:
    """The whole model's name and folder, and the adapter."""
    name, adapter, revision = run.model, None, run.revision
    if revision and name and Path(name).is_dir():
        raise InputError(f"--revision is for a model on the Hub, and {name} is a folder")
    if run.adapter:
        adapter = SavedAdapter.read(run.adapter, _folder_of(run.adapter, None, "--adapter"))
    else:
        folder = _folder_of(name, revision)
        if may_be_adapter and _holds_adapter(name, folder):
            name, adapter, revision = "", SavedAdapter.read(name, folder), None
    if adapter:
        recorded = adapter.config.base_model_name_or_path
        if not name and (not recorded or _is_missing(recorded)):
            raise InputError(
                f"the base model of {adapter.name}, {recorded}, is not there. Name it with "
                f"--model BASE --adapter {adapter.name}."
            )
        if name in ("", recorded):
            name, revision = str(recorded), revision or adapter.config.revision
        folder = _folder_of(name, revision)
    if _holds_adapter(name, folder):
        raise InputError(
            f"{name} holds an adapter. Give it as --adapter, or give a whole model, as hf-attn "
            "merge saves one."
        )
    return str(folder.absolute()) if Path(name).is_dir() else name, folder, adapter


def _folder_of(name: str, revision: str | None, flag: str = "--model") -> Path:
    """For a name on the Hub, this downloads all but a whole model's weights."""
    if _is_missing(name):
        raise InputError(f"{flag} {name} is not a folder")
    if (path := Path(name)).is_dir():
        _check_finished(path)
        return path
    # A result needs the code that its config names, even if this run does not use it.
    wanted = [*TOKENIZER_FILES, *OTHER_FILES, ADAPTER_CONFIG, "adapter_model.*", "*.py"]
    problem = f"cannot load the model {name}"
    if len(path.parts) == 1 or path.parent.is_dir():
        problem = f"there is no folder {name}, and no model of that name loads from the Hub"
    with as_input_error(problem, *UNLOADABLE):
        try:
            found = snapshot_download(
                name, revision=revision, allow_patterns=wanted, tqdm_class=_NoBar
            )
        except LocalEntryNotFoundError as error:
            # Offline, the cache may have only what transformers loads, and no licence or code.
            if not (found := getattr(error, "snapshot_path", "")):
                raise
            warnings.warn(
                f"hf_attn: going on with the files that are cached. {error}", stacklevel=1
            )
    return Path(found)


def _check_finished(folder: Path) -> None:
    has_result = any((folder / name).exists() for name in CONFIGS)
    if not has_result and recipes.saved_in(folder / recipes.SETTINGS):
        whole = (x for x in checkpoints.numbered(folder) if not checkpoints.damage(x))
        instead = f"\nOr give its last checkpoint, {last}." if (last := next(whole, None)) else ""
        raise InputError(
            f"the run in {folder} is unfinished, so it has no result yet. To finish it: "
            f"{recipes.resume_command(folder)}{instead}"
        )


def _load_config(name: str, **options: Any) -> PreTrainedConfig:
    with as_input_error(f"cannot load the model {name}", *UNLOADABLE):
        try:
            config: PreTrainedConfig = AutoConfig.from_pretrained(name, **options)
        except ValueError as error:
            if "trust_remote_code=True" not in str(error):
                raise
            raise InputError(
                f"{name} needs code of its own to load. Read that code, and add "
                "--trust_remote_code if it may run on this machine."
            ) from error
    return config


class _NoBar(tqdm):  # type: ignore[misc]
    """The Hub would draw bars on every run, even for files that are in the cache."""

    def __init__(self, *given: object, **options: object) -> None:
        options.pop("name", None)
        super().__init__(*given, **options | {"disable": True})


def _is_missing(name: str) -> bool:
    """Whether it can only be a path, and no folder is there. A name on the Hub has one slash."""
    path = Path(name)
    is_path = path.is_absolute() or name.startswith(".") or len(path.parts) > 2 or path.exists()
    return is_path and not path.is_dir()


def _holds_adapter(name: str, folder: Path) -> bool:
    if not (folder / ADAPTER_CONFIG).exists():
        return False
    if weights.weight_files(name, None if Path(name).is_dir() else folder.name):
        raise InputError(
            f"{name} holds both an adapter and a whole model, which may already have that adapter "
            "merged in. Move the adapter_* files to a folder of their own, and give that as "
            "--adapter if they are still to be applied."
        )
    return True


def _class_for(config: PreTrainedConfig, adapter: SavedAdapter | None) -> AutoClass:
    """Of the whole class and the text-only one, that whose modules the adapter's keys name."""
    classes = dict.fromkeys([own_class(config), auto_class(config)])
    if adapter is None or len(classes) == 1:
        return own_class(config)

    def keys_that_fit(model_class: AutoClass) -> int:
        names = _skeleton(model_class, config).state_dict()
        layers = tuple({f"{name.rpartition('.')[0]}." for name in names})
        return sum(key.startswith(layers) for key in adapter.shapes)

    return max(classes, key=keys_that_fit)


def _skeleton(
    model_class: AutoClass, config: PreTrainedConfig, trust: bool = False
) -> PreTrainedModel:
    problem = f"cannot build the model {config.name_or_path}"
    with torch.device("meta"), as_input_error(problem, *UNLOADABLE):
        model: PreTrainedModel = model_class.from_config(
            deepcopy(config), dtype=torch.float32, trust_remote_code=trust
        )
    return model


def _taught_by(
    adapter: SavedAdapter, base: Path, tokenizer: PreTrainedTokenizerBase, run: RunConfig
) -> tuple[str, ...]:
    """The end of a turn, if the adapter's files show that its training taught it to stop there."""
    tag = next(iter(stop_tokens(tokenizer, run.chat_template_kwargs)), None)
    if tag is None or (token := tokenizer.get_added_vocab().get(tag)) is None:
        return ()
    if (adapter.folder / GENERATION_CONFIG).exists():
        stops, stock = (stop_ids(read_json(x / GENERATION_CONFIG)) for x in (adapter.folder, base))
        is_taught = token in stops and (tag == tokenizer.eos_token or token not in stock)
    else:  # a checkpoint of an earlier release, or another tool's adapter
        is_ours = (adapter.folder / checkpoints.STATE).exists()
        is_taught = is_ours or (
            tag == tokenizer.eos_token and (adapter.folder / TOKENIZER_CONFIG).exists()
        )
    return (tag,) if is_taught else ()
