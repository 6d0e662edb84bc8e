"""Which replies of a conversation are learnt, and in what text."""

from hf_attn.data.chat.replies import LEFT_OUT, Chat
from hf_attn.data.columns import is_blank
from hf_attn.data.messages import KNOWN_KEYS, reasoning_of, switch_of
from hf_attn.data.report import Note
from hf_attn.data.template import TAG
from hf_attn.data.tokens import Draft

TRAIN_ON = ("assistant", "last", "each_turn", "all")
USE_EACH_TURN = 'To learn them, use train_on="each_turn", as the reasoning recipe does.'
LOST_REASONING = LEFT_OUT.format("Passages of reasoning")
OPEN, CLOSE = "<think>", "</think>"


def chat_drafts(chat: Chat, first: int, train_on: str, note: Note) -> list[Draft]:
    """The conversation's samples. `first` is the first message that may be a target."""
    chat.report_left_out(note)
    _report_keys(chat, train_on, note)
    replies = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if train_on != "each_turn":
        for _ in filter(chat.hides_reasoning, replies):
            note(LOST_REASONING, advice=USE_EACH_TURN)
    if train_on == "all":
        return [Draft(text=chat.text, spans=None, templated=True)]
    replies = [index for index in replies if index >= first]
    wanted = [
        n for n in (replies[-1:] if train_on == "last" else replies) if _is_learnt(chat, n, note)
    ]
    if train_on == "each_turn" and wanted:
        return [_as_generated(chat, index, note) for index in wanted]
    return [_in_place(chat, wanted, note)]


def _is_learnt(chat: Chat, index: int, note: Note) -> bool:
    message = chat.messages[index]
    if index == 0:
        note("Replies that open a conversation, not trained on")
    elif not message["content"].strip() and "tool_calls" not in message:
        note("Empty replies, not trained on")
    else:
        return switch_of(message) is not False and index in chat.ends
    return False


def _report_keys(chat: Chat, train_on: str, note: Note) -> None:
    """Name whatever a message says about learning that is not followed."""
    for message in chat.messages:
        if len(message) == 2:  # a role and a content
            continue
        reply, switch = message["role"] == "assistant", switch_of(message)
        if switch is False and train_on == "all":
            note('Messages that are switched off, but learnt because of train_on="all"')
        elif switch and not reply and train_on != "all":
            note("Messages that are switched on, but are no replies and so not trained on")
        for key in message.keys() - KNOWN_KEYS if reply else ():
            if not is_blank(message[key]) and not chat.template.mentions(key):
                note(f"Replies whose key {key!r:.60} is not used")


def _in_place(chat: Chat, replies: list[int], note: Note) -> Draft:
    """The whole conversation, with these replies as its targets."""
    text, spans = chat.text, []
    for index in replies:
        start, end = chat.span(index)
        if chat.moves_text(index):
            note(
                "Texts beside tool calls that the chat template moves after the results, not "
                "trained on",
                advice=USE_EACH_TURN,
            )
        # A tag that opens every turn, the model's own too, is no sign that a plain reply is over.
        stop, calls = chat.missing_stop(index), "tool_calls" in chat.messages[index]
        if stop and (calls or stop not in chat.template.generation_prompt):
            text += stop
            end = len(text)
        elif chat.anchored and end == chat.marks.get((index, 0)):
            note("Replies that the chat template puts no end-of-turn token after")
        spans.append((start, end))
    return Draft(text=text, spans=spans, templated=True)


def _as_generated(whole: Chat, index: int, note: Note) -> Draft:
    """The prompt that inference would show for one reply, and then that reply."""
    chat = Chat(whole.template, whole.messages[: index + 1], whole.tools, whole.variables)
    prompt = chat.render(chat.messages[:index], prompt=True)
    start, end = chat.span(index)
    reply = chat.text[start:end] + chat.missing_stop(index)
    reasoning, hidden = reasoning_of(chat.messages[index]), chat.hides_reasoning(index)
    agrees = chat.text.startswith(prompt)
    if not agrees and reasoning and not hidden and _closes_reasoning(prompt, reply, reasoning):
        note(
            "Replies with reasoning that the generation prompt leaves no room for",
            advice='Turn it on with chat_template_kwargs, such as {"enable_thinking": true}.',
        )
        prompt = chat.text[:start]
    elif not agrees:
        reply = _without_overlap(prompt, reply)
    if prompt.rstrip().endswith(OPEN) and (hidden or not (agrees or CLOSE in reply)):
        # DeepSeek's templates open the reasoning for the model, and never show any themselves.
        closed = reply.lstrip().startswith(CLOSE)
        reply = reasoning + reply if closed else f"{reasoning}\n{CLOSE}\n\n{reply.lstrip()}"
    elif hidden:
        note(LOST_REASONING)
    span = len(prompt), len(prompt) + len(reply)
    return Draft(text=prompt + reply + chat.text[end:], spans=[span], templated=True)


def _closes_reasoning(prompt: str, reply: str, reasoning: str) -> bool:
    """Whether the prompt already ends with the tag that follows the reply's reasoning."""
    closing = TAG.search(reply.partition(reasoning)[2])
    return closing is not None and prompt.rstrip().endswith(closing[0])


def _without_overlap(prompt: str, reply: str) -> str:
    """The reply without an opening, such as that of its reasoning, which the prompt has written."""
    if (tag := TAG.match(reply)) and tag[0] in prompt:
        return reply.removeprefix(prompt[prompt.rindex(tag[0]) :])
    return reply
