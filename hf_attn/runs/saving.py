"""Saving a result: the base's own files, changed only where training changed something.

Before it is published, `verify` loads it from the disk and compares it with the trained model.
"""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import get_max_memory
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_import_files

from hf_attn.errors import InputError, ResultError
from hf_attn.runs.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from hf_attn.runs.base_model import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    OTHER_FILES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    BaseModel,
    read_json,
    stop_ids,
)
from hf_attn.runs.config import RunConfig
from hf_attn.runs.tokenizer import PROCESSORS_TEMPLATE, load_tokenizer
from hf_attn.runs.weights import StoredWeights, read_shard, weight_files

TEMPLATE, NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
VOCABULARY_SIZES = ("vocab_size", "vocab_size_per_layer_input")

SAMPLES, TOKENS = 2, 48  # that are compared: the last tokens of each, where the targets are
# The largest difference in a token's logits, as a share of the largest logit.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 0.15}
HEADROOM = 1.2  # of the weights' size, for a forward
TEXTS = (
    "The tide turns twice a day, and the harbour is dry for 3 hours at low water.",
    "def mean(values):\n    return sum(values) / len(values)\n",
)
Placement = dict[str, Any] | None  # the options with which a model loads, if it fits


def write_trained(base: BaseModel, trained: Path, folder: Path) -> None:
    """The adapter that the trainer saved in `trained`, or its fp32 model as the base is stored."""
    if (trained / ADAPTER_CONFIG).exists():
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            shutil.copyfile(trained / name, folder / name)
        return
    skeleton, settings = base.skeleton(), read_json(trained / MODEL_CONFIG)
    rows = settings.get("text_config", settings).get("vocab_size")
    if rows and rows != base.config.get_text_config().vocab_size:
        skeleton.resize_token_embeddings(rows, mean_resizing=False)
    new = StoredWeights(weight_files(str(trained)), skeleton)
    changed = [name for name in skeleton.state_dict() if new.has(name)]
    if base.is_quantised:  # It was dequantised as it loaded.
        new.write(folder, changed, new.read, dtype=base.dtype)
    else:
        StoredWeights(base.weight_files, skeleton).write(folder, changed, new.read)
    write_config(base, skeleton, folder, is_dequantised=base.is_quantised)


def write_config(
    base: BaseModel,
    skeleton: PreTrainedModel,
    folder: Path,
    *,
    changes: Mapping[str, object] = {},
    is_dequantised: bool = False,
) -> None:
    """The base's config.json, with the skeleton's vocabulary and `changes` to its text decoder."""
    old, new = (vars(config.get_text_config()) for config in (base.config, skeleton.config))
    sizes = {name: new[name] for name in VOCABULARY_SIZES if old.get(name) != new.get(name)}
    shutil.copyfile(base.folder / MODEL_CONFIG, folder / MODEL_CONFIG)
    with _editing(folder / MODEL_CONFIG) as whole:
        decoder = whole.get("text_config") or whole
        for name, value in {**sizes, **changes}.items():
            decoder[name] = value
            if name in whole or name == "tie_word_embeddings":
                whole[name] = value
        for settings in (decoder, whole) if stop_ids(whole) else (decoder,):
            if base.stop_tokens and (token := base.stop_token_ids[0]) not in stop_ids(settings):
                is_list = isinstance(settings.get("eos_token_id"), list)
                settings["eos_token_id"] = [token, *stop_ids(settings)] if is_list else token
        if is_dequantised:
            whole.pop("quantization_config", None)
            decoder.pop("quantization_config", None)


def companion_files(base: BaseModel) -> dict[str, Path]:
    """The base's files that every result gets, by their names: all but its weights and config."""
    files = _matching(base.folder, [*TOKENIZER_FILES, *OTHER_FILES])
    files |= _own_code(
        base.folder, [x for name, x in files.items() if name.endswith("config.json")]
    )
    if base.adapter and not _extends(base.tokenizer, base.stock_tokenizer):
        stock = _matching(base.folder, TOKENIZER_FILES)
        files = {name: file for name, file in files.items() if name not in stock}
        files |= _matching(base.adapter.folder, TOKENIZER_FILES)
    if base.adapter:
        files |= _matching(base.adapter.folder, [GENERATION_CONFIG])
    return {name: x for name, x in files.items() if name != MODEL_CONFIG}


