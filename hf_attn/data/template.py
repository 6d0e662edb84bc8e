"""A tokenizer's chat template, and the habits of it that a few trial conversations reveal."""

import inspect
import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from hf_attn.data.marks import MarkedText
from hf_attn.data.messages import Message, Tool, with_calls
from hf_attn.data.records import JsonObject
from hf_attn.errors import InputError

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # how special tokens are spelled
# These steer `apply_chat_template` itself, and would never reach the template.
RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"}
RESERVED -= {"documents"}
REMEMBERED, REMEMBERED_CHARACTERS = 1000, 20_000  # renderings that are kept, and the size of each
# A template is a small program, so it can fail in any of these ways.
TEMPLATE_ERRORS = (
    TemplateError,
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)

QUESTION: Message = {"role": "user", "content": "TrialQuestion"}
ANSWER: Message = {"role": "assistant", "content": "TrialAnswer"}
FUNCTION = {"name": "trial", "arguments": {"key": "TrialValue"}}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "trial0001", "type": "function", "function": FUNCTION}],
}
RESULT: Message = {
    "role": "tool",
    "content": "TrialResult",
    "name": "trial",
    "tool_call_id": "trial0001",
}
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOL = {
    "type": "function",
    "function": {"name": "trial", "description": "A trial.", "parameters": PARAMETERS},
}


class ChatTemplate:
    """Renders conversations, with their text and arguments in the form that the template takes."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.eos_token = tokenizer.eos_token
        code = re.sub(r"(?s)\{#.*?#\}", " ", str(tokenizer.chat_template))  # without comments
        self._words = set(re.findall(r"\w+", code))
        self._remembered: dict[str, MarkedText] = {}

    def mentions(self, name: str) -> bool:
        """Whether the template can be reading a variable or a key of this name."""
        return name in self._words

    def render(
        self,
        messages: list[Message],
        tools: list[Tool] | None,
        variables: Mapping[str, object],
        *,
        prompt: bool = False,
    ) -> str:
        """The conversation's text, and with `prompt` the generation prompt after it."""
        if self._takes_arguments_as_text:
            messages = [with_calls(message, _arguments_as_text) for message in messages]
        if self._takes_parts:
            messages = list(map(_in_parts, messages))
        return self._apply(messages, tools, variables, prompt)

    def render_marked(
        self,
        messages: list[Message],
        tools: list[Tool] | None,
        variables: Mapping[str, object],
        *,
        prompt: bool,
    ) -> MarkedText:
        """`render` for marked messages, which are often the same from one record to the next."""
        key = repr((messages, tools, variables, prompt))
        if (found := self._remembered.get(key)) is None:
            found = MarkedText.read(self.render(messages, tools, variables, prompt=prompt))
            if len(self._remembered) == REMEMBERED:
                self._remembered.clear()
            if len(key) <= REMEMBERED_CHARACTERS:
                self._remembered[key] = found
        return found

    @cached_property
    def first_tag_after_a_reply(self) -> str:
        """The end-of-turn token, as it is written in the middle of a conversation."""
        found = TAG.search(self._after(ANSWER, [QUESTION, ANSWER, QUESTION]))
        return found[0] if found else ""

    @cached_property
    def has_end_of_turn(self) -> bool:
        """False where only the next turn's header tells that a reply is over, as with GLM."""
        return bool(self._after(ANSWER, [QUESTION, ANSWER]).strip())

    @cached_property
    def stop_before_final_eos(self) -> str:
        """The end-of-turn token, if only the last reply has an end token after it, as with Phi."""
        stop, eos = self.first_tag_after_a_reply, self.eos_token
        as_last = "".join(self._after(ANSWER, [QUESTION, ANSWER]).split())
        earlier = self._after(ANSWER, [QUESTION, ANSWER, QUESTION]).partition(QUESTION["content"])
        return stop if as_last == f"{stop}{eos}" and eos not in earlier[0] else ""

    @cached_property
    def unasked_prompt(self) -> str:
        """The generation prompt, if the template writes it even after the last reply."""
        ending = self._after(ANSWER, [QUESTION, ANSWER])
        tag = TAG.search(ending)
        return ending[tag.end() :] if tag and ending == self.generation_prompt else ""

    @cached_property
    def generation_prompt(self) -> str:
        """All that lies between a question and its reply."""
        return self._after(QUESTION, [QUESTION], prompt=True)

    @cached_property
    def header_after_a_call(self) -> str:
        """The first tag that a tool's result adds to the text."""
        before = self._trial([QUESTION, CALL], [TOOL])
        after = self._trial([QUESTION, CALL, RESULT], [TOOL])
        found = TAG.match(after, len(before)) if after.startswith(before) else None
        return found[0] if found else ""

    @cached_property
    def puts_results_before_text(self) -> bool:
        """Whether the text of a reply with calls comes after the calls' results."""
        conversation = [QUESTION, {**CALL, **ANSWER}, RESULT]
        return (
            ANSWER["content"] in self._trial(conversation, [TOOL]).partition(RESULT["content"])[2]
        )

    @cached_property
    def _takes_parts(self) -> bool:
        """Templates of vision models may show only text that comes as a list of parts."""
        plain, parts = (self._try([message], None) for message in (QUESTION, _in_parts(QUESTION)))
        return QUESTION["content"] not in plain and QUESTION["content"] in parts

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Given an object, such a template fails, or prints it in Python's notation."""
        as_object = self._try([QUESTION, CALL], [TOOL])
        as_text = self._try([QUESTION, with_calls(CALL, _arguments_as_text)], [TOOL])
        arguments = FUNCTION["arguments"]
        return (not as_object or str(arguments) in as_object) and json.dumps(arguments) in as_text

    def _after(self, message: Message, conversation: list[Message], *, prompt: bool = False) -> str:
        return self._trial(conversation, None, prompt=prompt).partition(message["content"])[2]

    def _trial(
        self, messages: list[Message], tools: list[Tool] | None, *, prompt: bool = False
    ) -> str:
        """What `render` gives, or nothing if the template refuses."""
        try:
            return self.render(messages, tools, {}, prompt=prompt)
        except InputError:
            return ""

    def _try(self, messages: list[Message], tools: list[Tool] | None) -> str:
        """Like `_trial`, but with the messages exactly as they are given."""
        try:
            return self._apply(messages, tools, {}, False)
        except InputError:
            return ""

    def _apply(
        self, messages: list[Message], tools: Any, variables: Mapping[str, Any], prompt: bool
    ) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompt, **variables
            )
        except TEMPLATE_ERRORS as error:
            raise InputError(
                f"the chat template refuses this conversation ({error}). Change the record, or use "
                "a model whose template takes it."
            ) from None
        return str(text)


def check_variables(variables: object) -> Mapping[str, object]:
    """Refuses `chat_template_kwargs` that could not reach a template."""
    if not isinstance(variables, Mapping):
        raise InputError(
            'chat_template_kwargs must be an object, such as {"enable_thinking": false}, but is '
            f"{variables!r:.60}."
        )
    if reserved := sorted(RESERVED.intersection(variables)):
        raise InputError(
            f"chat_template_kwargs cannot set {reserved[0]!r}, which is not a variable of the "
            "template's own. Remove it."
        )
    return variables


def _arguments_as_text(function: JsonObject, number: int) -> JsonObject:
    arguments = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return {**function, "arguments": arguments}


def _in_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}
