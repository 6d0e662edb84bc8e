"""The tokenizer that a command's settings name, with its chat template and its new tokens."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils.hub import has_file

from hf_attn.data.chat.template import TEMPLATE_ERRORS
from hf_attn.data.shapes.messages import Message
from hf_attn.errors import InputError, as_input_error
from hf_attn.runs.settings import RunSettings

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "2468"}  # digits, which no filter of a template changes
ANSWER = {"role": "assistant", "content": "1357"}
TRIAL_CHATS = ([QUESTION, ANSWER], [SYSTEM, QUESTION, ANSWER])  # Some need a system message.


def load_tokenizer(run: RunSettings) -> PreTrainedTokenizerBase:
    """An adapter's own tokenizer, if it has one, or else the model's."""
    has_own = run.adapter and has_file(run.adapter, "tokenizer_config.json")
    tokenizer = _tokenizer_of(str(run.adapter) if has_own else run.model)
    if run.chat_template:
        tokenizer.chat_template = _read_template(run.chat_template)
        _check_template(tokenizer, run)
    known = tokenizer.get_added_vocab()
    if new := [token for token in run.add_tokens or () if token not in known]:
        tokenizer.add_tokens(list(new))
    return tokenizer


def render(
    tokenizer: PreTrainedTokenizerBase, run: RunSettings, chat: list[Message], *, prompt: bool
) -> str:
    options: dict[str, Any] = {"tokenize": False, "add_generation_prompt": prompt}
    return str(tokenizer.apply_chat_template(chat, **(run.chat_template_kwargs or {}) | options))


def end_of_turn(tokenizer: PreTrainedTokenizerBase, run: RunSettings) -> str | None:
    """The tag that the chat template puts right after a reply, such as `<|im_end|>`."""
    for chat in TRIAL_CHATS if tokenizer.chat_template else ():
        with suppress(*TEMPLATE_ERRORS):
            text = render(tokenizer, run, chat, prompt=False)
            if text.rstrip().endswith(ANSWER["content"]):  # GLM stops at the next turn's header.
                text = render(tokenizer, run, [*chat, QUESTION], prompt=False)
            _, found, rest = text.rpartition(ANSWER["content"])
            tags = [tag for tag in tokenizer.get_added_vocab() if rest.lstrip().startswith(tag)]
            tags = tags or re.findall(r"^\s*(<[^<>\s]+>)", rest)
            return max(tags, key=len) if found and tags else None
    return None


def _tokenizer_of(name: str) -> PreTrainedTokenizerBase:
    unloadable = (OSError, ValueError, KeyError, ImportError)
    with as_input_error(f"cannot load the tokenizer of {name}", *unloadable):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(name)
    return tokenizer


def _read_template(name: str) -> Any:
    """One template, or several by their names."""
    file = Path(name)
    if not file.is_file():
        if file.suffix in (".jinja", ".jinja2", ".j2", ".json", ".txt"):
            raise InputError(f"--chat_template {name} is not a file")
        if not (template := _tokenizer_of(name).chat_template):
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


def _check_template(tokenizer: PreTrainedTokenizerBase, run: RunSettings) -> None:
    """Refuse a template that fails on every trial. One that only objects to them may be right."""
    problem = ""
    for chat in TRIAL_CHATS:
        try:
            if ANSWER["content"] in render(tokenizer, run, chat, prompt=False):
                return
            problem = "it does not write the messages. Is it a Jinja chat template, in UTF-8?"
        except TemplateSyntaxError as error:
            problem = f"line {error.lineno}: {error.message}"
        except TEMPLATE_ERRORS as error:
            if type(error) is TemplateError:  # its own `raise_exception`
                return
            problem = str(error)
    raise InputError(f"the template {run.chat_template} fails: {problem}")
