"""Conversations in the spellings people use, rewritten as chat templates expect them."""

import math
from collections.abc import Callable

from hf_attn.data.columns import is_blank, tidy
from hf_attn.data.parts import are_parts, as_result, read_parts
from hf_attn.data.records import JsonObject, unpacked
from hf_attn.errors import InputError

Message = JsonObject
Tool = JsonObject  # a function's JSON schema, in OpenAI's form
MAX_MESSAGES = 2_000
ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
    **dict.fromkeys(["function_response", "tool_response"], "tool"),
}
KEYS = {"from": "role", "value": "content", "parts": "content", "function_call": "tool_calls"}
REASONING = ("reasoning_content", "reasoning", "thinking")
# The keys with which a file says whether a reply is learnt, and the value that says it is.
SWITCHES = {
    **dict.fromkeys(["weight", "loss", "loss_weight", "loss_mask", "step_loss_mask"], True),
    **dict.fromkeys(["train", "training", "trainable"], True),
    "masked": False,
}
KNOWN_KEYS = {"role", "content", "name", "tool_calls", *REASONING, *SWITCHES}
TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


def text_of(value: object, name: str) -> str:
    """A number counts as text, since exports often write an answer such as 42 without quotes."""
    number = type(value) is int or (type(value) is float and math.isfinite(value))
    if not (number or isinstance(value, str)):
        raise InputError(f"{name} must be text, but is {value!r:.60}. Write it as a string.")
    return str(value)


def truth_of(value: object) -> bool | None:
    """What a yes-or-no value says, however it is spelled. None if it is something else.

    >>> truth_of("FALSE"), truth_of(1), truth_of(0.5)
    (False, True, None)
    """
    return TRUTH.get(str(value).strip().lower())


def switch_of(message: Message) -> bool | None:
    """Whether the file wants this message learnt. None if it does not say."""
    says = [truth_of(message[key]) == SWITCHES[key] for key in message if key in SWITCHES]
    return all(says) if says else None


def reasoning_of(reply: Message) -> str:
    """A reply's reasoning, from a key of its own or from the start of its text."""
    for key in REASONING:
        if text := str(reply.get(key, "")).strip():
            return text
    thought, closed, _ = str(reply["content"]).partition("</think>")
    return thought.rpartition("<think>")[2].strip() if closed else ""


def with_calls(message: Message, change: Callable[[JsonObject, int], object]) -> Message:
    """A copy of the message, with the function of each call changed. Calls count from 1."""
    if "tool_calls" not in message:
        return dict(message)
    calls = enumerate(message["tool_calls"], start=1)
    changed = [{**call, "function": change(call["function"], number)} for number, call in calls]
    return {**message, "tool_calls": changed}


def to_messages(value: object, name: str) -> list[Message]:
    """The messages in the column called `name`.

    >>> to_messages([{"human": "Tea?", "assistant": "Yes."}], "conversation")
    [{'role': 'user', 'content': 'Tea?'}, {'role': 'assistant', 'content': 'Yes.'}]
    """
    turns = [turn for item in _objects(value, name) for turn in _turns_in(item)]
    if len(turns) > MAX_MESSAGES:
        raise InputError(f"{name} is over the limit of {MAX_MESSAGES:,} messages. Split it.")
    messages: list[Message] = []
    for number, turn in enumerate(turns, start=1):
        read = _messages_in(turn, f"message {number} of {name}")
        if messages and _continues(messages[-1], turn, read[0]):
            messages[-1].setdefault("tool_calls", []).extend(read[0]["tool_calls"])
        else:
            messages += read
    _match_results(messages)
    return messages


def to_tools(value: object) -> list[Tool] | None:
    """The functions that a column declares, as OpenAI, Bedrock, Gemini or Anthropic lists them."""
    tools = []
    for item in [] if is_blank(value) else _objects(value, "tools"):
        inner = ("tools", "toolSpec", "functionDeclarations", "function_declarations")
        if "name" not in item and (key := next((key for key in inner if key in item), None)):
            tools += to_tools(item[key]) or []
        else:
            tools.append(_as_function(_with_parameters(item)))
    return tools or None


def _with_parameters(tool: Tool) -> Tool:
    """The tool with its schema as an object under `parameters`."""
    if isinstance(tool.get("function"), dict):
        return {**tool, "function": _with_parameters(tool["function"])}
    renamed = {}
    for key, value in tool.items():
        if key == "inputSchema" and isinstance(value, dict):
            value = value.get("json", value)
        if key in ("parameters", "input_schema", "inputSchema"):
            key, value = "parameters", _object_in(value, "a tool's parameters")
        renamed[key] = value
    return renamed


def _object_in(value: object, name: str) -> object:
    return unpacked(value, name) if isinstance(value, str) and value.lstrip()[:1] == "{" else value


