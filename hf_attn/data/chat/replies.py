"""Finding the assistant's replies in what a chat template writes.

A reply starts where the template's generation prompt ends, and runs to where the text would end if
the reply were the last message. Templates may rewrite earlier turns, so the two are measured from
anchors that a second rendering carries at the end of every message and function name:

    anchored     <user>Hi(0)<end><assistant>Hello(1)<end><user>...
    prompt            ...(0)<end><assistant>
    as the last                               ...(1)<end>
    target                                  Hello   <end>

Nothing searches the messages for special tokens, so their text cannot move a target.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from hf_attn.data.chat.template import TAG, ChatTemplate
from hf_attn.data.records import JsonObject
from hf_attn.data.shapes.messages import Message, Tool, reasoning_of, with_calls
from hf_attn.errors import InputError

Span = tuple[int, int]  # characters of the text that the model sees
Anchor = tuple[int, int]  # a message, and its content (0) or one of its calls
PREFIX = "hfattn5c1e"  # letters and digits, which no template escapes
ANCHOR = re.compile(PREFIX + r"(\d+)x(\d+)z")
CLOSING_TAG = re.compile(r"</\w+>\Z")
SYSTEM_ROLES = ("system", "developer")
REMEMBERED, REMEMBERED_CHARACTERS = 1000, 20_000  # outlines that are kept, and the size of each


class Outline(NamedTuple):
    """A rendering of anchored messages. It serves all that differ in contents it merely wraps."""

    turns: list[Message]
    pieces: list[str]  # the text, cut at its anchors
    anchors: list[Anchor]
    margins: dict[int, tuple[int, int]]  # how far a reply reaches before and after its content

    def filled(self, contents: Mapping[Anchor, str]) -> tuple[str, dict[Anchor, int]]:
        """The text with these contents before their anchors, and where each anchor first is."""
        text, places, length = [], dict[Anchor, int](), 0
        for piece, anchor in zip(self.pieces, self.anchors, strict=False):
            text.append(piece + contents.get(anchor, ""))
            places.setdefault(anchor, length := length + len(text[-1]))
        return "".join(text) + self.pieces[-1], places


class RenderedChat:
    """A conversation as the model sees it, in `text`. `outlines` is kept between conversations."""

    def __init__(
        self,
        template: ChatTemplate,
        messages: list[Message],
        tools: list[Tool] | None,
        variables: Mapping[str, object],
        outlines: dict[str, Outline],
    ) -> None:
        self.template, self.messages = template, messages
        self._tools, self._variables, self._outlines = tools, variables, outlines
        contents = {
            (index, 0): content
            for index, message in enumerate(messages)
            if (content := message["content"]) and content == content.strip()
            if message["role"] not in SYSTEM_ROLES  # whose text may steer the generation prompt
        }
        # An outline comes from `render`, so a quicker text that agrees with it is the same text.
        is_plain = not tools and not variables and all(len(x) == 2 for x in messages)
        self.text = template.render_unchecked(messages) if is_plain else ""
        self._anchored = bool(self.text) and self._anchor(contents)
        if not self._anchored:
            self.text = self.render(messages)
            # Where the anchors change what the template does, it must only ever append.
            self._anchored = self._anchor(contents) or self._anchor({})
        self.ends = {index: place for (index, _), place in self.anchors.items()}  # if it is shown

    def render(self, messages: list[Message], *, prompt: bool = False) -> str:
        return self.template.render(messages, self._tools, self._variables, prompt=prompt)

    def _anchor(self, contents: dict[Anchor, str]) -> bool:
        """Find the anchors, with these contents put in afterwards. True if that gives the text."""
        self._contents = contents
        apart = (
            x | {"content": 0} if (n, 0) in contents else x for n, x in enumerate(self.messages)
        )
        key = repr((*apart, self._tools, self._variables))
        if (outline := self._outlines.get(key)) is None:
            turns = [_anchored(x, n, (n, 0) in contents) for n, x in enumerate(self.messages)]
            outline = self._outline(turns, prompt=False)
            if len(self._outlines) == REMEMBERED:
                self._outlines.clear()
            if len(key) <= REMEMBERED_CHARACTERS:
                self._outlines[key] = outline
        self._turns, self._margins = outline.turns, outline.margins
        text, self.anchors = outline.filled(contents)
        return text == self.text

    def _outline(self, turns: list[Message], *, prompt: bool) -> Outline:
        found = ANCHOR.split(self.render(turns, prompt=prompt))
        anchors = zip(map(int, found[1::3]), map(int, found[2::3]), strict=True)
        return Outline(turns, found[::3], list(anchors), {})

    def up_to(self, stop: int) -> "RenderedChat":
        messages = self.messages[:stop]
        return RenderedChat(self.template, messages, self._tools, self._variables, self._outlines)

    def left_out(self, stop: int, *, of_prompt: bool = False) -> list[Anchor]:
        """The contents and calls before `stop` that the text lacks, or else that prompt's text."""
        shown = (
            self._outline(self._turns[:stop], prompt=True).anchors if of_prompt else self.anchors
        )
        return [
            (index, part)
            for index, message in enumerate(self.messages[:stop])
            for part in range(1 + len(message.get("tool_calls", ())))
            if (index, part) not in shown and (part or message["content"].strip())
        ]

    def hides_reasoning(self, index: int) -> bool:
        """Whether this reply has reasoning that the text does not show."""
        if not (reasoning := reasoning_of(self.messages[index])):
            return False
        if not self._anchored:
            return reasoning not in self.text
        start = self.ends.get(self._context_starts[index], 0)
        return self.text.find(reasoning, start, self.ends.get(index, start)) < 0

    def moves_text(self, index: int) -> bool:
        """Whether the text beside this reply's calls comes after their results, as in Gemma 4."""
        if (index, 1) not in self.anchors or (index, 0) not in self.anchors:
            return False
        answered = [x["role"] for x in self.messages[index + 1 : index + 2]] == ["tool"]
        return answered and self.template.puts_results_before_text

    def span(self, index: int) -> Span:
        """Where the reply at `index` is, through the token that the template ends it with."""
        if not self._anchored:
            return self._locate(self.messages[:index], self.messages[index], index)
        if index in self._margins:
            (before, after), at = self._margins[index], self.ends[index]
            return at - len(self._contents[index, 0]) - before, at + after
        try:
            return self._locate(self._context(index), self._turns[index], index)
        except InputError:  # The template needs more of the history than most.
            return self._locate(self._turns[:index], self._turns[index], index)

    def _context(self, index: int) -> list[Message]:
        """Enough of the history to frame a reply as all of it does, which would be quadratic."""
        start = self._context_starts[index]
        system = [0] if self.messages[0]["role"] in SYSTEM_ROLES else []
        opening = sorted({*system, self._questions[start]})
        return [self._turns[n] for n in opening if n < start] + self._turns[start:index]

    @cached_property
    def _context_starts(self) -> list[int]:
        """For each message, the latest one before it of the user or the assistant that is shown."""
        shown = (
            n if n in self.ends and message["role"] in ("user", "assistant") else 0
            for n, message in enumerate(self.messages)
        )
        return list(accumulate(shown, max, initial=0))

    @cached_property
    def _questions(self) -> list[int]:
        """For each message, the user's latest one up to it."""
        users = (n if message["role"] == "user" else 0 for n, message in enumerate(self.messages))
        return list(accumulate(users, max))

    def _locate(self, before: list[Message], reply: Message, index: int) -> Span:
        at, prompt, near = self._tail(before, index - 1, prompt=True)
        start = at + self._agreeing(at, prompt, near, index)
        is_prompted = start == at + len(prompt) and "tool_calls" not in reply
        if self._anchored and index == len(self.messages) - 1:
            at, text, near = self.ends[index], self.text[self.ends[index] :], True
        else:
            at, text, near = self._tail([*before, reply], index, prompt=False)
        text = text.removesuffix(self.template.unasked_prompt)
        end = self._end(at, text.rstrip() or text, near, index)
        if not start <= (at if near else end - 1):
            raise _unlocated(index)
        opening = at - len(self._contents.get((index, 0), ""))  # where its content starts
        if is_prompted and near and start <= opening < at:
            self._margins[index] = opening - start, end - at
        return start, end

    def _tail(self, turns: list[Message], last: int, *, prompt: bool) -> tuple[int, str, bool]:
        """What the text of these turns has after its last anchor, and that one's place in ours.

        The flag says that the anchor is in the last message shown, so only a frame can differ.
        """
        text, places = self._outline(turns, prompt=prompt).filled(self._contents)
        if not (shared := [x for x in places if x in self.anchors] if self._anchored else []):
            return 0, text, False
        # A template may move the system message, so it serves only if nothing later is shown.
        latest, context = max(shared)[0], self._context_starts[last + 1]
        anchor = next(x for x in reversed(shared) if x[0] >= min(latest, context))
        near = latest == last or (prompt and latest == context)
        return self.anchors[anchor], text[places[anchor] :], near

    def _agreeing(self, at: int, tail: str, near: bool, index: int) -> int:
        """How much of the tail the whole text has, in whole tags."""
        if self.text.startswith(tail, at):
            return len(tail)
        if not near:
            raise _unlocated(index)
        whole = self.text[at : at + len(tail)]
        length = next(n for n, character in enumerate(tail) if character != whole[n : n + 1])
        return next((x.start() for x in TAG.finditer(tail) if x.start() < length < x.end()), length)

    def _end(self, at: int, tail: str, near: bool, index: int) -> int:
        template, length = self.template, self._agreeing(at, tail, near, index)
        agreed, ending = tail[:length], tail[length:].strip()
        following = TAG.match(self.text, at + length)
        calls = "tool_calls" in self.messages[index]  # Their arguments may spell any tag.
        if near and (stop := template.stop_before_final_eos) and stop in agreed:
            return at + agreed.rindex(stop) + len(stop)
        if near and not calls and (eos := template.eos_token) and eos in agreed:
            return at + agreed.index(eos) + len(eos)
        if following and not ending and not (tail.strip() and template.has_end_of_turn):
            return following.end()  # With no end-of-turn token, the next header stops the model.
        if length == len(tail):
            return at + length
        # The last turn ends otherwise than the others: with one more token, or with another one.
        if TAG.fullmatch(ending):
            return at + len(agreed.rstrip())
        raise _unlocated(index)


def _anchored(message: Message, index: int, is_apart: bool) -> Message:
    """A copy of the message, with an anchor after each function's name and after its content."""

    def named(function: JsonObject, number: int) -> JsonObject:
        return {**function, "name": f"{function['name']}{PREFIX}{index}x{number}z"}

    copy, content, anchor = with_calls(message, named), message["content"], f"{PREFIX}{index}x0z"
    if is_apart:
        copy["content"] = anchor
    elif place := len(body := content.rstrip()):  # inside the spaces, which templates may trim
        if message["role"] == "user" and (tag := CLOSING_TAG.search(body[-40:])):
            place -= len(tag[0])  # Templates know a tool's result by the tags around it.
        copy["content"] = content[:place] + anchor + content[place:]
    return copy


def _unlocated(index: int) -> InputError:
    return InputError(
        f"the chat template rewrites the text around message {index + 1}, so that reply cannot be "
        'located. Use train_on="each_turn", which renders each reply as the last message.'
    )