def _own_code(folder: Path, configs: list[Path]) -> dict[str, Path]:
    """The modules that these configs name in their `auto_map`, and all that those import."""
    maps = (str(read_json(config).get("auto_map", "")) for config in configs)
    named = _matching(folder, [f"{x}.py" for x in re.findall(r"'(\w+)\.\w+'", " ".join(maps))])
    imported = (Path(x) for file in named.values() for x in get_relative_import_files(file))
    return named | {file.name: file for file in imported}


def _matching(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}


def _extends(tokenizer: PreTrainedTokenizerBase, stock: PreTrainedTokenizerBase) -> bool:
    """Whether it differs from the stock one by no more than added tokens."""
    if tokenizer is stock:
        return True
    vocabulary, known = tokenizer.get_vocab().items(), stock.get_vocab().items()
    return known <= vocabulary and vocabulary - known <= tokenizer.get_added_vocab().items()


def write_companions(base: BaseModel, folder: Path) -> None:
    """The tokenizer, the generation config, a processor's files and the licence.

    A whole model's config.json must be there already.
    """
    for name, file in companion_files(base).items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)
    tokenizer, stock = base.tokenizer, base.stock_tokenizer
    has_new_tokens = tokenizer.added_tokens_decoder.keys() != stock.added_tokens_decoder.keys()
    has_new_template = tokenizer.chat_template != stock.chat_template
    if (has_new_tokens or has_new_template) and (folder / "tekken.json").exists():
        (folder / "tekken.json").unlink()  # It can hold neither, and would be loaded first.
        if not (folder / "tokenizer.json").exists():
            tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    if has_new_tokens:
        _write_added_tokens(tokenizer, folder)
    if has_new_template:
        _write_template(tokenizer.chat_template, folder)
    _write_special_tokens(base, folder)

    # transformers also tells a tokenizer's class by the model's name and config, which may be gone.
    kind = type(tokenizer).__name__
    with _editing(folder / TOKENIZER_CONFIG) as settings:
        can_tell = "tokenizer_class" in settings or (folder / MODEL_CONFIG).exists()
        trust = {"trust_remote_code": base.trust_remote_code}
        if not can_tell or type(load_tokenizer(str(folder), **trust)).__name__ != kind:
            settings["tokenizer_class"] = kind


def _write_special_tokens(base: BaseModel, folder: Path) -> None:
    special = {name: getattr(base.tokenizer, name) for name in SPECIAL_TOKENS}
    if base.stop_tokens:
        special["eos_token"] = base.stop_tokens[0]  # llama.cpp's converter looks only here.
    changed = {name: x for name, x in special.items() if x != getattr(base.stock_tokenizer, name)}
    for file in (folder / TOKENIZER_CONFIG, *folder.glob("special_tokens_map.json")):
        with _editing(file) as settings:
            settings |= changed
    with _editing(folder / GENERATION_CONFIG) as settings:
        if not settings and base.stop_tokens:
            ids = vars(base.config.get_text_config())
            settings |= {x: ids[x] for x in (f"{name}_id" for name in SPECIAL_TOKENS) if x in ids}
        if missing := [token for token in base.stop_token_ids if token not in stop_ids(settings)]:
            settings["eos_token_id"] = [*missing, *stop_ids(settings)]


