"""From a record's columns to the text that the model sees, and the parts it learns to write."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

from hf_attn.data.chat.replies import Chat, Span
from hf_attn.data.columns import is_blank
from hf_attn.data.messages import Message, text_of, to_messages, to_tools
from hf_attn.data.parts import read_parts
from hf_attn.data.records import JsonObject, unpacked
from hf_attn.data.report import Note
from hf_attn.data.shapes import ALL_SHAPES, CHATS, PROMPTS, SYSTEM, TOOLS, Shape
from hf_attn.data.targets import chat_drafts
from hf_attn.data.template import TAG, ChatTemplate, check_variables
from hf_attn.data.tokens import Draft
from hf_attn.errors import InputError

Fields = JsonObject  # Whatever reads a column removes it, so that the rest can be reported.
SPELLED = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")  # messages in a string
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # in hh-rlhf's transcripts
PAIRS = [shape.columns for shape in ALL_SHAPES if shape.kind == "pair"]


@dataclass(frozen=True, kw_only=True)
class Drafter:
    """Drafts the samples of one record."""

    template: ChatTemplate | None
    variables: Mapping[str, object]  # for the template, unless the record has its own
    special: frozenset[str]  # the text of the tokenizer's special tokens
    train_on: str
    note: Note

    def samples(self, fields: Fields, shape: Shape) -> list[Draft]:
        if shape.kind == "pair":
            chosen, rejected = shape.columns
            raise InputError(
                f"{chosen} and {rejected} make a preference pair. Train on it with the dpo recipe, "
                f'or on the chosen answers alone with columns={{"completion": "{chosen}"}}.'
            )
        if shape.kind == "exchange":
            return self._exchange(fields, *shape.columns)
        value = fields.pop(name := shape.columns[0])
        if shape.kind == "text":
            text = text_of(value, name)
            spans: list[Span] | None = None if text.strip() else []
            return [Draft(text=text, spans=spans, templated=False, is_text=True)]
        messages = [] if is_blank(value) else to_messages(value, name)
        if "prompt" in fields and any(m["content"] == fields["prompt"] for m in messages):
            del fields["prompt"]
        return self._chat(messages, 0, fields)

    def pair(self, fields: Fields) -> list[Draft]:
        """The chosen answer and the rejected one, each after its prompt."""
        if not (sides := next((s for s in PAIRS if fields.keys() >= set(s)), None)):
            raise InputError(
                f"a preference pair needs prompt, chosen and rejected, but found {list(fields)}. "
                "Map other names with columns."
            )
        asked = next((name for name in PROMPTS if name in fields and name not in sides), None)
        drafts = []
        for side in sides:
            rest = dict(fields)
            drafts += self._exchange(rest, asked, side) if asked else self._side(rest, side, sides)
        for name in list(fields):
            if name not in rest or name in (*sides, *CHATS):
                del fields[name]
        return drafts

    def _side(self, fields: Fields, side: str, sides: tuple[str, ...]) -> list[Draft]:
        """One answer of a pair that has no column for its prompt."""
        own, chosen = _turns(fields[side], side), _turns(fields[sides[0]], sides[0])
        if own and len(own) > 1:
            return self._chat(own, len(own) - 1, fields)
        if chosen and len(chosen) > 1:
            fields["prompt"] = chosen[:-1]
            return self._exchange(fields, "prompt", side)
        texts = [fields[name] for name in sides]
        shared = texts[0][: _common(*texts)] if all(isinstance(x, str) for x in texts) else ""
        speakers = list(SPEAKER.finditer(shared))
        if replies := [found for found in speakers[1:] if found[1] == "Assistant"]:
            if self.template is None:
                cut = replies[-1].end(1) + 1
                return [self._joined(shared[:cut], fields[side][cut:], fields)]
            opening, *said = SPEAKER.split(shared[: replies[-1].start()])
            turns = [("system", opening)] if opening.strip() else []
            turns += zip(said[::2], said[1::2], strict=True)
            fields["prompt"] = [{"role": role, "content": text} for role, text in turns]
            fields[side] = fields[side][replies[-1].end() :].lstrip(" ")
            if SPEAKER.search(fields[side]):
                self.note("Transcripts that differ before the last reply, learnt from there as one")
            return self._exchange(fields, "prompt", side)
        if not shared[: (cut := max(shared.rfind(" "), shared.rfind("\n") + 1))].strip():
            raise InputError(f"{side} has no prompt. Add a prompt column, or map one.")
        if side == sides[0]:
            self.note("Pairs without a prompt, read as plain text whose common start is the prompt")
        return [self._joined(shared[:cut], fields[side][cut:], fields)]

    def _exchange(self, fields: Fields, asked: str, answered: str) -> list[Draft]:
        question, answer = fields.pop(asked), fields.pop(answered)
        if isinstance(question, dict) and "messages" in question:  # a whole request, as OpenAI's
            fields.update({name: question[name] for name in TOOLS if question.get(name)})
            question = question["messages"]
        prompt, reply = _turns(question, asked), _turns(answer, answered)
        if prompt is None and isinstance(question, str) and SPELLED.match(question):
            self.note("Prompts that look like messages but are strings, read as text")
        if reply and reply[0]["role"] in ("system", "user"):  # It may repeat the prompt.
            if prompt is None:
                if all(message["content"] != question for message in reply):
                    fields[asked] = question
                return self._chat(reply, 0, fields)
            if prompt[:1] == reply[:1]:
                return self._chat(reply, _common(prompt, reply[:-1]), fields)
        if prompt is None:
            question = text_of(question, asked)
            extras = [text_of(fields.pop(n), n) for n in ("input", "context") if n in fields]
            question = "\n\n".join(part for part in (question, *extras) if part.strip())
            if not question:
                self.note("Rows with an empty prompt")
            history = _history(fields.pop("history", None))
            if self.template is None and reply is None and not history:
                # Whoever writes prompt and completion has put the separator in.
                question += "" if asked == "prompt" else "\n"
                return [self._joined(question, text_of(answer, answered), fields)]
            prompt = [*history, {"role": "user", "content": question}]
        if reply is None:
            reply = [{"role": "assistant", "content": text_of(answer, answered)}]
        return self._chat(prompt + reply, len(prompt), fields)

    def _joined(self, question: str, answer: str, fields: Fields) -> Draft:
        if system := _system(fields):
            question = f"{system}\n\n{question}"
        text = question + answer
        spans = [(len(question), len(text))] if answer.strip() else []
        return Draft(text=text, spans=None if self.train_on == "all" else spans, templated=False)

    def _chat(self, messages: list[Message], first: int, fields: Fields) -> list[Draft]:
        """`first` is the first message that may be a target."""
        if self.template is None:
            raise InputError(
                "this is a conversation, and the tokenizer has no chat template. Use an instruct "
                "model's tokenizer, or set tokenizer.chat_template."
            )
        if not messages:
            raise InputError("the conversation is empty. Add messages, or remove the record.")
        if system := _system(fields):
            if messages[0]["role"] != "system":
                messages, first = [{"role": "system", "content": system}, *messages], first + 1
            elif messages[0]["content"] != system:
                raise InputError("the system column and the system message differ. Keep one.")
        for message in messages:
            if message["role"] == "user" and self.special & set(TAG.findall(message["content"])):
                self.note("User messages with special-token text, read as those tokens")
        variables = self.variables
        if not is_blank(own := fields.pop("chat_template_kwargs", None)):
            variables = {**variables, **check_variables(unpacked(own, "chat_template_kwargs"))}
        for name in variables:
            if not self.template.mentions(name):
                self.note(
                    f"Rows with {name!r:.60} in chat_template_kwargs, which the template lacks"
                )
        chat = Chat(self.template, messages, to_tools(_first(fields, TOOLS)), variables)
        return chat_drafts(chat, first, self.train_on, self.note)


def _common(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common start."""
    return sum(takewhile(bool, map(eq, first, second)))


def _turns(value: object, name: str) -> list[Message] | None:
    """The messages of a column that holds either messages or text."""
    spelled = isinstance(value, str) and name.endswith(CHATS)
    return to_messages(value, name) if spelled or isinstance(value, list | dict) else None


def _first(fields: Fields, names: tuple[str, ...]) -> object:
    """The value of the first of these columns that is not blank."""
    for name in names:
        if name in fields and not is_blank(value := fields.pop(name)):
            return value
    return None


def _system(fields: Fields) -> str | None:
    value = _first(fields, SYSTEM)
    if isinstance(value, dict):
        value = value.get("parts", [value])
    if isinstance(value, list):
        return read_parts(value, "system").text
    return None if value is None else text_of(value, "system")


def _history(value: object) -> list[Message]:
    if is_blank(value):
        return []
    pairs = unpacked(value, "history")
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise InputError(f"history must be a list of [question, answer], but is {value!r:.60}.")
    return to_messages([{"human": asked, "assistant": said} for asked, said in pairs], "history")
