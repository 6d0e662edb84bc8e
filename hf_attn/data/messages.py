"""Conversations in the spellings people use, rewritten as chat templates expect them."""

import json
import math
from typing import Any

from hf_attn.data.columns import is_blank, tidy
from hf_attn.data.records import unpacked
from hf_attn.errors import InputError

Message = dict[str, Any]
MAX_MESSAGES = 2_000
ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
KEYS = {"from": "role", "value": "content", "function_call": "tool_calls"}


def text_of(value: Any, name: str) -> str:
    """A number counts as text, since exports often write an answer such as 42 without quotes."""
    number = type(value) is int or (type(value) is float and math.isfinite(value))
    if not (number or isinstance(value, str)):
        raise InputError(f"{name} must be text, but is {value!r:.60}. Write it as a string.")
    return str(value)


def to_messages(value: Any, name: str) -> list[Message]:
    turns = _objects(value, name)
    if len(turns) > MAX_MESSAGES:
        raise InputError(f"{name} is over the limit of {MAX_MESSAGES:,} messages. Split it.")
    messages: list[Message] = []
    waiting: list[dict[str, Any]] = []  # calls that have no result yet
    for number, turn in enumerate(turns, start=1):
        message = _message(turn, f"message {number} of {name}")
        # Some templates insist on ids of nine characters, which ShareGPT does not have.
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for index, call in enumerate(waiting):
                call.setdefault("id", f"c{number:04}{index:04}")
        elif message["role"] == "tool" and waiting and "tool_call_id" not in message:
            call = waiting.pop(0)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"], **message}
        messages.append(message)
    return messages


def to_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = [] if is_blank(value) else _objects(value, "tools")
    return [_as_function(tool) for tool in tools] or None


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = unpacked(value, name)
    items = value if isinstance(value, list) else [value]
    items = [unpacked(item, f"each item of {name}") for item in items]
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"{name} must be a list of objects, but is {value!r:.60}.")
    return items


def _message(turn: dict[str, Any], name: str) -> Message:
    message: Message = {}
    for key, value in turn.items():
        key = KEYS.get(tidy(key), tidy(key))
        if value is None:
            continue
        if key in message and message[key] != value:
            raise InputError(f"{name} has two values for its {key}. Keep one.")
        message[key] = value
    role = message.get("role")
    if not isinstance(role, str) or tidy(role) not in ROLES:
        raise InputError(f"{name} has the role {role!r:.40}. Use system, user, assistant or tool.")
    message["role"] = ROLES[tidy(role)]
    if message["role"] == "call":
        message.update(role="assistant", tool_calls=message.pop("content", None))
    calls = message.pop("tool_calls", None)
    if not is_blank(calls) and (calls := _objects(calls, f"the tool calls of {name}")):
        message["tool_calls"] = [_call(call, name) for call in calls]
    elif "content" not in message:
        raise InputError(f"{name} has no content: {turn!r:.100}. Add it, or remove the message.")
    content = message.get("content", "")
    if _is_text_parts(content):
        content = "".join(part["text"] for part in content)
    elif message["role"] == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message["content"] = text_of(content, f"the content of {name}")
    if message.get("weight", 1) not in (0, 1, "0", "1"):
        raise InputError(f"{name} has the weight {message['weight']!r:.20}. Use 0 or 1.")
    return message


def _is_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    )


def _call(call: dict[str, Any], name: str) -> dict[str, Any]:
    call = _as_function(call)
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call in {name} has no function name: {call!r:.60}.")
    arguments = function.get("arguments", function.get("parameters"))
    arguments = {} if is_blank(arguments) else unpacked(arguments, f"the arguments in {name}")
    return {**call, "function": {"name": function["name"], "arguments": arguments}}


def _as_function(item: dict[str, Any]) -> dict[str, Any]:
    if "function" in item or "name" not in item:
        return item
    identity = {"id": item["id"]} if "id" in item else {}
    return {"type": "function", "function": item, **identity}
