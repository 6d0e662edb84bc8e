"""Tools: their declarations, their calls and the calls' results, in OpenAI's form."""

from itertools import groupby
from typing import Any

from hf_attn.data.records import JsonObject, is_blank, parsed
from hf_attn.data.shapes.columns import TOOLS
from hf_attn.errors import InputError

Tool = JsonObject  # a function's JSON schema
WRAPPERS = ("tools", "toolSpec", "functionDeclarations", "function_declarations")
ARGUMENTS = ("arguments", "parameters", "args", "input")
MAY_BE_NULL = ("default", "const", "strict", "example")  # in a tool's declaration


def to_tools(value: object) -> list[Tool] | None:
    """The functions that a column declares, as OpenAI, Bedrock, Gemini or Anthropic lists them."""
    tools = []
    for item in [] if is_blank(value) else objects_in(value, "tools"):
        if "name" not in item and (key := next((key for key in WRAPPERS if key in item), None)):
            tools += to_tools(item[key]) or []
        else:
            tools.append(_as_function(_with_parameters(item)))
    return tools or None


def objects_in(value: object, name: str) -> list[JsonObject]:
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


def to_call(call: JsonObject, name: str) -> JsonObject:
    """A call in the message called `name`, with its arguments as an object."""
    call = _as_function(call)
    function = call.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call in {name} has no function name: {call!r:.60}.")
    arguments = next((function[key] for key in ARGUMENTS if key in function), None)
    arguments = {} if is_blank(arguments) else parsed(arguments, f"the arguments in {name}")
    arguments = _object_in(arguments, f"the arguments in {name}")  # if they were encoded twice
    return {**call, "function": {"name": function["name"], "arguments": arguments}}


def with_results_in_order(messages: list[JsonObject]) -> list[JsonObject]:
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
