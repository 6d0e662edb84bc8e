"""Columns that no shape reads. Most are metadata, but some say that the sample is not as meant."""

import re
from collections.abc import Iterator, Set
from functools import lru_cache

from hf_attn.data.records import JsonObject, is_blank
from hf_attn.errors import InputError

SWITCH = re.compile(  # says whether a record or a reply is learnt
    r"((sample|example|row|loss|train)_)?weight|loss|(step_)?loss_mask|train(ing|able)?|learn"
    r"|(is_)?desirable|(?P<off>masked|skip|ignore|exclude|undesirable)"
)
VERDICT = re.compile(r"labels?|kto_tag|(is_)?correct|reward|advantage")  # 0 or less: a bad answer
MEDIA = re.compile(r"(chosen_|rejected_)?(image|img|audio|video)s?(_(url|path|file)s?)?")
STEERING = re.compile(r"train_(on\w*|turns|detail)|\w+_to_train|(?!special)(\w+_)?(masks?|weights)")
BOUNDARIES = re.compile(r"lengths|\w+_(seq_lens|seqlens|boundaries)|positions|input_pos|doc_ids")
GROUNDS = re.compile(  # what an answer may rest on
    r"(context|passage|document|paragraph|article|choice|option|ending|candidate|hint)s?"
    r"|answer_(choices|options)|(choice|option)_?[a-e1-5]|op[a-d]|[b-d]|story|table|schema"
    r"|evidence|background|support|\w+_context|input|instructions?|history|tools|functions"
    r"|system(_?prompt|_message|_?instruction)?"
)
ASKED = re.compile(r"prompt|question|query")
REASONED = re.compile(r"reasoning(_content)?|thinking|rationale|solution|(\w+_)?cot")
ANSWERED = re.compile(r"completion|answer|output|response")
REPLIED = re.compile(r"completion|response")  # where `answer` may be a reference to grade by
NEEDED_BY = {  # for each kind of shape, the columns without which its sample is not whole
    "tokens": [BOUNDARIES],
    "chat": [GROUNDS, REPLIED, re.compile("reasoning_content|thinking")],
    "pair": [GROUNDS, ASKED],
    "exchange": [GROUNDS, ASKED, REASONED, REPLIED],
    "text": [GROUNDS, ASKED, REASONED, ANSWERED],
}
TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@lru_cache(maxsize=1024)
def may_matter(name: str) -> bool:
    """Whether a column of this name has to be looked at, even if no shape reads it."""
    kinds = (SWITCH, VERDICT, MEDIA, STEERING, BOUNDARIES, GROUNDS, REASONED)
    return any(kind.fullmatch(name) for kind in kinds)


def number_in(value: object) -> float | None:
    """A number or a yes-or-no, however it is spelled. None for anything else."""
    text = "" if isinstance(value, list | dict) else str(value).strip().lower()
    return float(text) if re.fullmatch(r"-?\d*\.?\d+(e[+-]?\d+)?", text) else TRUTH.get(text)


def switch_of(fields: JsonObject) -> bool | None:
    """Whether the file wants this record or message learnt. None if it does not say."""
    says = []
    for name in filter(may_matter, fields):
        if not (switch := SWITCH.fullmatch(name)) or (number := number_in(fields[name])) is None:
            continue
        if number in (0, 1):
            says.append(bool(number) != bool(switch["off"]))
        elif name.endswith("weight"):
            raise _refusal(name, f"is {fields[name]}, but what is learnt weighs 1. Use 0 or 1")
    return all(says) if says else None


def check_steering(fields: JsonObject) -> None:
    """Refuse a record or a message that has media, or that picks its targets in its own way."""
    for name in filter(may_matter, fields):
        if is_blank(value := fields[name]):
            continue
        if MEDIA.fullmatch(name):
            raise _refusal(name, "holds media, and only a chat's images are read. Remove such rows")
        if STEERING.fullmatch(name) and not (SWITCH.fullmatch(name) and number_in(value) in (0, 1)):
            raise _refusal(name, "may say what to learn, in a form that is not read. Convert it")


def check_verdict(fields: JsonObject) -> None:
    """Refuse a record or a reply that is marked as bad."""
    for name in filter(VERDICT.fullmatch, fields):
        if (number := number_in(fields[name])) is not None and number <= 0:
            verdict = str(fields[name]).lower()
            raise _refusal(name, f"is {verdict}, which may mark a bad answer. Remove such rows")


def check_unused(fields: JsonObject, kind: str, sample: str, used: Set[str]) -> None:
    """Refuse a sample of this `kind` of shape if one of the remaining `fields` belongs in it."""
    check_steering(fields)
    if kind in ("chat", "exchange"):
        check_verdict(fields)
    for name, value in fields.items():
        needed = any(pattern.fullmatch(name) for pattern in NEEDED_BY[kind])
        if needed and not all(text.strip() in sample for text in _texts_in(value)):
            fix = _how_to_map(name, used) if kind == "exchange" else "Convert it"
            raise _refusal(name, f"is not part of the sample, which may rest on it. {fix}")


def _how_to_map(name: str, used: Set[str]) -> str:
    """A mapping replaces the column of that name, so it must not suggest one that is in use."""
    if REPLIED.fullmatch(name):
        free = sorted(filter(ANSWERED.fullmatch, used))
    elif REASONED.fullmatch(name):
        free = ["reasoning_content"]
    else:
        free = sorted({"context", "input"} - used)
    return f"Map it, as in --columns {free[0]}={name}" if free else "Convert it"


def _refusal(name: str, problem_and_fix: str) -> InputError:
    return InputError(f"{name} {problem_and_fix}, or do without it: --columns {name}=")


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(str(item) if isinstance(item, int | float) else item)
