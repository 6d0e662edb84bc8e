"""Which replies of a conversation are learnt, and in what text.

A reply is learnt as the model would generate it: after all that it rests on, with its reasoning,
and through the token at which generation stops. One that the whole conversation's text does not
show in that way becomes a sample of its own.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from hf_attn.data.chat import template as trials
from hf_attn.data.chat.escaping import Escaper
from hf_attn.data.chat.replies import Anchor, Outline, RenderedChat, Span
from hf_attn.data.chat.template import QUESTION, SYSTEM, TAG, ChatTemplate, checked_variables
from hf_attn.data.records import MAX_CHARACTERS, checked_size
from hf_attn.data.shapes.columns import switch_of
from hf_attn.data.shapes.conversations import Conversation
from hf_attn.data.shapes.messages import TOOL_CALL_TEXT, Message, Tool, reasoning_of
from hf_attn.errors import InputError
from hf_attn.packing.pixels import ImageRef

TRAIN_ON = ("assistant", "last", "each_turn", "all")
MAX_SAMPLE_CHARACTERS = 16 * MAX_CHARACTERS  # in all the samples of one record
OPEN, CLOSE = "<think>", "</think>"
Marked = tuple[str, list[Span] | None]  # a text and its targets
Note = Callable[[str], None]  # counts a finding against the record that is being read


@dataclass(kw_only=True)
class SampleText:
    """A sample before it is tokenised."""

    text: str
    targets: list[Span] | None  # None: all of it
    escaper: Escaper | None = None  # for a chat, which has its special tokens and stand-ins
    is_text: bool = False
    images: Sequence[tuple[ImageRef, Span]] = ()


class TargetFinder:
    """Turns conversations into samples under one chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, object]) -> None:
        self.template = ChatTemplate(tokenizer, variables)
        self.escaper = Escaper(self.template)
        self._outlines: dict[str, Outline] = {}
        self._stops = tuple(x for x in (self.template.end_of_turn, self.template.eos_token) if x)

    def samples(self, record: Conversation, train_on: str, note: Note) -> list[SampleText]:
        if record.as_text and not record.as_text[0].strip():
            raise InputError("the prompt is empty. Add it, or skip such rows: --skip_bad_rows")
        samples, size = [], 0
        for text, targets in self._texts(record, train_on, note):
            samples.append(SampleText(text=text, targets=targets, escaper=self.escaper))
            if (size := size + len(text)) > MAX_SAMPLE_CHARACTERS:
                limit = f"{MAX_SAMPLE_CHARACTERS:,} characters"
                raise InputError(f"the record's samples are over the limit of {limit}. Split it.")
        return samples

    def _texts(self, record: Conversation, train_on: str, note: Note) -> Iterable[Marked]:
        template = self.template
        if self._is_formatted(record.prompt):
            return [self._as_formatted(record, train_on)]
        variables = self.escaper.data(checked_variables(record.variables))
        for name, value in (template.variables | variables).items():
            if name not in template.words:  # A switch does nothing then, as in inference.
                if value and (isinstance(value, list | dict) or " " in str(value)):
                    raise _left_out(f"the {name} in chat_template_kwargs", "chat_template_kwargs")
                note(f"Rows with {name!r:.60} in chat_template_kwargs, which the template lacks")
        messages, tools = list(map(self.prepared, record.messages)), self.escaper.data(record.tools)
        chat = RenderedChat(template, messages, tools, variables, self._outlines)
        if tools and template.render(messages, None, variables) == chat.text:
            shows_calls = trials.ARGUMENTS["key"] in template.trial(QUESTION, trials.CALL)
            raise _left_out("the list of tools", "tools" if shows_calls else "tools= tool_calls")
        if train_on == "all":
            return [_everything(chat)]
        replies = _learnt_replies(messages, record.first_target, train_on, note)
        return _replies(chat, replies, train_on == "each_turn", note)

    def prompt(self, messages: list[Message], tools: list[Tool] | None = None) -> SampleText:
        """The text after which the model writes its next reply, made as that of a sample is."""
        checked_size([messages, tools])
        turns = list(map(self.prepared, messages))
        asked = next((n for n, x in enumerate(messages, start=1) if x["role"] == "user"), 1)
        if not self._is_formatted(messages[asked - 1]["content"]):
            text = self.template.render(turns, self.escaper.data(tools), prompt=True)
        else:
            text, header = self._formatted(messages[:asked], tools), self.template.reply_header
            if turns[1:]:  # The conversation has gone on.
                whole = self.template.render([QUESTION, *turns[1:]], prompt=True)
                later = whole.partition(QUESTION["content"])[2].partition(header)[2]
                text = text.rpartition(header)[0] + header + later
        return SampleText(text=text, targets=[], escaper=self.escaper)

    def prepared(self, message: Message) -> Message:
        """The message as the template gets it. A reply that spells its end token ends only once."""
        if message["role"] == "developer" and not self._shows_developer:
            message = message | {"role": "system"}
        if message["role"] == "assistant" and message["content"].rstrip().endswith(self._stops):
            message = message | {"content": self._without_stop(message["content"])}
        return self.escaper.message(message)

    def _without_stop(self, text: str) -> str:
        end = len(text)
        for _ in range(2):  # Phi ends with both.
            body = text[:end].rstrip()
            end = next((len(body) - len(x) for x in self._stops if body.endswith(x)), end)
        return text[:end]

    @cached_property
    def _shows_developer(self) -> bool:
        return SYSTEM["content"] in self.template.trial(SYSTEM | {"role": "developer"}, QUESTION)

    @cached_property
    def _openings(self) -> tuple[str, ...]:
        """How a conversation starts, after the start token: a tag, or a line such as `User:`."""
        texts = (self.template.trial(*opening, QUESTION) for opening in ([], [SYSTEM]))
        starts = (self._without_bos(text).partition("Trial")[0].strip() for text in texts)
        return tuple(start.splitlines()[0] for start in starts if start)

    def _without_bos(self, text: str) -> str:
        return text.lstrip().removeprefix(self.template.tokenizer.bos_token or "").lstrip()

    def _is_formatted(self, prompt: str) -> bool:
        """Whether a prompt has been through the template. It then ends with a reply's header."""
        header = self.template.reply_header
        if not (prompt and header) or not self._without_bos(prompt).startswith(self._openings):
            return False
        if header in prompt and self.template.end_of_turn not in prompt.rpartition(header)[2]:
            return True
        if TAG.match(prompt.lstrip()) and prompt.rstrip().endswith(tuple(TAG.findall(header))):
            raise InputError(
                "the prompt is in the chat format, but does not end with the header of a reply. "
                "Add that, or give the conversation as messages."
            )
        return False

    def _formatted(self, opening: list[Message], tools: list[Tool] | None) -> str:
        """The prompt that these messages end with, after the template's start token."""
        if len(opening) > 1 or tools:
            raise InputError("a prompt in the chat format takes no system message and no tools.")
        prompt, bos = str(opening[0]["content"]), self.template.tokenizer.bos_token or ""
        is_missing = not prompt.startswith(bos) and self.template.trial(QUESTION).startswith(bos)
        return bos + prompt if is_missing else prompt

    def _as_formatted(self, record: Conversation, train_on: str) -> Marked:
        if not record.as_text:
            raise InputError(
                "a prompt in the chat format takes only an answer that is text, with no history, "
                "reasoning or image beside it. Give the conversation as messages."
            )
        prompt = self._formatted(record.messages[:-1], record.tools)
        answer, stop = self._without_stop(record.messages[-1]["content"]), self.template.end_of_turn
        if answer.rstrip().endswith(self.template.end_of_call):
            answer, stop, _ = answer.rpartition(self.template.end_of_call)
        text = prompt + self.escaper.raw_reply(answer) + stop
        targets = [(len(prompt), len(text))] if answer.strip() else []
        return text, None if train_on == "all" else targets


