"""A tokenizer's chat template, and the habits of it that a few trial conversations reveal."""

import inspect
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import Template, TemplateError
from jinja2.runtime import Context
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template

from hf_attn.data.records import JsonObject
from hf_attn.data.shapes.messages import IMAGE_MARK, Message, Tool, with_calls
from hf_attn.errors import InputError

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # how special tokens are spelled
# These steer `apply_chat_template` itself, and would never reach the template.
RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"}
RESERVED -= {"documents"}
# A template is a small program, so it can fail in any of these ways.
TEMPLATE_ERRORS: tuple[type[Exception], ...] = (TemplateError, TypeError, ValueError, LookupError)
TEMPLATE_ERRORS += (AttributeError, ArithmeticError, RecursionError)

SYSTEM: Message = {"role": "system", "content": "TrialSystem"}
QUESTION: Message = {"role": "user", "content": "TrialQuestion"}
ANSWER: Message = {"role": "assistant", "content": "TrialAnswer"}
ARGUMENTS = {"key": "TrialValue"}
CALLED = {"id": "trial0001", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [CALLED]}
RESULT: Message = {"role": "tool", "content": "Trial7", "name": "f", "tool_call_id": "trial0001"}
SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOL = {"type": "function", "function": {"name": "f", "description": "F.", "parameters": SCHEMA}}


