"""A run's tokenizer: its chat template, its new tokens, and those at which replies stop."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import TemplateError, TemplateSyntaxError
from tokenizers import AddedToken
from transformers import AutoProcessor, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils.hub import cached_file

from hf_attn.attention.boundaries import Ints
from hf_attn.data.chat.template import ANSWER, QUESTION, SYSTEM, TEMPLATE_ERRORS
from hf_attn.data.images import NEEDS_EXTRA
from hf_attn.errors import InputError, UnsupportedError, as_input_error
from hf_attn.runs.config import RunConfig

if TYPE_CHECKING:
    from datasets import Dataset

PROCESSORS_TEMPLATE = "chat_template.json"  # where older multimodal checkpoints keep theirs
FEWEST_TOKENS = 3  # Without its files, transformers makes up a vocabulary of one or two.
STREAMED_ROWS = 2000  # that are searched for a stop token
TRIAL_CHATS = ([QUESTION, ANSWER], [SYSTEM, QUESTION, ANSWER])  # Some need a system message.


def load_tokenizer(name: str, **options: Any) -> PreTrainedTokenizerBase:
    """That of a folder, or of a name on the Hub. `options` go to `from_pretrained`."""
    # The tokenizers library reports a file that it cannot parse as a bare Exception.
    with as_input_error(f"cannot load the tokenizer of {name}", Exception):
        # Mistral's own class, which tekken.json would bring, has no chat template.
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            name, **{"trust_remote_code": False, **options}, mistral_format=False
        )
    if not tokenizer.chat_template:
        with suppress(OSError):  # Most have none.
            file = cached_file(name, PROCESSORS_TEMPLATE, revision=options.get("revision"))
            tokenizer.chat_template = _read_template(str(file))
    if len(tokenizer) - len(tokenizer.get_added_vocab()) < FEWEST_TOKENS:
        raise InputError(
            f"the tokenizer of {name} has no vocabulary. Copy tokenizer.json there, from where "
            "the model came."
        )
    return tokenizer


def load_processor(name: str, *, keep_template: bool, **options: Any) -> Any:
    """That of a model which sees images. `options` go to `from_pretrained`."""
    try:
        processor = AutoProcessor.from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        lacks = isinstance(error, ImportError) or "torchvision" in str(error).lower()
        fix = NEEDS_EXTRA if lacks else "Copy its files there, from where the model came."
        reason = str(error).strip().partition("\n")[0]
        raise UnsupportedError(f"cannot load the processor of {name}: {reason} {fix}") from error
    processor.chat_template = processor.chat_template if keep_template else None
    return processor


def customised(tokenizer: PreTrainedTokenizerBase, config: RunConfig) -> PreTrainedTokenizerBase:
    """A copy with --chat_template and --add_tokens, or the tokenizer itself without them."""
    if config.chat_template:
        tokenizer = deepcopy(tokenizer)
        tokenizer.chat_template = _read_template(config.chat_template)
        _check_template(tokenizer, config)
    return with_tokens(tokenizer, config.add_tokens or ())


def with_tokens(
    tokenizer: PreTrainedTokenizerBase, tokens: Iterable[str | AddedToken]
) -> PreTrainedTokenizerBase:
    """A copy that has these tokens too. They are found in a text before it is normalised."""
    known = tokenizer.get_added_vocab()
    if new := [token for token in tokens if str(token) not in known]:
        tokenizer = deepcopy(tokenizer)
        tokenizer.add_tokens(
            [AddedToken(x, normalized=False) if isinstance(x, str) else x for x in new]
        )
    return tokenizer


def is_taught(
    tag: str, tokenizer: PreTrainedTokenizerBase, data: "Dataset | Iterable[Any]"
) -> bool:
    """Whether the tag is among the targets of any sample."""
    if (token := tokenizer.get_added_vocab().get(tag)) is not None:
        return any(token in labels for labels in _labels(data))
    return any(tag in tokenizer.decode(labels[labels >= 0].tolist()) for labels in _labels(data))


def _labels(data: Any) -> Iterator[Ints]:
    if not hasattr(data, "with_format"):  # a stream
        yield from (np.array(row["labels"]) for row in islice(data, STREAMED_ROWS))
        return
    columns = [name for name in data.column_names if name.endswith("labels")]
    for table in data.select_columns(columns).with_format("arrow").iter(1000):
        yield from (column.combine_chunks().flatten().to_numpy() for column in table.columns)


def _read_template(name: str) -> Any:
    """One template, or several by their names."""
    file = Path(name)
    if not file.is_file():
        if file.suffix in (".jinja", ".jinja2", ".j2", ".json", ".txt"):
            raise InputError(f"--chat_template {name} is not a file")
        if not (template := load_tokenizer(name).chat_template):
            raise InputError(f"--chat_template {name} is a model without a chat template")
        return template
    with as_input_error(f"--chat_template {name} must be text in UTF-8", UnicodeError, OSError):
        text = file.read_text("utf-8-sig")
    if file.suffix.lower() != ".json":
        return text
    with as_input_error(f"--chat_template {name} is not valid JSON", ValueError):
        saved = json.loads(text)
    template = saved.get("chat_template") if isinstance(saved, dict) else None
    if isinstance(template, list):
        with as_input_error(f"each template in {name} needs a name", TypeError, KeyError):
            return {entry["name"]: entry["template"] for entry in template}
    if template:
        return template
    if (beside := file.with_name("chat_template.jinja")).exists() and "tokenizer" in file.name:
        return _read_template(str(beside))  # where transformers 5 saves a tokenizer's template
    raise InputError(f'--chat_template {name} has no "chat_template" key')


def _check_template(tokenizer: PreTrainedTokenizerBase, config: RunConfig) -> None:
    """Refuse a template that fails on every trial. One that only objects to them may be right."""
    options: dict[str, Any] = {**(config.chat_template_kwargs or {}), "tokenize": False}
    problem = ""
    for chat in TRIAL_CHATS:
        try:
            if (
                ANSWER["content"].lower()
                in str(tokenizer.apply_chat_template(chat, **options)).lower()
            ):
                return
            problem = "it does not write the messages. Is it a Jinja chat template, in UTF-8?"
        except TemplateSyntaxError as error:
            problem = f"line {error.lineno}: {error.message}"
        except TEMPLATE_ERRORS as error:
            if type(error) is TemplateError:  # its own `raise_exception`
                return
            problem = str(error)
    raise InputError(f"the template {config.chat_template} fails: {problem}")
