"""Messages and tools in the spellings people use, rewritten in OpenAI's, as templates expect."""

import json
from collections.abc import Callable, Set
from itertools import groupby
from typing import Any

from hf_attn.data.records import JsonObject, WrittenNumber, is_blank, is_null, parsed, text_of
from hf_attn.data.shapes import columns
from hf_attn.data.shapes.columns import REASONING, TOOLS, switch_of, tidy
from hf_attn.errors import InputError

Message = JsonObject
Tool = JsonObject  # a function's JSON schema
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
PLAIN_ROLES = ("user", "assistant", "system")
KEYS = {"from": "role", "value": "content", "parts": "content", "function_call": "tool_calls"}
# A part is {"type": KIND, ...} or {KIND: ...}. Kinds and keys are compared in their `_bare` form.
TEXTS = ("text", "inputtext", "outputtext", "refusal")
THOUGHTS = ("reasoning", "thinking", "reasoningcontent")
CALLS = ("tooluse", "toolcall", "functioncall")
RESULTS = ("toolresult", "functionresponse", "functioncalloutput")
PICTURES = ("image", "imageurl", "inputimage", "inlinedata")
PICTURE_KEYS = {"type", "image", "image_url", "source", "path", "base64", "detail"}  # in a result
KINDS = (*PICTURES, *TEXTS, *THOUGHTS, *CALLS, *RESULTS)
IMAGE_MARK = "\ufdd0"  # in a message's content, where an image stands. It is no character.
TOOL_CALL_TEXT = "tool_call_text"  # what `left_out` calls a reply's text beside its calls
WRAPPERS = ("tools", "toolSpec", "functionDeclarations", "function_declarations")
ARGUMENTS = ("arguments", "parameters", "args", "input")
MAY_BE_NULL = ("default", "const", "strict", "example")  # in a tool's declaration


def is_message(value: object) -> bool:
    keys = {KEYS.get(tidy(key), tidy(key)) for key in value} if isinstance(value, dict) else set()
    return keys >= {"role", "content"} and keys.isdisjoint(("prompt", "text", "messages"))


def holds_messages(value: object) -> bool:
    """Whether a list or an object is meant as messages, and not as an answer in JSON."""
    items = value if isinstance(value, list) else [value]
    turns = (turn for item in items if isinstance(item, dict) for turn in _turns_in(item))
    return any(is_message(x) or "parts" in x or tidy(str(x.get("role"))) in ROLES for x in turns)


def reasoning_of(reply: Message) -> str:
    """A reply's reasoning, from a key of its own or from the start of its text."""
    for key in REASONING:
        if key in reply and (text := str(reply[key]).strip()):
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


def to_messages(value: object, name: str, left_out: Set[str] = frozenset()) -> list[Message]:
    """The messages in the column called `name`, without the keys and roles that are `left_out`.

    >>> to_messages([{"human": "Tea?", "assistant": "Yes."}], "conversation")
    [{'role': 'user', 'content': 'Tea?'}, {'role': 'assistant', 'content': 'Yes.'}]
    """
    turns = [turn for item in _objects_in(value, name) for turn in _turns_in(item)]
    if len(turns) > MAX_MESSAGES:
        raise InputError(f"{name} is over the limit of {MAX_MESSAGES:,} messages. Split it.")
    if not left_out and all(map(_is_plain, turns)):
        return turns
    messages: list[Message] = []
    for number, turn in enumerate(turns, start=1):
        read = _messages_in(turn, f"message {number} of {name}", left_out)
        if messages and _continues(messages[-1], turn, read[0]):
            earlier = messages.pop()
            calls = earlier.get("tool_calls", []) + read[0].get("tool_calls", [])
            read[0] = earlier | read[0] | {"content": earlier["content"] + read[0]["content"]}
            read[0] |= {"tool_calls": calls} if calls else {}
        messages += read
    return [x for x in _with_results_in_order(messages) if x["role"] not in left_out]


def _is_plain(turn: JsonObject) -> bool:
    return len(turn) == 2 and turn.get("role") in PLAIN_ROLES and type(turn.get("content")) is str


