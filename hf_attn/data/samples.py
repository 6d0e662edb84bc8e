"""Turning a record into tokens, with labels on what the model should learn to write."""

from typing import Any

from jinja2 import TemplateError

from hf_attn.data.records import Record
from hf_attn.loss.chunked import IGNORE

Sample = dict[str, list[int]]
Span = tuple[int, int]  # characters of the text that the model sees
ROLES = ("system", "developer", "user", "assistant", "tool")


def to_sample(record: Record, tokenizer: Any) -> Sample:
    """`input_ids` and `labels` for a record of `messages`, `prompt` and `completion`, or `text`."""
    try:
        sample = _tokenize({k: v for k, v in record.fields.items() if v is not None}, tokenizer)
    except (ValueError, TemplateError) as error:
        raise ValueError(f"{record.where}: {error}") from error
    if all(label == IGNORE for label in sample["labels"][1:]):
        raise ValueError(f"{record.where}: there is nothing to learn. Add an answer, or remove it.")
    return sample


def _tokenize(fields: dict[str, Any], tokenizer: Any) -> Sample:
    if "messages" in fields and "completion" in fields:
        raise ValueError("it has both messages and a completion. Keep the one to train on.")
    if "messages" in fields:
        return _chat(_messages(fields["messages"]), fields.get("tools"), tokenizer)
    if "prompt" in fields and "completion" in fields:
        if isinstance(fields["prompt"], list) and isinstance(fields["completion"], list):
            prompt = _messages(fields["prompt"])
            messages = prompt + _messages(fields["completion"])
            return _chat(messages, fields.get("tools"), tokenizer, first_target=len(prompt))
        question, answer = _text(fields, "prompt"), _text(fields, "completion")
        if tokenizer.chat_template is None:
            return _plain(question + answer, len(question), tokenizer)
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        return _chat(turns, None, tokenizer)
    if "text" in fields:
        return _plain(_text(fields, "text"), 0, tokenizer)
    raise ValueError(f"expected messages, prompt and completion, or text, but found {list(fields)}")


def _text(fields: dict[str, Any], key: str) -> str:
    value = fields.get(key)
    if not isinstance(value, str):
        raise ValueError(f"{key} must be a string, got {value!r:.60}")
    return value


def _messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not all(isinstance(turn, dict) for turn in messages):
        raise ValueError(
            f"messages must be a list of objects with role and content, got {messages!r:.60}"
        )
    for turn in messages:
        if turn.get("role") not in ROLES:
            raise ValueError(f"a message's role must be one of {ROLES}, got {turn.get('role')!r}")
        if not turn.get("tool_calls"):
            _text(turn, "content")
    return messages


def _plain(text: str, start: int, tokenizer: Any) -> Sample:
    sample = _labelled(text, [(start, len(text))], tokenizer, add_special_tokens=True)
    if (end := tokenizer.eos_token_id) is not None:
        if sample["input_ids"][-1:] == [end]:
            sample["labels"][-1] = end
        else:
            sample["input_ids"].append(end)
            sample["labels"].append(end)
    return sample


def _chat(
    messages: list[dict[str, Any]], tools: Any, tokenizer: Any, first_target: int = 1
) -> Sample:
    """A reply is what the template adds after its generation prompt, so it needs no marks."""
    if tokenizer.chat_template is None:
        raise ValueError("this tokenizer has no chat template. Use prompt and completion, or text.")
    if not messages or messages[0]["role"] == "assistant":
        raise ValueError("a conversation must start with a system or user message")
    template = tokenizer.get_chat_template(tools=tools)
    calls = any(turn.get("tool_calls") for turn in messages)
    if (tools and "tools" not in template) or (calls and "tool_calls" not in template):
        raise ValueError(
            "the chat template would leave out the tools. Use a model that knows tools."
        )

    def render(count: int, *, prompt: bool = False) -> str:
        text: str = tokenizer.apply_chat_template(
            messages[:count], tools=tools, tokenize=False, add_generation_prompt=prompt
        )
        return text

    whole, spans = render(len(messages)), []
    for index, turn in enumerate(messages):
        if turn["role"] == "assistant" and index >= first_target and turn.get("weight") != 0:
            before, after = render(index, prompt=True), render(index + 1).rstrip()
            if not (whole.startswith(before) and whole.startswith(after)):
                raise ValueError(
                    f"the chat template rewrites message {index + 1} once more text follows, so "
                    "its reply cannot be located. Make each reply the end of a record of its own, "
                    "as the completion to a prompt of the messages before it."
                )
            spans.append((len(before), len(after)))
    return _labelled(whole, spans, tokenizer, add_special_tokens=False)  # the template adds them


def _labelled(text: str, spans: list[Span], tokenizer: Any, *, add_special_tokens: bool) -> Sample:
    """A token is a target if any of it lies in a span."""
    text.encode()  # Half a surrogate pair raises here by name, and in the tokenizer without one.
    encoded = tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True)
    # Some tokenizers trim a space out of its token's offsets, which can leave none of it.
    labels = [
        token
        if any(low < end and (start < high or start == end == high) for low, high in spans)
        else IGNORE
        for token, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    ]
    return {"input_ids": list(encoded["input_ids"]), "labels": labels}
