"""A message's content in parts, as Bedrock, Gemini, Anthropic and LLaMA-Factory write it."""

import json
from dataclasses import dataclass, field
from typing import Any

from hf_attn.data.records import JsonObject, unpacked
from hf_attn.errors import InputError

# A part is {"type": KIND, ...} or {KIND: ...}. Kinds and keys are compared in their `_bare` form.
TEXTS = ("text", "inputtext", "outputtext")
THOUGHTS = ("reasoning", "thinking", "reasoningcontent")
CALLS = ("tooluse", "toolcall", "functioncall")
RESULTS = ("toolresult", "functionresponse")
KINDS = (*TEXTS, *THOUGHTS, *CALLS, *RESULTS)
IDS = ("id", "tooluseid", "toolcallid")


@dataclass(kw_only=True)
class Content:
    """A message's parts, sorted by what they are."""

    text: str = ""
    reasoning: str = ""
    calls: list[JsonObject] = field(default_factory=list)
    results: list[JsonObject] = field(default_factory=list)  # as messages of the role "tool"
    other_keys: JsonObject = field(default_factory=dict)  # that lie beside a text


def read_parts(parts: list[Any], name: str) -> Content:
    """Sort the parts of the message called `name`. Images, audio and the like are refused.

    >>> read_parts([{"text": "Hm.", "thought": True}, {"type": "text", "value": "Yes."}], "it").text
    'Yes.'
    """
    content = Content()
    for part in parts:
        kind, body = _opened(part)
        text = _text_in(body)
        if kind in CALLS and isinstance(body := unpacked(body, f"a call in {name}"), dict):
            content.calls.append(_call(body))
        elif kind in RESULTS and isinstance(body, dict):
            content.results.append(_result(body))
        elif text is None or kind not in (*TEXTS, *THOUGHTS):
            raise InputError(
                f"the content of {name} must be text, tool calls or their results, but has "
                f"{part!r:.60}. Remove that part."
            )
        elif kind in THOUGHTS or part.get("thought"):
            content.reasoning += text
        else:
            content.text += text
            content.other_keys |= {
                k: v for k, v in part.items() if k not in ("type", "text", "value")
            }
    return content


def are_parts(content: object) -> bool:
    """Whether a tool's message holds parts, and not a list that the tool returned."""
    return isinstance(content, list) and all(
        kind in RESULTS or (kind in TEXTS and "type" in part and _text_in(body) is not None)
        for part in content
        for kind, body in [_opened(part)]
    )


def as_result(value: object) -> str:
    """What a tool returned, as the text that a template shows."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _bare(key: object) -> str:
    return str(key).replace("_", "").lower()


def _pick(body: JsonObject, *keys: str) -> Any:
    """The value under the first of these keys that the object has."""
    found = {_bare(key): value for key, value in body.items() if value is not None}
    return next((found[key] for key in keys if key in found), None)


def _opened(part: object) -> tuple[str, Any]:
    """A part's kind, and what it holds."""
    if not isinstance(part, dict):
        return "", None
    if "type" in part:
        kind = _bare(part["type"])
        body = _pick(part, kind, "value")
        return kind, part if body is None else body
    kind = next((kind for kind in KINDS if _pick(part, kind) is not None), "")
    return kind, _pick(part, kind)


def _text_in(body: object) -> str | None:
    while isinstance(body, dict):
        body = _pick(body, "text", "reasoningtext")
    return body if isinstance(body, str) else None


def _call(body: JsonObject) -> JsonObject:
    arguments = _pick(body, "arguments", "args", "input", "parameters")
    identity = {"id": found} if (found := _pick(body, *IDS)) else {}
    return {"name": body.get("name"), "arguments": arguments, **identity}


def _result(body: JsonObject) -> JsonObject:
    returned = _pick(body, "response", "content")
    blocks = returned if isinstance(returned, list) and "response" not in body else [returned]
    texts = []
    for block in blocks:
        if isinstance(block, dict) and isinstance(returned, list):
            if (inner := _pick(block, "text", "json")) is None:
                raise InputError(f"a tool's result must be text or JSON, but has {block!r:.60}.")
            block = inner
        texts.append("" if block is None else as_result(block))
    identity = {"tool_call_id": found} if (found := _pick(body, *IDS)) else {}
    return {"role": "tool", "content": "".join(texts), "name": body.get("name"), **identity}