def _turns_in(item: JsonObject) -> list[JsonObject]:
    """An item without a role is the Responses API's, or ms-swift's with the roles as its keys."""
    if item.get("role") is not None:
        return [item]
    if item.get("type") == "function_call":
        return [{"role": "tool_call", "content": item}]
    if item.get("type") == "function_call_output":
        return [{"role": "tool", "content": [item]}]
    if item.get("type") == "reasoning":
        parts = _objects_in(item.get("content") or item.get("summary") or [], "reasoning")
        text = "\n\n".join(text_of(part.get("text"), "reasoning") for part in parts)
        return [{"role": "assistant", "content": "", "reasoning_content": text}] if text else []
    if not (roles := [role for role in ("system", "human", "assistant") if role in item]):
        return [item]
    turns = [{"role": role, "content": item[role]} for role in roles]
    turns[-1] |= {key: value for key, value in item.items() if key not in (*roles, "role")}
    return turns


def _continues(previous: Message, turn: JsonObject, message: Message) -> bool:
    """ms-swift and the Responses API write a reply's reasoning, text and calls one by one.

    A call without a switch follows an earlier call's, but not that of the text.
    """
    if not previous["role"] == message["role"] == "assistant":
        return False
    own, earlier = switch_of(message), switch_of(previous) is not False
    only_reasoning = not previous["content"] and "tool_calls" not in previous
    return bool(only_reasoning and reasoning_of(previous) and not reasoning_of(message)) or (
        turn.get("role") == "tool_call"
        and (own == earlier or (own is None and (earlier or "tool_calls" in previous)))
    )


def _messages_in(turn: JsonObject, name: str, left_out: Set[str]) -> list[Message]:
    """One message, but for the tools' results among its parts, which become their own."""
    message = _renamed(turn, name)
    if message["role"] == "call":
        message.update(role="assistant", tool_calls=message.pop("content", None))
    given, results = message.pop("tool_calls", None), []
    calls = [] if is_blank(given) else _objects_in(given, f"the tool calls of {name}")
    if not calls and "content" not in message:
        raise InputError(f"{name} has no content: {turn!r:.100}. Add it, or remove the message.")
    content, images = message.get("content", ""), []
    if message["role"] == "tool" and not (content and _are_parts(content)):
        content = _as_result(content)
    elif isinstance(content, list):
        parts = _read_parts(content, name)
        content, results, images = parts.pop("content"), parts.pop("results"), parts.pop("images")
        calls = calls + parts.pop("tool_calls")
        message |= parts if parts["reasoning_content"] else {}
    message |= {"tool_calls": [_to_call(call, name) for call in calls]} if calls else {}
    content = text_of(content, f"the content of {name}")
    if isinstance(message.get("images"), list):  # as Ollama has them
        content = IMAGE_MARK * len(message["images"]) + content
        images = message.pop("images") + images
    if images and "images" in left_out:
        content, images = content.replace(IMAGE_MARK, ""), []
    if message["role"] == "assistant" and not left_out.isdisjoint(REASONING):
        left_out, content = {*left_out, *REASONING}, content.rpartition("</think>")[2].lstrip("\n")
    message = {key: value for key, value in message.items() if key not in left_out - {"role"}}
    message["content"] = "" if calls and TOOL_CALL_TEXT in left_out else content
    columns.check_steering(message)
    message = {key: value for key, value in message.items() if key != "images"}
    message |= {"images": images} if images else {}
    for key in filter(columns.SWITCH.fullmatch, message):
        if columns.number_in(message[key]) not in (0, 1):
            raise InputError(f"{name} has the {key} {message[key]!r:.20}. Use 0 or 1.")
    if message["role"] == "assistant" and switch_of(message) is not False:
        columns.check_verdict(message)
    return results if results and not content and not calls else [*results, message]


def _renamed(turn: JsonObject, name: str) -> Message:
    message: Message = {}
    for key, value in turn.items():
        key = KEYS.get(tidy(key), tidy(key))
        if not is_null(value) and message.setdefault(key, value) != value:
            raise InputError(f"{name} has two values for its {key}. Keep one.")
    if message.get("refusal") and is_blank(message.get("content")):  # as OpenAI logs one
        message["content"] = message.pop("refusal")
    role = message.get("role", "user" if "parts" in turn else None)  # which is Gemini's default
    if not isinstance(role, str) or tidy(role) not in ROLES:
        found = f"no role: {turn!r:.60}" if role is None else f"the role {role!r:.40}"
        raise InputError(f"{name} has {found}. Use system, user, assistant or tool.")
    return message | {"role": ROLES[tidy(role)]}