def _write_added_tokens(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    flags = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
    added = {
        number: {flag: getattr(token, flag) for flag in flags}
        for number, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    if has_one_file := (folder / "tokenizer.json").exists():
        with _editing(folder / "tokenizer.json") as settings:
            known = {entry["id"] for entry in settings["added_tokens"]}
            settings["added_tokens"] += [{"id": n, **x} for n, x in added.items() if n not in known]
    with _editing(folder / TOKENIZER_CONFIG) as settings:
        if "added_tokens_decoder" in settings or not has_one_file:
            listed = settings.get("added_tokens_decoder", {})
            settings["added_tokens_decoder"] = {str(n): x for n, x in added.items()} | listed
    if (folder / "added_tokens.json").exists():
        with _editing(folder / "added_tokens.json") as settings:
            first = min(settings.values(), default=tokenizer.vocab_size)
            settings |= {token["content"]: n for n, token in added.items() if n >= first}


def _write_template(template: str | dict[str, str], folder: Path) -> None:
    """Also wherever the base keeps its own, since programs look in different places first."""
    shutil.rmtree(folder / NAMED_TEMPLATES, ignore_errors=True)
    (folder / TEMPLATE).unlink(missing_ok=True)
    named = template if isinstance(template, dict) else {"default": template}
    for name, text in named.items():
        file = folder / (TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja")
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(text.encode())
    listed = [{"name": name, "template": text} for name, text in named.items()]
    for name in (TOKENIZER_CONFIG, PROCESSORS_TEMPLATE, "processor_config.json"):
        with _editing(folder / name) as settings:
            if "chat_template" in settings:
                settings["chat_template"] = listed if named is template else template


@contextmanager
def _editing(file: Path) -> Iterator[dict[str, Any]]:
    """A JSON file's content. The file is written again only if that changes."""
    yield (settings := read_json(file))
    if settings != read_json(file):
        file.write_bytes(f"{json.dumps(settings, indent=2, ensure_ascii=False)}\n".encode())


@dataclass(frozen=True)
class SampleLogits:
    """A model's logits for a few samples, and the coarsest dtype that went into them."""

    samples: list[list[int]]
    logits: Tensor
    dtype: torch.dtype


@torch.no_grad()
def predict(model: Any, samples: Iterable[list[int]], dtype: torch.dtype) -> SampleLogits:
    """With transformers' own attention, one sample at a time. A sharded model needs every rank."""
    samples = [ids[-TOKENS:] for ids in islice(samples, SAMPLES)]
    model.eval()
    inputs = (torch.tensor([ids], device=model.device) for ids in samples)
    logits = [model(input_ids=ids, use_cache=False).logits[0].float().cpu() for ids in inputs]
    return SampleLogits(samples, torch.cat(logits), dtype)


def wherever_it_fits(base: BaseModel, dtype: torch.dtype | str) -> Placement:
    """Over this machine's accelerators, or else on the host. None if neither has room now."""
    growth = dtype.itemsize / base.dtype.itemsize if isinstance(dtype, torch.dtype) else 1
    needed = HEADROOM * growth * sum(file.stat().st_size for file in base.weight_files)
    accelerators = get_max_memory()
    host = accelerators.pop("cpu", 0)
    if needed < sum(accelerators.values()):
        return {"dtype": dtype, "device_map": "auto", "max_memory": accelerators}
    return {"dtype": dtype} if needed < host else None


def verify(folder: Path, base: BaseModel, expected: SampleLogits | None, where: Placement) -> str:
    """How well the result in the folder matches, in words. It raises if that is beyond rounding.

    A model that there is no room to run is only loaded without its values.
    """
    try:
        config = RunConfig(model=str(folder), trust_remote_code=base.trust_remote_code)
        saved = BaseModel.open(config, may_be_adapter=True)
        _compare_tokenizers(saved, base)
        if expected is None or where is None:
            if saved.adapter is None:
                saved.load(device_map="meta")
            return "is too large to run"
        found = predict(saved.load(**where), expected.samples, expected.dtype).logits
    except InputError as error:
        raise ResultError(f"the saved result does not load: {error}") from error
    if found.shape != expected.logits.shape:
        raise ResultError("the saved model has another vocabulary than the trained one")
    shares = (found - expected.logits).abs().amax(1) / expected.logits.abs().amax(1)
    # Not the worst token's: rounding alone can send a token to another expert.
    difference = shares.nan_to_num(torch.inf).median().item()
    dtypes = {expected.dtype}
    if saved.adapter is None:
        dtypes |= {x.dtype for file in saved.weight_files for x in read_shard(file).values()}
    coarsest = max((*dtypes, torch.float32), key=lambda dtype: TOLERANCES.get(dtype, 0))
    tolerance = TOLERANCES[coarsest]
    if not difference <= tolerance:
        raise ResultError(
            f"the saved result's logits differ from the trained model's by {difference:.1e}, and "
            f"rounding explains only {tolerance:.0e}"
        )
    rounding = f", up to {str(coarsest).removeprefix('torch.')} rounding" if difference else ""
    return f"gives the trained model's logits{rounding}"


def _compare_tokenizers(saved: BaseModel, trained: BaseModel) -> None:
    new = trained.tokenizer.get_added_vocab().keys() - trained.stock_tokenizer.get_added_vocab()
    texts = [*TEXTS, *(f"a{token}b" for token in (*trained.stop_tokens, *new))]
    found, expected = (
        (x.tokenizer(texts, add_special_tokens=False).input_ids, x.tokenizer.chat_template)
        for x in (saved, trained)
    )
    if found != expected:
        raise ResultError("the saved tokenizer reads text otherwise than that of training")
