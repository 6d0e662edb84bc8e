"""From a record's columns to the text that the model sees, and the parts it learns to write."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Any

from hf_attn.data.chat import TAG, Chat, Span
from hf_attn.data.columns import PAIR, Shape, is_blank
from hf_attn.data.messages import Message, text_of, to_messages, to_tools
from hf_attn.data.records import unpacked
from hf_attn.data.tokens import Draft, Tokens, ready_tokens
from hf_attn.errors import InputError

Fields = dict[str, Any]  # Whatever reads a column removes it, so that the rest can be reported.
CHATS = ("messages", "conversations", "conversation")
SPELLED = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")  # messages in a string


@dataclass(frozen=True, kw_only=True)
class Drafter:
    tokenizer: Any
    special: frozenset[str]  # the text of its special tokens
    train_on: str
    note: Callable[[str], None]

    def sample(self, fields: Fields, shape: Shape) -> Draft | Tokens:
        if shape == PAIR:
            raise InputError(
                "chosen and rejected make a preference pair. Train on it with the dpo recipe, or "
                'on the chosen answers alone with columns={"completion": "chosen"}.'
            )
        if shape == ("input_ids",):
            return ready_tokens(fields, len(self.tokenizer), everything=self.train_on == "all")
        if shape == ("text",):
            text = text_of(fields.pop("text"), "text")
            spans: list[Span] | None = None if text.strip() else []
            return Draft(text=text, spans=spans, templated=False, is_text=True)
        if shape[0] in CHATS:
            turns = fields.pop(shape[0])
            messages = [] if is_blank(turns) else to_messages(turns, shape[0])
            if any(message["content"] == fields.get("prompt") for message in messages):
                fields.pop("prompt", None)
            return self._chat(messages, 0, fields)
        return self._exchange(fields, *shape)

    def pair(self, fields: Fields) -> list[Draft]:
        if not all(side in fields for side in PAIR):
            raise InputError(
                f"a preference pair needs prompt, chosen and rejected, but found {list(fields)}. "
                "Map other names with columns."
            )
        asked = next(
            (n for n in ("prompt", "question", "instruction", *CHATS) if n in fields), None
        )
        drafts = []
        for side in PAIR:
            rest = dict(fields)
            if asked:
                drafts.append(self._exchange(rest, asked, side))
            elif (whole := _turns(rest[side], side)) and len(whole) > 1:
                drafts.append(self._chat(whole, len(whole) - 1, rest))
            else:
                raise InputError(f"{side} has no prompt. Add a prompt column, or map one.")
        for name in list(fields):
            if name not in rest or name in (*PAIR, *CHATS):
                del fields[name]
        return drafts

    def _exchange(self, fields: Fields, asked: str, answered: str) -> Draft:
        question, answer = fields.pop(asked), fields.pop(answered)
        prompt, reply = _turns(question, asked), _turns(answer, answered)
        if prompt is None and isinstance(question, str) and SPELLED.match(question):
            self.note("Prompts that look like messages but are strings, read as text")
        if reply and reply[0]["role"] in ("system", "user"):  # It may repeat the prompt.
            if prompt is None:
                if all(message["content"] != question for message in reply):
                    fields[asked] = question
                return self._chat(reply, 0, fields)
            if prompt[:1] == reply[:1]:
                shared = sum(1 for _ in takewhile(bool, map(eq, prompt, reply[:-1])))
                return self._chat(reply, shared, fields)
        if prompt is None:
            question = text_of(question, asked)
            extras = [text_of(fields.pop(n), n) for n in ("input", "context") if n in fields]
            question = "\n\n".join(part for part in (question, *extras) if part.strip())
            if not question:
                self.note("Rows with an empty prompt")
            history = _history(fields.pop("history", None))
            if self.tokenizer.chat_template is None and reply is None and not history:
                # Whoever writes prompt and completion has put the separator in.
                question += "" if asked == "prompt" else "\n"
                return self._joined(question, text_of(answer, answered), fields)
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

    def _chat(self, messages: list[Message], first: int, fields: Fields) -> Draft:
        """`first` is the first message that may be a target."""
        if self.tokenizer.chat_template is None:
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
        chat = Chat(messages, to_tools(fields.pop("tools", None)), self.tokenizer)
        chat.report_left_out(self.note)
        for message in messages:
            if message["role"] == "user" and self.special & set(TAG.findall(message["content"])):
                self.note("User messages with special-token text, read as those tokens")
        if self.train_on == "all":
            return Draft(text=chat.text, spans=None, templated=True)
        replies = [n for n in range(first, len(messages)) if messages[n]["role"] == "assistant"]
        wanted = []
        for index in replies[-1:] if self.train_on == "last" else replies:
            message = messages[index]
            if index == 0:
                self.note("Replies that open a conversation, not trained on")
            elif not message["content"].strip() and "tool_calls" not in message:
                self.note("Empty replies, not trained on")
            elif int(message.get("weight", 1)):
                wanted.append(index)
        return Draft(text=chat.text, spans=chat.replies(wanted, self.note), templated=True)


def _turns(value: Any, name: str) -> list[Message] | None:
    """The messages of a column that holds either messages or text."""
    spelled = isinstance(value, str) and name in CHATS
    return to_messages(value, name) if spelled or isinstance(value, list | dict) else None


def _system(fields: Fields) -> str | None:
    for name in ("system", "system_prompt"):
        if not is_blank(value := fields.pop(name, None)):
            return text_of(value, name)
    return None


def _history(value: Any) -> list[Message]:
    pairs = [] if is_blank(value) else unpacked(value, "history")
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise InputError(f"history must be a list of [question, answer], but is {value!r:.60}.")
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return to_messages(turns, "history")
