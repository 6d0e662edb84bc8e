"""Finding the assistant's replies in what a chat template writes.

A reply starts where the template's generation prompt ends, and runs to where the text would end if
the reply were the last message. Templates may rewrite earlier turns, so the two are measured from
marks that a second rendering carries at the end of every message and function name:

    marked       <user>Hi(0)<end><assistant>Hello(1)<end><user>...
    prompt            ...(0)<end><assistant>
    as the last                               ...(1)<end>
    target                                  Hello   <end>

Nothing searches the messages for special tokens, so their text cannot move a target.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from jinja2 import TemplateError

from hf_attn.data.messages import Message
from hf_attn.errors import InputError

Span = tuple[int, int]  # characters of the text that the model sees
Mark = tuple[int, int]  # a message, and its content (0) or one of its calls
Function = dict[str, Any]  # a call's name and arguments
PREFIX = "hfattn5c1e"  # letters and digits, which no template escapes
MARK = re.compile(PREFIX + r"(\d+)x(\d+)z")
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # how special tokens are spelled
REASONING = ("reasoning_content", "reasoning", "thinking")
LEFT_OUT = "{} that the chat template leaves out"


class Chat:
    """A conversation as the model sees it: `text`."""

    def __init__(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, tokenizer: Any
    ) -> None:
        self.tools, self.tokenizer = tools, tokenizer
        try:
            self.text = self._render(messages, tools)
        except ValueError:
            if not any("tool_calls" in message for message in messages):
                raise
            # Most templates take a call's arguments as an object, and a few only as a string.
            messages = [_with_calls(message, _spelled) for message in messages]
            self.text = self._render(messages, tools)
        self.messages = messages
        self.marked = [_marked(message, index) for index, message in enumerate(messages)]
        text, self.marks = _unmarked(self._render(self.marked, tools))
        # Where the marks change what the template does, it must only ever append.
        self.anchored = text == self.text

    def report_left_out(self, note: Callable[[str], None]) -> None:
        if self.tools and self._render(self.messages, None) == self.text:
            note(LEFT_OUT.format("Tool lists"))
        for index, message in enumerate(self.messages):
            content = message["content"]
            if content.strip() and (index, 0) not in self.marks:
                note(LEFT_OUT.format(f"{message['role'].capitalize()} messages"))
            for call in range(len(message.get("tool_calls", ()))):
                if (index, call + 1) not in self.marks:
                    note(LEFT_OUT.format("Tool calls"))
            if message["role"] == "assistant":
                thoughts = [str(message[key]) for key in REASONING if key in message]
                if "</think>" in content:
                    thoughts.append(content.partition("</think>")[0].rpartition("<think>")[2])
                if any(thought.strip() not in self._up_to(index) for thought in thoughts):
                    note(LEFT_OUT.format("Passages of reasoning"))

    def replies(self, indices: Iterable[int], note: Callable[[str], None]) -> list[Span]:
        """The spans of these assistant messages, but for those that the text has nothing of."""
        shown = {index for index, _ in self.marks}
        spans = {index: self._reply(index) for index in indices if index in shown}
        for index, (_, end) in spans.items():
            if self.anchored and end == self.marks.get((index, 0)):
                note("Replies that the chat template puts no end-of-turn token after")
        return list(spans.values())

    def _up_to(self, index: int) -> str:
        """The text from the end of the message before to the end of this one, if that is known."""
        if not self.anchored:
            return self.text
        return self.text[self.marks.get((index - 1, 0), 0) : self.marks.get((index, 0))]

    def _reply(self, index: int) -> Span:
        messages = self.marked if self.anchored else self.messages
        before, last = messages[:index], index == len(messages) - 1
        plain = "tool_calls" not in messages[index] and messages[index - 1]["role"] == "user"
        if self.anchored and plain and (index - 1, 0) in self.marks:
            # Earlier turns do not change this one's frame, and would cost quadratic time.
            before = [m for m in before[:1] if m["role"] in ("system", "developer")] + before[-1:]

        at, tail, near = self._tail(before, index - 1, prompt=True)
        start = at + self._agreeing(at, tail, index, near)
        if last and self.anchored:
            at = max(place for (owner, _), place in self.marks.items() if owner == index)
            tail, near = self.text[at:], True
        else:
            at, tail, near = self._tail([*before, messages[index]], index, prompt=False)
        end = self._end(at, tail.rstrip() or tail, index, near)
        if not start <= (at if near else end - 1):
            raise _unlocated(index)
        return start, end

    def _tail(self, messages: list[Message], index: int, *, prompt: bool) -> tuple[int, str, bool]:
        """The last mark's place in `text`, what follows it here, and if it is message `index`'s."""
        text, marks = _unmarked(self._render(messages, self.tools, prompt=prompt))
        if not self.anchored or not (shared := marks.keys() & self.marks.keys()):
            return 0, text, False
        owner = max(shared)[0]
        mark = max((mark for mark in shared if mark[0] == owner), key=marks.__getitem__)
        return self.marks[mark], text[marks[mark] :], owner == index

    def _agreeing(self, at: int, tail: str, index: int, near: bool) -> int:
        """How much of `tail` the text has at `at`, in whole tags."""
        if self.text.startswith(tail, at):
            return len(tail)
        if not near:
            raise _unlocated(index)
        length = next(n for n, char in enumerate(tail) if char != self.text[at + n : at + n + 1])
        inside = (tag.start() for tag in TAG.finditer(tail) if tag.start() < length < tag.end())
        return next(inside, length)

    def _end(self, at: int, tail: str, index: int, near: bool) -> int:
        length = self._agreeing(at, tail, index, near)
        calls = "tool_calls" in self.messages[index]
        if near and not calls and (eos := self.tokenizer.eos_token) and eos in tail[:length]:
            return at + tail.index(eos) + len(eos)
        if not tail.strip() and (header := TAG.match(self.text, at + length)):
            return (
                header.end()
            )  # With no end-of-turn token, the next turn's header stops the model.
        if length == len(tail):
            return at + length
        # The last turn ends otherwise than the others: with one more token, or with another one.
        ending = tail[length:].strip()
        agreed = tail[:length].rstrip()
        if TAG.fullmatch(ending) and any(tag.end() == len(agreed) for tag in TAG.finditer(agreed)):
            return at + len(agreed)
        if TAG.fullmatch(ending) and (other := TAG.match(self.text, at + length)):
            return other.end()
        raise _unlocated(index)

    def _render(self, messages: list[Message], tools: Any, *, prompt: bool = False) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompt
            )
        except (TemplateError, TypeError, LookupError, AttributeError) as error:
            raise InputError(
                f"the chat template refuses this conversation ({error}). Change the record, or use "
                "a model whose template takes it."
            ) from None
        return text


def _marked(message: Message, index: int) -> Message:
    def named(function: Function, number: int) -> Function:
        return {**function, "name": f"{function['name']}{PREFIX}{index}x{number}z"}

    marked = _with_calls(message, named)
    if body := message["content"].rstrip():  # inside the spaces, which templates may trim
        marked["content"] = f"{body}{PREFIX}{index}x0z{message['content'][len(body) :]}"
    return marked


def _spelled(function: Function, number: int) -> Function:
    arguments = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return {**function, "arguments": arguments}


def _with_calls(message: Message, change: Callable[[Function, int], Function]) -> Message:
    """A copy of the message, with each of its calls changed."""
    calls = [
        {**call, "function": change(call["function"], number)}
        for number, call in enumerate(message.get("tool_calls", ()), start=1)
    ]
    return {**message, "tool_calls": calls} if calls else dict(message)


def _unmarked(text: str) -> tuple[str, dict[Mark, int]]:
    """The text without its marks, and where each one first was."""
    marks: dict[Mark, int] = {}
    removed = 0
    for found in MARK.finditer(text):
        marks.setdefault((int(found[1]), int(found[2])), found.start() - removed)
        removed += len(found[0])
    return MARK.sub("", text), marks


def _unlocated(index: int) -> ValueError:
    return ValueError(
        f"the chat template rewrites the text around message {index + 1}, so that reply cannot be "
        'located. End the record with that reply and use train_on="last", or use train_on="all".'
    )