def _read_parts(parts: list[Any], name: str) -> Message:
    """A message's `content`, `reasoning_content`, `tool_calls`, `results` and `images`."""
    found: Message = {"content": "", "reasoning_content": "", "tool_calls": [], "results": []}
    found["images"] = []
    for part in parts:
        kind, body = _opened(part)
        text = _text_in(body)
        if kind in PICTURES:
            found["images"].append(part)
            found["content"] += IMAGE_MARK + ("" if "type" in part else _text_in(part) or "")
        elif kind in CALLS and isinstance(body := parsed(body, f"a call in {name}"), dict):
            found["tool_calls"].append(body)
        elif kind in RESULTS and isinstance(body, dict):
            found["results"].append(_result(body))
        elif text is None or kind not in (*TEXTS, *THOUGHTS):
            raise InputError(
                f"the content of {name} must be text, images, tool calls or results, but has "
                f"{part!r:.60}. Remove that part."
            )
        elif switch_of(part) is False:
            raise InputError(f"{name} has a part that is switched off. Switch whole messages.")
        else:
            is_thought = kind in THOUGHTS or part.get("thought")
            found["reasoning_content" if is_thought else "content"] += text
    return found


def _are_parts(content: object) -> bool:
    """Whether a tool's message holds parts, and not a list that the tool returned."""
    return isinstance(content, list) and all(
        kind in RESULTS
        or (kind in PICTURES and "type" in part and part.keys() <= PICTURE_KEYS)
        or (kind in TEXTS and "type" in part and _text_in(body) is not None)
        for part in content
        for kind, body in [_opened(part)]
    )


def _as_result(value: object) -> str:
    """What a tool returned, as the text that a template shows."""
    is_text = isinstance(value, str | WrittenNumber)
    return str(value) if is_text else json.dumps(value, ensure_ascii=False, default=str)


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


def _result(body: JsonObject) -> JsonObject:
    returned = _pick(body, "response", "content", "output")
    blocks = returned if isinstance(returned, list) and "response" not in body else [returned]
    texts = []
    for block in blocks:
        if isinstance(block, dict) and isinstance(returned, list):
            if (inner := _pick(block, "text", "json")) is None:
                raise InputError(f"a tool's result must be text or JSON, but has {block!r:.60}.")
            block = inner
        texts.append("" if block is None else _as_result(block))
    call = _pick(body, "callid", "id", "tooluseid", "toolcallid")
    result = {"role": "tool", "content": "".join(texts), "name": body.get("name") or ""}
    return result | {"tool_call_id": call} if call else result


def to_tools(value: object) -> list[Tool] | None:
    """The functions that a column declares, as OpenAI, Bedrock, Gemini or Anthropic lists them."""
    tools = []
    for item in [] if is_blank(value) else _objects_in(value, "tools"):
        if "name" not in item and (key := next((key for key in WRAPPERS if key in item), None)):
            tools += to_tools(item[key]) or []
        else:
            tools.append(_as_function(_with_parameters(item)))
    return tools or None


