"""`Conversation`: what a record of messages, a prompt with its answer, or a preference pair says.

Whatever reads a column removes it from the record's fields, so that the rest can be checked.
"""

import re
from collections.abc import Sequence, Set
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from hf_attn.data.records import JsonObject, is_blank, parsed, text_of
from hf_attn.data.shapes.columns import ALL_SHAPES, REASONING, SYSTEM, TOOLS, Shape, number_in
from hf_attn.data.shapes.messages import (
    ROLES,
    Message,
    Tool,
    holds_messages,
    reasoning_of,
    to_messages,
    to_tools,
)
from hf_attn.errors import InputError

CHATS = tuple(shape.columns[0] for shape in ALL_SHAPES if shape.kind == "chat")
PAIRS = [shape.columns for shape in ALL_SHAPES if shape.kind == "pair"]
PROMPTS = ("prompt", "question", "instruction", *CHATS, "query", "input")  # of a pair
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # in hh-rlhf's transcripts
MESSAGES_AS_TEXT = re.compile(  # in JSON, or in Python's notation
    rf"""\s*(\[\s*)?\{{(?=.*?["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["'])"""
    r"""(?=.*?["'](content|value|parts|tool_calls)["']\s*:)"""
    r"""\s*["'](role|from|content|value|parts|name|type|tool_calls)["'].*[}\]]\s*\Z""",
    re.DOTALL,
)


class Conversation(NamedTuple):
    messages: list[Message]  # none, if it is plain text whatever the template
    first_target: int  # No message before this one is learnt.
    tools: list[Tool] | None
    variables: JsonObject  # the record's own, for the template
    as_text: tuple[str, str] | None  # its prompt and answer, if it can do without a template
    prompt: str = ""  # if a column gave it as text, which may be in the chat format already


