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

from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from hf_attn.data.marks import Mark, marked
from hf_attn.data.messages import Message, Tool, reasoning_of
from hf_attn.data.report import Note
from hf_attn.data.template import TAG, ChatTemplate
from hf_attn.errors import InputError

Span = tuple[int, int]  # characters of the text that the model sees
SYSTEM_ROLES = ("system", "developer")
LEFT_OUT = "{} that the chat template leaves out"


class Tail(NamedTuple):
    """What a shorter conversation's text has after its last mark."""

    at: int  # that mark's place in the whole text
    text: str
    near: bool  # The mark is in the last message shown, so only a turn's frame can differ.


class Chat:
    """A conversation as the model sees it, in `text`."""

    def __init__(
        self,
        template: ChatTemplate,
        messages: list[Message],
        tools: list[Tool] | None,
        variables: Mapping[str, object],
    ) -> None:
        self.template, self.messages = template, messages
        self.tools, self.variables = tools, variables
        self.text = self.render(messages)
        # Most templates only wrap the contents. Without those, all records of the same roles have
        # the same marked renderings, and these are made once.
        contents = {
            (index, 0): content
            for index, message in enumerate(messages)
            if (content := message["content"]) and content == content.strip()
            if message["role"] not in SYSTEM_ROLES  # whose text may steer the generation prompt
        }
        # Where the marks change what the template does, it must only ever append.
        self.anchored = self._mark(contents) or self._mark({})
        self.ends = {index: place for (index, _), place in self.marks.items()}  # of shown messages

    def _mark(self, apart: dict[Mark, str]) -> bool:
        """Find the marks, with these contents put in afterwards. True if that gives the text."""
        self.apart = apart
        self.marked = [
            marked(message, index, with_content=(index, 0) not in apart)
            for index, message in enumerate(self.messages)
        ]
        text, self.marks = self._render_marked(self.marked, prompt=False)
        return text == self.text

    def _render_marked(
        self, messages: list[Message], *, prompt: bool
    ) -> tuple[str, dict[Mark, int]]:
        rendering = self.template.render_marked(messages, self.tools, self.variables, prompt=prompt)
        return rendering.joined(self.apart)

    def render(self, messages: list[Message], *, prompt: bool = False) -> str:
        return self.template.render(messages, self.tools, self.variables, prompt=prompt)

    def report_left_out(self, note: Note) -> None:
        if self.tools and self.template.render(self.messages, None, self.variables) == self.text:
            note(LEFT_OUT.format("Tool lists"))
        for index, message in enumerate(self.messages):
            if (index, 0) not in self.marks and message["content"].strip():
                note(LEFT_OUT.format(f"{message['role'].capitalize()} messages"))
            for call in range(len(message.get("tool_calls", ()))):
                if (index, call + 1) not in self.marks:
                    note(LEFT_OUT.format("Tool calls"))

    def hides_reasoning(self, index: int) -> bool:
        """Whether this reply has reasoning that the text does not show."""
        if not (reasoning := reasoning_of(self.messages[index])):
            return False
        if not self.anchored:
            return reasoning not in self.text
        start = self.ends.get(self._context_starts[index], 0)
        return self.text.find(reasoning, start, self.ends.get(index, start)) < 0

    def moves_text(self, index: int) -> bool:
        """Whether the text beside this reply's calls comes after their results, as in Gemma 4."""
        beside_calls = (index, 0) in self.marks and (index, 1) in self.marks
        answered = any(
            message["role"] == "tool" for message in self.messages[index + 1 : index + 2]
        )
        return beside_calls and answered and self.template.puts_results_before_text

    def span(self, index: int) -> Span:
        """Where the reply at `index` is, through the token at which generation stops."""
        if not self.anchored:
            return self._locate(self.messages[:index], self.messages[index], index)
        reply = self.marked[index]
        if self.moves_text(index):
            reply = {**reply, "content": ""}
        try:
            return self._locate(self._context(index), reply, index)
        except InputError:  # The template needs more of the history than most.
            return self._locate(self.marked[:index], reply, index)

    def missing_stop(self, index: int) -> str:
        """The header that would stop this reply, if it ends the text and nothing there does."""
        if self.template.has_end_of_turn or index < len(self.messages) - 1:
            return ""
        if (index, 1) in self.marks:
            return self.template.header_after_a_call
        return self.template.first_tag_after_a_reply

    def _context(self, index: int) -> list[Message]:
        """Enough of the history to frame a reply as all of it does, which would be quadratic."""
        start = self._context_starts[index]
        system = [0] if self.messages[0]["role"] in SYSTEM_ROLES else []
        opening = sorted({*system, self._questions[start]})
        return [self.marked[n] for n in opening if n < start] + self.marked[start:index]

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
        prompt = self._tail(before, index - 1, prompt=True)
        start = prompt.at + self._agreeing(prompt, index)
        if self.anchored and index == len(self.messages) - 1:
            tail = Tail(self.ends[index], self.text[self.ends[index] :], True)
        else:
            tail = self._tail([*before, reply], index, prompt=False)
        text = tail.text.removesuffix(self.template.unasked_prompt)
        end = self._end(Tail(tail.at, text.rstrip() or text, tail.near), index)
        if not start <= (tail.at if tail.near else end - 1):
            raise _unlocated(index)
        return start, end

    def _tail(self, messages: list[Message], last: int, *, prompt: bool) -> Tail:
        text, marks = self._render_marked(messages, prompt=prompt)
        shared = [mark for mark in marks if mark in self.marks] if self.anchored else []
        if not shared:
            return Tail(0, text, False)
        # A template may move the system message, so it serves only if nothing later is shown.
        latest = max(shared)[0]
        oldest = min(latest, self._context_starts[last + 1])
        mark = next(mark for mark in reversed(shared) if mark[0] >= oldest)
        near = latest == last or (prompt and latest == self._context_starts[last + 1])
        return Tail(self.marks[mark], text[marks[mark] :], near)

    def _agreeing(self, tail: Tail, index: int) -> int:
        """How much of the tail the whole text has, in whole tags."""
        if self.text.startswith(tail.text, tail.at):
            return len(tail.text)
        if not tail.near:
            raise _unlocated(index)
        whole = self.text[tail.at : tail.at + len(tail.text)]
        length = next(n for n, character in enumerate(tail.text) if character != whole[n : n + 1])
        inside = (
            tag.start() for tag in TAG.finditer(tail.text) if tag.start() < length < tag.end()
        )
        return next(inside, length)

    def _end(self, tail: Tail, index: int) -> int:
        length = self._agreeing(tail, index)
        agreed, ending = tail.text[:length], tail.text[length:].strip()
        following = TAG.match(self.text, tail.at + length)
        calls = "tool_calls" in self.messages[index]  # Their arguments may spell any token.
        if tail.near and (stop := self.template.stop_before_final_eos) and stop in agreed:
            return tail.at + agreed.rindex(stop) + len(stop)
        if tail.near and not calls and (eos := self.template.eos_token) and eos in agreed:
            return tail.at + agreed.index(eos) + len(eos)
        if following and not ending and not (tail.text.strip() and self.template.has_end_of_turn):
            return following.end()  # With no end-of-turn token, the next header stops the model.
        if length == len(tail.text):
            return tail.at + length
        # The last turn ends otherwise than the others: with one more token, or with another one.
        if TAG.fullmatch(ending):
            agreed = agreed.rstrip()
            closed = any(tag.end() == len(agreed) for tag in TAG.finditer(agreed))
            if following and (not closed or following[0] == self.template.first_tag_after_a_reply):
                return following.end()
            return tail.at + len(agreed)
        raise _unlocated(index)


def _unlocated(index: int) -> InputError:
    return InputError(
        f"the chat template rewrites the text around message {index + 1}, so that reply cannot be "
        'located. Use train_on="each_turn", which renders each reply as the last message.'
    )
