"""What generation needs of a chat template: the tokens of a prompt, and the tokens to stop at."""

from collections.abc import Mapping

from transformers import PreTrainedTokenizerBase

from hf_attn.data.chat.targets import TargetFinder
from hf_attn.data.chat.template import ChatTemplate
from hf_attn.data.records import checked_size
from hf_attn.data.shapes.messages import Message
from hf_attn.data.shapes.tools import Tool

Variables = Mapping[str, object] | None  # for the template


def end_of_turn(tokenizer: PreTrainedTokenizerBase, variables: Variables = None) -> str | None:
    """The tag with which the targets of every reply without calls end, such as `<|im_end|>`."""
    return next(iter(stop_tokens(tokenizer, variables)), None)


def stop_tokens(tokenizer: PreTrainedTokenizerBase, variables: Variables = None) -> list[str]:
    """`end_of_turn`, and then the tag that ends a tool call, if that is another."""
    if tokenizer.chat_template is None:
        return []
    template = ChatTemplate(tokenizer, variables or {})
    return [tag for tag in dict.fromkeys([template.end_of_turn, template.end_of_call]) if tag]


def prompt_ids(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    tools: list[Tool] | None = None,
    variables: Variables = None,
) -> list[int]:
    """The tokens after which the model writes its next reply, made as those of a sample are."""
    checked_size([messages, tools])
    tokenizer("")  # clears the truncation and padding that the last call left in it
    finder = TargetFinder(tokenizer, variables or {})
    return finder.escaper.encode([finder.prompt(messages, tools)])[0][0]
