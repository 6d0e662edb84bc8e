"""Text stays text: a message that spells `<|im_end|>` must not end its turn.

Before a conversation is rendered, each such spelling is replaced by a stand-in of the same length.
To tokenise it, the two are swapped: the messages get their text back, and what the template wrote
becomes the stand-ins, which a twin of the tokenizer knows in place of the real tokens.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Encoding, Regex, Tokenizer, pre_tokenizers

from hf_attn.data.chat.template import ANSWER, CALL, QUESTION, RESULT, SYSTEM, ChatTemplate
from hf_attn.data.shapes.messages import Message

FIRST_STAND_IN = 0x13000  # Hieroglyphs, which templates print as they are.
ALWAYS_CONTENT = re.compile(r"think|thought|reason|python_tag|<channel|channel>", re.IGNORECASE)
END_OF_TEXT = re.compile(r"end.?of.?text")
RESULT_TAGS = ("<tool_response>", "</tool_response>")  # A user's message in these is a result.


class Escaper:
    """Keeps the tokens with which a template frames turns and tool calls out of the text."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._backend = template, template.tokenizer.backend_tokenizer
        self._added = {x.content: x for x in self._backend.get_added_tokens_decoder().values()}
        turn_tokens, call_tokens = self._frames(template)
        tokens = sorted(turn_tokens | call_tokens)
        self._stand_ins = {x: chr(FIRST_STAND_IN + n) + x[1:] for n, x in enumerate(tokens)}
        self._swaps = self._stand_ins | {alias: x for x, alias in self._stand_ins.items()}
        self._in_messages, self._in_data = _any_of(turn_tokens), _any_of(tokens)
        self._stand_in, self._either = _any_of(self._stand_ins.values()), _any_of(self._swaps)
        normalised = any(self._added[token].normalized for token in tokens)
        self._normalizer = self._backend.normalizer if normalised else None

    def _frames(self, template: ChatTemplate) -> tuple[set[str], set[str]]:
        """The tokens around turns, and those that a reply itself writes around its calls."""
        special = {name for name, token in self._added.items() if token.special}
        tags = special | {name for name in self._added if re.search(r"[^\w\s].", name.strip())}
        tags = {name for name in tags if name.strip() and not ALWAYS_CONTENT.search(name)}

        def written(*messages: Message) -> set[str]:
            text = template.trial(SYSTEM, *messages) or template.trial(*messages)
            return {name for name in tags if name in text}

        turns = written(QUESTION, ANSWER, QUESTION, ANSWER | {"reasoning_content": "Hm."})
        reply = template.trial(QUESTION, CALL).partition(QUESTION["content"])[2]
        calls = {name for name in tags - turns - {template.end_of_call} if name in reply}
        # Some frames show in no trial. A default system prompt may name content tokens, though.
        code, unprompted = str(template.tokenizer.chat_template), template.trial(QUESTION)
        controls = {x for x in tags if (x in special or x.startswith("<|")) and x not in unprompted}
        others = {name for name in controls if name in code or END_OF_TEXT.search(name)}
        named = template.tokenizer.special_tokens_map
        kinds = ("bos", "eos", "pad", "unk", "image")
        others |= tags & {named.get(f"{kind}_token") for kind in kinds}
        return (turns | written(QUESTION, CALL, RESULT) | others) - calls, calls

    def message(self, message: Message) -> Message:
        """The message with stand-ins. In results and arguments, a call's tags get them too."""
        content, pattern = message["content"], self._in_messages
        if len(message) == 2 and not self._in_data.search(content):
            return message
        if message["role"] == "tool":
            return dict(self.data(message))
        escaped = {
            k: self.data(x, None if k == "tool_calls" else pattern) for k, x in message.items()
        }
        if content.startswith(RESULT_TAGS[0]) and content.rstrip().endswith(RESULT_TAGS[1]):
            pattern = _any_of(self._stand_ins.keys() - RESULT_TAGS)
            escaped["content"] = self.data(content, pattern)
        return escaped

    def raw_reply(self, text: str) -> str:
        """A reply that bypasses the template. It keeps the frames that belong inside a reply."""
        pieces = self._inner_frames.split(text)
        pieces[::2] = self.data(pieces[::2], self._in_messages)
        return "".join(pieces)

    @cached_property
    def _inner_frames(self) -> re.Pattern[str]:
        """Such as gpt-oss's `<|end|><|start|>assistant`, between its reasoning and its answer."""
        template, frames = self._template, set()
        for reply in (ANSWER | {"reasoning_content": "TrialWhy", "thinking": "TrialWhy"}, CALL):
            asked = template.trial(QUESTION, reply).partition(QUESTION["content"])[2]
            inside = asked.partition(template.reply_header)[2].rpartition("Trial")[0]
            frames.update(re.findall(f"(?:{self._in_messages.pattern})+[a-z]*", inside))
        return re.compile(f"({_any_of(frames).pattern})")

    def data(self, value: Any, pattern: re.Pattern[str] | None = None) -> Any:
        """Any JSON value with stand-ins in its strings."""
        if isinstance(value, str):
            return (pattern or self._in_data).sub(lambda found: self._stand_ins[found[0]], value)
        if isinstance(value, dict):
            return {self.data(key, pattern): self.data(x, pattern) for key, x in value.items()}
        return [self.data(item, pattern) for item in value] if isinstance(value, list) else value

    def encode(self, texts: list[str]) -> list[tuple[list[int], Encoding]]:
        """The ids of each rendered conversation, and the encoding that has their offsets."""
        self._template.tokenizer("")  # clears the truncation and padding that its last call left
        done = []
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            if text.isascii() or not (self._stand_in.search(text) or self._has_lookalike(text)):
                done.append((encoding.ids, encoding))
                continue
            twin, real_ids = self._twin
            swapped = self._either.sub(lambda found: self._swaps[found[0]], text)
            own = twin.encode(swapped, add_special_tokens=False)
            done.append(([real_ids.get(token, token) for token in own.ids], own))
        return done

    def _has_lookalike(self, text: str) -> bool:
        """Whether the normaliser would make a token of some text, as NFKC does of wide letters."""
        normalised = self._normalizer.normalize_str(text) if self._normalizer else text
        return len(self._in_data.findall(normalised)) > len(self._in_data.findall(text))

    @cached_property
    def _twin(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """A tokenizer that has the stand-ins as its tokens, and the real id of each added token."""
        backend, twin = self._backend, Tokenizer(self._backend.model)
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        twin.post_processor = backend.post_processor
        # A vocabulary may have the token as an ordinary piece too. Then it is cut in two.
        pieces = [
            x
            for x in self._stand_ins
            if backend.token_to_id(x) in twin.encode(x, add_special_tokens=False).ids
        ]
        if pieces:
            starts = "|".join(f"{re.escape(x[0])}(?={re.escape(x[1:])})" for x in pieces)
            steps = [backend.pre_tokenizer, pre_tokenizers.Split(Regex(starts), "isolated")]
            twin.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step])
        tokens = {
            number: AddedToken(alias, lstrip=x.lstrip, rstrip=x.rstrip, normalized=False)
            if (alias := self._stand_ins.get(x.content))
            else x
            for number, x in backend.get_added_tokens_decoder().items()
        }
        twin.add_tokens(list(tokens.values()))
        return twin, {twin.token_to_id(x.content): number for number, x in tokens.items()}


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