def _learnt_replies(messages: list[Message], first: int, train_on: str, note: Note) -> list[int]:
    replies = [n for n in range(first, len(messages)) if messages[n]["role"] == "assistant"]
    for number, message in enumerate(messages, start=1):
        if len(message) > 2 and switch_of(message) and message["role"] != "assistant":
            raise InputError(
                f'message {number} is switched on, but is no reply. Use train_on="all", or remove '
                "its switch."
            )
    learnt = []
    for index in replies[-1:] if train_on == "last" else replies:
        message = messages[index]
        if index == 0:
            note("Replies that open a conversation, and so answer nothing, not trained on")
        elif not message["content"].strip() and "tool_calls" not in message:
            note("Empty replies, not trained on")
        elif len(message) == 2 or switch_of(message) is not False:
            learnt.append(index)
    return learnt


def _everything(chat: RenderedChat) -> Marked:
    """All of the text, but for the replies that are switched off."""
    _check_shown(chat, chat.left_out(len(chat.messages)))
    edges = [0]
    for index, message in enumerate(chat.messages):
        is_reply = message["role"] == "assistant"
        if is_reply and chat.hides_reasoning(index):
            raise _left_out(f"the reasoning of message {index + 1}", "reasoning_content")
        if switch_of(message) is False and not (is_reply and index in chat.ends):
            raise InputError(
                f'message {index + 1} is switched off, but train_on="all" would learn it. Remove '
                "its switch, or set train_on otherwise."
            )
        edges += chat.span(index) if switch_of(message) is False else ()
    ends_with_reply = chat.messages[-1]["role"] == "assistant"
    is_open = ends_with_reply and not chat.template.has_end_of_turn
    text = chat.text + (_missing_stop(chat, index, len(chat.text)) if is_open else "")
    targets = list(zip(edges[::2], [*edges[1::2], len(text)], strict=True))
    return text, targets if len(targets) > 1 else None