class ChatTemplate:
    """Renders conversations, with their text and arguments in the form that the template takes."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, object]) -> None:
        self.tokenizer, self.variables = tokenizer, dict(checked_variables(variables))
        self.eos_token = str(tokenizer.eos_token or "")
        code = re.sub(r"(?s)\{#.*?#\}", " ", str(tokenizer.chat_template))  # without comments
        self.words = set(re.findall(r"\w+", code))  # It can only read a variable of such a name.

    def render(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        variables: Mapping[str, object] | None = None,
        *,
        prompt: bool = False,
    ) -> str:
        """The conversation's text, and with `prompt` the generation prompt after it."""
        if self._takes_arguments_as_text:
            messages = [with_calls(message, _arguments_as_text) for message in messages]
        messages = [_in_parts(x) if self._takes_parts or "images" in x else x for x in messages]
        return self._apply(messages, tools, {**self.variables, **(variables or {})}, prompt)

    def render_unchecked(self, messages: list[Message]) -> str:
        """The template's own output, at a fraction of `render`'s cost. Empty if it refuses."""
        try:
            code, given = self._compiled
            context = Context(code.environment, given | {"messages": messages}, None, code.blocks)
            return "".join(code.root_render_func(context))
        except TEMPLATE_ERRORS:
            return ""

    @cached_property
    def _compiled(self) -> tuple[Template, JsonObject]:
        """The template, and all that it sees but the messages, which `render` would gather anew."""
        code = _compile_jinja_template(self.tokenizer.get_chat_template())
        given = {"tools": None, "documents": None, "add_generation_prompt": False}
        return code, dict(code.globals) | self.tokenizer.special_tokens_map | given | self.variables

    def trial(self, *messages: Message, prompt: bool = False) -> str:
        """Their text, after a system message if the template needs one. Empty if it refuses."""
        tools = [TOOL] if any("tool_calls" in message for message in messages) else None
        for opening in ([], [SYSTEM]):
            with suppress(InputError):
                return self.render([*opening, *messages], tools, prompt=prompt)
        return ""

    def _after_a_reply(self, *later: Message) -> str:
        text = self.trial(QUESTION, ANSWER, *later).partition(ANSWER["content"])[2]
        return text.partition(QUESTION["content"])[0]

    @cached_property
    def end_of_turn(self) -> str:
        """The tag at which generation stops after a reply without calls.

        Where the template writes none, it is the next turn's header, or else the tokenizer's.
        """
        ending = self._after_a_reply().removesuffix(self.unasked_prompt).strip()
        if self.stop_before_final_eos or (self.eos_token and self.eos_token in ending):
            return self.stop_before_final_eos or self.eos_token
        header = self._after_a_reply(QUESTION).lstrip()
        tags = [*self.tokenizer.get_added_vocab(), *TAG.findall(ending or header)]
        found = (x for x in tags if (ending.endswith(x) if ending else header.startswith(x)))
        return max(found, key=len, default=self.eos_token)

    @cached_property
    def end_of_call(self) -> str:
        """The tag at which generation stops after a tool call."""
        before, after = self.trial(QUESTION, CALL), self.trial(QUESTION, CALL, RESULT)
        if not self.has_end_of_turn:
            header = TAG.match(after, len(before)) if after.startswith(before) else None
            return header[0] if header else self.end_of_turn
        ending = before.removesuffix(self.unasked_prompt).rstrip()
        last = [tag for tag in TAG.findall(ending) if ending.endswith(tag)]
        return last[0] if last and not self.stop_before_final_eos else self.end_of_turn

    @cached_property
    def has_end_of_turn(self) -> bool:
        """False where only the next turn's header tells that a reply is over, as with GLM."""
        return bool(self._after_a_reply().strip())

    @cached_property
    def stop_before_final_eos(self) -> str:
        """The end-of-turn token, if only the last reply has an end token after it, as with Phi."""
        as_last, in_the_middle = self._after_a_reply(), self._after_a_reply(QUESTION)
        stop, eos = "".join(TAG.findall(in_the_middle)[:1]), self.eos_token
        return stop if "".join(as_last.split()) == stop + eos and eos not in in_the_middle else ""

    @cached_property
    def unasked_prompt(self) -> str:
        """The generation prompt, if the template writes it even after the last reply."""
        tag = TAG.search(ending := self._after_a_reply())
        return ending[tag.end() :] if tag and ending == self.generation_prompt else ""

    @cached_property
    def generation_prompt(self) -> str:
        """All that lies between a question and its reply."""
        return self.trial(QUESTION, prompt=True).partition(QUESTION["content"])[2]

    @cached_property
    def reply_header(self) -> str:
        """The generation prompt, up to any reasoning that it opens or rules out."""
        return re.split(r"<\W*(?:think|channel>)", self.generation_prompt)[0].strip()

    @cached_property
    def puts_results_before_text(self) -> bool:
        """Whether the text of a reply with calls comes after the calls' results."""
        text = self.trial(QUESTION, CALL | ANSWER, RESULT)
        return ANSWER["content"] in text.partition(RESULT["content"])[2]

    @cached_property
    def _takes_parts(self) -> bool:
        """Templates of vision models may show only text that comes as a list of parts."""
        plain, parts = (self._as_given([x], None) for x in (QUESTION, _in_parts(QUESTION)))
        return QUESTION["content"] not in plain and QUESTION["content"] in parts

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Given an object, such a template fails, or prints it in Python's notation."""
        as_object = self._as_given([QUESTION, CALL], [TOOL])
        as_text = self._as_given([QUESTION, with_calls(CALL, _arguments_as_text)], [TOOL])
        return (not as_object or str(ARGUMENTS) in as_object) and json.dumps(ARGUMENTS) in as_text

    def _as_given(self, messages: list[Message], tools: list[Tool] | None) -> str:
        with suppress(InputError):
            return self._apply(messages, tools, {}, False)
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
                f"the chat template refuses this conversation ({error}). Change its messages, or "
                "use a template that takes it."
            ) from None
        return str(text)


def stop_tokens(
    tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, object] | None = None
) -> list[str]:
    """The tag that ends a reply, such as `<|im_end|>`, and then any other that ends a call."""
    if tokenizer.chat_template is None:
        return []
    template = ChatTemplate(tokenizer, variables or {})
    return [tag for tag in dict.fromkeys([template.end_of_turn, template.end_of_call]) if tag]


def checked_variables(variables: Mapping[str, object]) -> Mapping[str, object]:
    """Refuses `chat_template_kwargs` that could not reach a template."""
    if not isinstance(variables, Mapping):
        raise InputError(f"chat_template_kwargs must be an object, but is {variables!r:.60}.")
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
    if "images" not in message:
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    parts = [
        {"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece}
        for piece in filter(None, re.split(f"({IMAGE_MARK})", message["content"]))
    ]
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}