def _objects(value: object, name: str) -> list[JsonObject]:
    value = unpacked(value, name)
    items = value if isinstance(value, list) else [value]
    items = [unpacked(item, f"each item of {name}") for item in items]
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"{name} must be a list of objects, but is {value!r:.60}.")
    return items


def _turns_in(item: JsonObject) -> list[JsonObject]:
    """ms-swift writes a question and its reply as one object, with the roles as its keys."""
    if "role" in item or not (roles := [r for r in ("system", "human", "assistant") if r in item]):
        return [item]
    turns = [{"role": role, "content": item[role]} for role in roles]
    turns[-1] |= {key: value for key, value in item.items() if key not in roles}
    return turns


def _continues(previous: Message, turn: JsonObject, message: Message) -> bool:
    """ms-swift writes each call of a reply as a message of its own, after the reply's text.

    A call without a switch follows an earlier call's, but not that of the text.
    """
    own, earlier = switch_of(message), switch_of(previous) is not False
    return (
        turn.get("role") == "tool_call"
        and "tool_calls" in message
        and previous["role"] == "assistant"
        and KNOWN_KEYS.issuperset(message)
        and (own == earlier or (own is None and (earlier or "tool_calls" in previous)))
    )


def _messages_in(turn: JsonObject, name: str) -> list[Message]:
    """One message, but for the tools' results among its parts, which become their own."""
    message = _renamed(turn, name)
    if message["role"] == "call":
        message.update(role="assistant", tool_calls=message.pop("content", None))
    given = message.pop("tool_calls", None)
    calls = [] if is_blank(given) else _objects(given, f"the tool calls of {name}")
    if not calls and "content" not in message:
        raise InputError(f"{name} has no content: {turn!r:.100}. Add it, or remove the message.")
    content, results = message.get("content", ""), []
    if message["role"] == "tool" and not are_parts(content):
        content = as_result(content)
    elif isinstance(content, list):
        parts = read_parts(content, name)
        content, calls, results = parts.text, calls + parts.calls, parts.results
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        # A switch on one part cannot be honoured. Under this name it is reported as unknown.
        message |= {f"content.{key}": value for key, value in parts.other_keys.items()}
    if calls:
        message["tool_calls"] = [_call(call, name) for call in calls]
    message["content"] = text_of(content, f"the content of {name}")
    return results if results and not content and not calls else [*results, message]


def _renamed(turn: JsonObject, name: str) -> Message:
    message: Message = {}
    for key, value in turn.items():
        key = KEYS.get(tidy(key), tidy(key))
        if value is None:
            continue
        if key in message and message[key] != value:
            raise InputError(f"{name} has two values for its {key}. Keep one.")
        if key in SWITCHES and truth_of(value) is None:
            raise InputError(f"{name} has the {key} {value!r:.20}. Use 0 or 1.")
        message[key] = value
    role = message.get("role", "user" if "parts" in turn else None)  # which is Gemini's default
    if not isinstance(role, str) or tidy(role) not in ROLES:
        raise InputError(f"{name} has the role {role!r:.40}. Use system, user, assistant or tool.")
    message["role"] = ROLES[tidy(role)]
    return message


def _match_results(messages: list[Message]) -> None:
    """Give each call an id, and each result the id and the name of the call that it answers."""
    waiting: list[JsonObject] = []
    for number, message in enumerate(messages, start=1):
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for index, call in enumerate(waiting):
                call.setdefault(
                    "id", f"c{number:04}{index:04}"
                )  # Some templates need 9 characters.
        elif message["role"] == "tool" and waiting:
            if "tool_call_id" in message:
                if message.get("name", "") is not None:  # Only a part leaves its name open.
                    continue
                fits = (call for call in waiting if call["id"] == message["tool_call_id"])
            else:
                fits = (x for x in waiting if message.get("name") in (None, x["function"]["name"]))
            waiting.remove(call := next(fits, waiting[0]))
            message.setdefault("tool_call_id", call["id"])
            message["name"] = message.get("name") or call["function"]["name"]
        elif message.get("name", "") is None:
            del message["name"]


def _call(call: JsonObject, name: str) -> JsonObject:
    call = _as_function(call)
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call in {name} has no function name: {call!r:.60}.")
    keys = ("arguments", "parameters", "args")
    arguments = next((function[key] for key in keys if key in function), None)
    arguments = {} if is_blank(arguments) else unpacked(arguments, f"the arguments in {name}")
    arguments = _object_in(arguments, f"the arguments in {name}")  # if they were encoded twice
    return {**call, "function": {"name": function["name"], "arguments": arguments}}


def _as_function(item: JsonObject) -> JsonObject:
    if "function" in item or "name" not in item:
        return item
    identity = {"id": item["id"]} if "id" in item else {}
    return {"type": "function", "function": item, **identity}