def _replies(chat: RenderedChat, replies: list[int], each: bool, note: Note) -> Iterator[Marked]:
    """A sample for each reply that needs its own, and the whole text for all the others."""
    missing = set(chat.left_out(len(chat.messages)))
    gap = min((n for n, _ in _grounds(chat, missing)), default=len(chat.messages))
    text, spans = chat.text, []
    for index in replies:
        apart = each or (index, 0) in missing or gap <= index
        if not (apart or chat.hides_reasoning(index) or chat.moves_text(index)):
            start, end = chat.span(index)
            if not (stop := _missing_stop(chat, index, end)) or index == len(chat.messages) - 1:
                text = text[:end] + stop if stop else text
                spans.append((start, end + len(stop)))
                continue
        yield _as_generated(chat, index, note)
    if spans or not replies:
        yield text, spans


def _missing_stop(chat: RenderedChat, index: int, end: int) -> str:
    """The token at which generation stops, unless the reply that runs to `end` has it."""
    template = chat.template
    if not (stop := template.end_of_call if (index, 1) in chat.anchors else template.end_of_turn):
        raise InputError("nothing ends a reply, so the model would never stop. Set an eos_token.")
    # A template may have several endings for calls, as Llama 3.1's has for its built-in tools.
    is_last_call = (index, 1) in chat.anchors and index == len(chat.messages) - 1
    is_closed = chat.text.endswith(stop, 0, end) or (is_last_call and template.has_end_of_turn)
    return "" if is_closed else stop


def _as_generated(whole: RenderedChat, index: int, note: Note) -> Marked:
    """The prompt that inference would show for one reply, and then that reply."""
    chat = whole.up_to(index + 1)
    if missing := chat.left_out(index + 1):
        earlier = _grounds(chat, chat.left_out(index, of_prompt=True))
        _check_shown(chat, earlier + [anchor for anchor in missing if anchor[0] == index])
    prompt = chat.render(chat.messages[:index], prompt=True)
    start, end = chat.span(index)
    stop = _missing_stop(chat, index, end)
    reply, after = chat.text[start:end] + stop, "" if stop else chat.text[end:]
    reasoning, hidden = reasoning_of(chat.messages[index]), chat.hides_reasoning(index)
    agrees = chat.text.startswith(prompt)
    closing = TAG.search(reply.partition(reasoning)[2]) if reasoning else None
    if not agrees and closing and prompt.rstrip().endswith(closing[0]):
        note("Replies with reasoning, learnt as if chat_template_kwargs had enable_thinking")
        prompt = chat.text[:start]
    elif not agrees and (tag := TAG.match(reply)) and tag[0] in prompt:
        reply = reply.removeprefix(prompt[prompt.rindex(tag[0]) :])  # The prompt has opened it.
    if prompt.rstrip().endswith(OPEN) and (hidden or not (agrees or CLOSE in reply)):
        # DeepSeek's templates open the reasoning for the model, and never show any themselves.
        closed = reply.lstrip().startswith(CLOSE)
        reply = reasoning + reply if closed else f"{reasoning}\n{CLOSE}\n\n{reply.lstrip()}"
    elif hidden:
        raise _left_out(f"the reasoning of message {index + 1}", "reasoning_content")
    return prompt + reply + after, [(len(prompt), len(prompt + reply))]


def _grounds(chat: RenderedChat, anchors: Iterable[Anchor]) -> list[Anchor]:
    """Those that later replies rest on. A reply's text may leave the history, as reasoning does."""
    return [(n, part) for n, part in anchors if part or chat.messages[n]["role"] != "assistant"]


def _check_shown(chat: RenderedChat, missing: list[Anchor]) -> None:
    for index, part in missing:
        message = chat.messages[index]
        if part:
            raise _left_out(f"the tool calls of message {index + 1}", "tool_calls")
        if "tool_calls" in message:
            raise _left_out(f"the text beside the calls of message {index + 1}", TOOL_CALL_TEXT)
        raise _left_out(f"message {index + 1}, of the role {message['role']}", message["role"])


def _left_out(what: str, name: str) -> InputError:
    return InputError(
        f"the chat template leaves out {what}. Use a --chat_template that shows it, or do without "
        f"it: --columns {name}="
    )
