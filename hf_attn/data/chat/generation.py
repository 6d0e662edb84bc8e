"""What generation needs of a chat template: the tokens of a prompt, and the token to stop at."""

from collections.abc import Mapping

from transformers import PreTrainedTokenizerBase

from hf_attn.data.chat.replies import Chat
from hf_attn.data.messages import Message, Tool
from hf_attn.data.template import ANSWER, QUESTION, TAG, ChatTemplate
from hf_attn.errors import InputError


def end_of_turn(
    tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, object] | None = None
) -> str | None:
    """The tag with which the targets of a plain reply end, such as `<|im_end|>`."""
    if tokenizer.chat_template is None:
        return None
    for opening in ([], [{"role": "system", "content": "Be brief."}]):
        messages = [*opening, QUESTION, ANSWER]
        try:
            chat = Chat(ChatTemplate(tokenizer), messages, None, variables or {})
            _, end = chat.span(len(messages) - 1)
        except InputError:
            continue
        ending = chat.text[:end].rpartition(ANSWER["content"])[2]
        tags = TAG.findall(ending + chat.missing_stop(len(messages) - 1))
        return str(tags[-1] if tags else tokenizer.eos_token)
    return None


def prompt_ids(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    tools: list[Tool] | None = None,
    variables: Mapping[str, object] | None = None,
) -> list[int]:
    """The tokens after which the model writes its next reply."""
    text = ChatTemplate(tokenizer).render(messages, tools, variables or {}, prompt=True)
    return list(tokenizer.encode(text, add_special_tokens=False))
