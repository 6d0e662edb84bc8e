"""Writing a result: the base's own files, changed only where training changed something."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_import_files

from hf_attn.runs.adapters import ADAPTER_CONFIG
from hf_attn.runs.base_model import (
    GENERATION_CONFIG,
    OTHER_FILES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    BaseModel,
    read_json,
    stop_ids,
)
from hf_attn.runs.tokenizer import PROCESSORS_TEMPLATE, load_tokenizer
from hf_attn.runs.weights import StoredWeights, weight_files

MODEL_CONFIG, TEMPLATE, NAMED_TEMPLATES = (
    "config.json",
    "chat_template.jinja",
    "additional_chat_templates",
)
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
VOCABULARY_SIZES = ("vocab_size", "vocab_size_per_layer_input")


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
    return {name: x for name, x in files.items() if name not in (MODEL_CONFIG, ADAPTER_CONFIG)}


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
    special = {name: getattr(tokenizer, name) for name in SPECIAL_TOKENS}
    if base.stop_tokens:
        special["eos_token"] = base.stop_tokens[0]  # llama.cpp's converter looks only here.
    special = {name: token for name, token in special.items() if token != getattr(stock, name)}
    with _editing(folder / TOKENIZER_CONFIG) as settings:
        settings |= special
    if (folder / "special_tokens_map.json").exists():
        with _editing(folder / "special_tokens_map.json") as settings:
            settings |= special
    with _editing(folder / GENERATION_CONFIG) as settings:
        if not settings and base.stop_tokens:
            ids = vars(base.config.get_text_config())
            settings |= {x: ids[x] for x in (f"{name}_id" for name in SPECIAL_TOKENS) if x in ids}
        if missing := [token for token in _ids(base) if token not in stop_ids(settings)]:
            settings["eos_token_id"] = [*missing, *stop_ids(settings)]
    _name_tokenizer_class(base, folder)


def write_trained_model(base: BaseModel, trained: Path, folder: Path) -> None:
    """A full fine-tune in its base's layout and dtypes, from what the trainer saved in fp32."""
    skeleton = base.skeleton()
    settings = read_json(trained / MODEL_CONFIG)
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
            if base.stop_tokens and (token := _ids(base)[0]) not in stop_ids(settings):
                is_list = isinstance(settings.get("eos_token_id"), list)
                settings["eos_token_id"] = [token, *stop_ids(settings)] if is_list else token
        if is_dequantised:
            whole.pop("quantization_config", None)
            decoder.pop("quantization_config", None)


def _name_tokenizer_class(base: BaseModel, folder: Path) -> None:
    """transformers also goes by a model's name and config, and a result may have neither."""
    name = type(base.tokenizer).__name__
    has_class = "tokenizer_class" in read_json(folder / TOKENIZER_CONFIG)
    has_config = (folder / MODEL_CONFIG).exists()
    load = partial(load_tokenizer, trust_remote_code=base.trust_remote_code)
    if not (has_class or has_config) or type(load(str(folder))).__name__ != name:
        with _editing(folder / TOKENIZER_CONFIG) as settings:
            settings["tokenizer_class"] = name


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


def _ids(base: BaseModel) -> list[int]:
    return [base.tokenizer.get_added_vocab()[token] for token in base.stop_tokens]


@contextmanager
def _editing(file: Path) -> Iterator[dict[str, Any]]:
    """A JSON file's content. The file is written again only if that changes."""
    yield (settings := read_json(file))
    if settings != read_json(file):
        file.write_bytes(f"{json.dumps(settings, indent=2, ensure_ascii=False)}\n".encode())