def _objects_in(value: object, name: str) -> list[JsonObject]:
    value = parsed(value, name)
    items = [parsed(x, f"each item of {name}") for x in (value if type(value) is list else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"{name} must be a list of objects, but is {value!r:.60}.")
    return items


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
    return parsed(value, name) if isinstance(value, str) and value.lstrip()[:1] == "{" else value


def _as_function(item: JsonObject) -> JsonObject:
    if "function" in item or "name" not in item:
        return item
    function = {key: value for key, value in item.items() if (key, value) != ("type", "function")}
    ids = [item[key] for key in ("call_id", "toolUseId", "tool_call_id", "id") if item.get(key)]
    return {"type": "function", "function": function} | ({"id": ids[0]} if ids else {})


def _to_call(call: JsonObject, name: str) -> JsonObject:
    """A call in the message called `name`, with its arguments as an object."""
    call = _as_function(call)
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call in {name} has no function name: {call!r:.60}.")
    arguments = next((function[key] for key in ARGUMENTS if key in function), None)
    arguments = {} if is_blank(arguments) else parsed(arguments, f"the arguments in {name}")
    arguments = _object_in(arguments, f"the arguments in {name}")  # if they were encoded twice
    return {**call, "function": {"name": function["name"], "arguments": arguments}}


def _with_results_in_order(messages: list[JsonObject]) -> list[JsonObject]:
    """Give each call an id, and put its result in the same place, which is all that most show."""
    for number, message in enumerate(messages, start=1):
        for index, call in enumerate(message.get("tool_calls", ())):
            call.setdefault("id", f"c{number:04}{index:04}")  # Some templates need 9 characters.
    ordered: list[JsonObject] = []
    calls: list[JsonObject] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        turns = list(run)
        ordered += _matched(turns, calls) if role == "tool" else turns
        calls = [call for turn in turns for call in turn.get("tool_calls", ())]
    return ordered


def _matched(results: list[JsonObject], calls: list[JsonObject]) -> list[JsonObject]:
    """A result finds its call by the id, or else by the name, or else by its turn."""
    waiting, places = list(range(len(calls))), []
    for result in results[: len(calls)]:
        by_id = [n for n in waiting if calls[n]["id"] == result.get("tool_call_id")]
        by_name = [n for n in waiting if calls[n]["function"]["name"] == result.get("name")]
        places.append(place := (by_id or by_name or waiting)[0])
        waiting.remove(place)
        if "tool_call_id" not in result or result.get("name") == "":  # as a part leaves it
            result["name"] = result.get("name") or calls[place]["function"]["name"]
        result.setdefault("tool_call_id", calls[place]["id"])
    if places and max(places) >= len(places):
        raise InputError(
            f"the call of {calls[waiting[0]]['function']['name']} has no result, so a later call's "
            "would be taken for it. Add the result, or remove the call."
        )
    return [results[places.index(place)] for place in sorted(places)] + results[len(places) :]


class UnfilledObject(dict[str, Any]):
    """An object that Arrow has stored as JSON, so that its nulls are its own."""


def was_filled(fields: JsonObject) -> bool:
    """Whether JSON was exported from Arrow: it has nulls in a user's message, or in a schema."""
    for name, value in fields.items():
        if type(value) is list and value and type(first := value[0]) is dict:
            is_prompt = first.get("role") in ("system", "user")
            if _has_null(value if name in TOOLS else first if is_prompt else ()):
                return True
    return False


def _has_null(value: object) -> bool:
    if isinstance(value, dict):
        return any(x is None or _has_null(x) for key, x in value.items() if key not in MAY_BE_NULL)
    return isinstance(value, list) and any(map(_has_null, value))


def unfilled(fields: JsonObject) -> JsonObject:
    """Without the nulls with which Arrow gives each object the keys of all the others.

    A null that was written on purpose looks the same. It stays where a tool requires its key.
    """
    declared = (_without_nulls(fields[name], None, {}) for name in TOOLS if name in fields)
    functions = [tool.get("function") for value in declared for tool in to_tools(value) or ()]
    schemas = {str(x.get("name")): x.get("parameters") for x in functions if isinstance(x, dict)}
    return {
        name: _without_nulls(value, None, {} if name in TOOLS else schemas)
        for name, value in fields.items()
    }


def _without_nulls(value: Any, schema: Any, by_tool: JsonObject) -> Any:
    """`schema` describes this value, and `by_tool` the arguments of each tool."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list) and not (value and isinstance(value[0], int)):  # not token ids
        return [_without_nulls(item, schema.get("items"), by_tool) for item in value]
    if type(value) is not dict:
        return value
    inner = schema.get("properties")
    if not isinstance(inner, dict):
        inner = dict.fromkeys(ARGUMENTS, by_tool.get(str(value.get("name"))))
    required = schema["required"] if isinstance(schema.get("required"), list) else ()
    return {
        key: _without_nulls(item, inner.get(key), by_tool)
        for key, item in value.items()
        if item is not None or key in required
    }