class ConversationReader:
    """Reads one record. `left_out` names the keys of its messages that the user does without."""

    def __init__(self, fields: JsonObject, left_out: Set[str]) -> None:
        self.fields, self.left_out = fields, left_out

    def read(self, shape: Shape) -> Conversation:
        if shape.kind == "pair":
            chosen, rejected = shape.columns
            raise InputError(
                f"{chosen} and {rejected} make a preference pair. Train on it with the dpo recipe, "
                f"or on the chosen answers alone with --columns completion={chosen}."
            )
        if shape.kind == "exchange":
            return self.exchange(*shape.columns)
        value = self.fields.pop(name := shape.columns[0])
        if is_blank(value) or not (messages := to_messages(value, name, self.left_out)):
            raise InputError("the conversation is empty. Add messages, or remove the record.")
        return self._conversation(messages, 0)

    def exchange(self, asked: str, answered: str) -> Conversation:
        fields = self.fields
        question, answer = fields.pop(asked), fields.pop(answered)
        if isinstance(question, dict) and "messages" in question:  # a whole request, as OpenAI's
            fields.update({name: question[name] for name in TOOLS if question.get(name)})
            question = question["messages"]
        prompt, reply = self._messages(question, asked), self._messages(answer, answered)
        if prompt and isinstance(question, str) and prompt[-1]["role"] == "assistant":
            raise InputError(
                f"{asked} spells messages that end with a reply. Put them in a messages column: as "
                "its turns, or as the user's text."
            )
        if reply and reply[0]["role"] in ("system", "user"):  # It may repeat the prompt.
            if prompt is None:
                fields[asked] = question  # to be checked, as it must be among the messages
                return self._conversation(reply, 0)
            if prompt[:1] == reply[:1]:
                return self._conversation(reply, _common_length(prompt, reply[:-1]))
        as_text, text = None, ""
        if prompt is None:
            texts = [text_of(question, asked), *map(self._context, ("input", "context"))]
            text = "\n\n".join(filter(str.strip, texts))
            prompt = [*self._history(), {"role": "user", "content": text}]
            if reply is None and len(prompt) == 1:
                # Whoever writes prompt and completion has put the separator in.
                as_text = text + ("" if asked == "prompt" else "\n"), text_of(answer, answered)
        if reply is None:
            turn = {"role": "assistant", "content": text_of(answer, answered)}
            if reasoning := self._first(REASONING):
                turn["reasoning_content"], as_text = text_of(reasoning, "reasoning"), None
            reply = to_messages([turn], answered, self.left_out)
        return self._conversation(prompt + reply, len(prompt), as_text)._replace(prompt=text)

    def side(self, name: str, sides: tuple[str, ...]) -> Conversation:
        """One answer of a pair, after its prompt."""
        fields = self.fields
        if asked := next((x for x in PROMPTS if x in fields and x not in sides), None):
            return self.exchange(asked, name)
        own, chosen = (self._messages(fields[side], side) for side in (name, sides[0]))
        if own and len(own) > 1:
            return self._conversation(own, len(own) - 1)
        if chosen and len(chosen) > 1:
            fields["prompt"] = chosen[:-1]
            return self.exchange("prompt", name)
        text, both = fields[name], [fields[side] for side in sides]
        shared = text[: _common_length(*both)] if all(isinstance(x, str) for x in both) else ""
        cut, messages = max(shared.rfind(" "), shared.rfind("\n") + 1), []
        if replies := [x for x in list(SPEAKER.finditer(shared))[1:] if x[1] == "Assistant"]:
            opening, *said = SPEAKER.split(text)
            turns = [("system", opening)] if opening.strip() else []
            turns += zip(said[::2], [*said[1:-1:2], said[-1].lstrip(" ")], strict=True)
            messages = to_messages([{"role": x, "content": y} for x, y in turns], name)
            cut = replies[-1].end(1) + 1
        elif not shared[:cut].strip() or "prompt" not in self.left_out:
            raise InputError(
                f"{name} has no prompt. Map its column, as in --columns prompt=task. If it is the "
                "words that both sides start with, read them as plain text: --columns prompt="
            )
        return self._conversation(messages, len(messages) - 1, (text[:cut], text[cut:]))

    def _conversation(
        self, messages: list[Message], first_target: int, as_text: tuple[str, str] | None = None
    ) -> Conversation:
        if system := self._system():
            as_text = as_text and (f"{system}\n\n{as_text[0]}", as_text[1])
            if messages and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": system}, *messages]
                first_target += 1
            elif messages and messages[0]["content"] != system:
                raise InputError("the system column and the system message differ. Keep one.")
        variables = parsed(self._first(["chat_template_kwargs"]) or {}, "chat_template_kwargs")
        if (thinking := self._first(["enable_thinking"])) is not None and type(variables) is dict:
            variables = {"enable_thinking": bool(number_in(thinking))} | variables
        tools = to_tools(self._first(TOOLS))
        return Conversation(messages, first_target, tools, variables, as_text)

    def _messages(self, value: object, name: str) -> list[Message] | None:
        """The messages of a column that holds either messages or text."""
        texts = [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)]
        if name.endswith(CHATS) or holds_messages(value) or any(map(MESSAGES_AS_TEXT.match, texts)):
            return to_messages(value, f"the messages in {name}", self.left_out)
        return None

    def _first(self, names: Sequence[str]) -> object:
        """The value of the first of these columns that is not blank."""
        for name in names if self.fields else ():
            if name in self.fields and not is_blank(value := self.fields.pop(name)):
                return value
        return None

    def _context(self, name: str) -> str:
        value = self.fields.pop(name, "")
        return "\n".join(text_of(x, name) for x in (value if isinstance(value, list) else [value]))

    def _system(self) -> str | None:
        if (value := self._first(SYSTEM)) is None:
            return None
        parts = value.get("parts", [value]) if isinstance(value, dict) else value
        turn = {"role": "system", "content": parts}
        if "images" in (message := to_messages([turn], "system")[0]):
            raise InputError("the system column has an image. Move it to a message.")
        return str(message["content"])

    def _history(self) -> list[Message]:
        pairs = parsed(self._first(["history"]) or [], "history")
        if not isinstance(pairs, list) or not all(type(x) is list and len(x) == 2 for x in pairs):
            raise InputError(f"history must be a list of [question, answer], but is {pairs!r:.60}.")
        turns = [{"human": asked, "assistant": said} for asked, said in pairs]
        return to_messages(turns, "history") if turns else []


def read_pair(fields: JsonObject, left_out: Set[str]) -> list[Conversation]:
    """The chosen conversation and the rejected one, to be compared from where they part."""
    if not (sides := next((names for names in PAIRS if fields.keys() >= set(names)), None)):
        raise InputError(
            f"a preference pair needs prompt, chosen and rejected, but found {list(fields)}. "
            "Map other names with columns."
        )
    readers = [ConversationReader(dict(fields), left_out) for _ in sides]
    pair = [reader.side(name, sides) for reader, name in zip(readers, sides, strict=True)]
    for name in fields.keys() - readers[0].fields.keys():
        del fields[name]
    if not pair[0].messages:
        return pair
    first = _common_length(*(list(map(_gist, each.messages[:-1])) for each in pair))
    if any([turn["role"] for turn in x.messages[first:]][:1] != ["assistant"] for x in pair):
        raise InputError(
            f"{sides[0]} and {sides[1]} part at message {first + 1}, which is no reply, so they "
            "answer different prompts. Give both the same messages up to a reply."
        )
    for each in pair:
        while each.messages[-1]["role"] != "assistant":  # It would count as part of the answer.
            each.messages.pop()
    return [each._replace(first_target=first) for each in pair]


def _gist(message: Message) -> object:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    images = message.get("images")
    return message["role"], message["content"].strip(), reasoning_of(message), calls, images


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common start."""
    return sum(takewhile(bool, map(eq, first, second)))
