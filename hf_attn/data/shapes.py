"""The shapes of record that are understood. To add one, add a line to `SHAPES`."""

import re
from typing import Literal, NamedTuple


class Shape(NamedTuple):
    """The columns that a record needs, and what they hold."""

    kind: Literal["tokens", "text", "chat", "exchange", "pair"]
    columns: tuple[str, ...]


def chat(messages: str) -> Shape:
    """A whole conversation, in any spelling that `to_messages` reads."""
    return Shape("chat", (messages,))


def exchange(prompt: str, answer: str) -> Shape:
    """A prompt and its answer, each a string or messages."""
    return Shape("exchange", (prompt, answer))


def pair(chosen: str, rejected: str) -> Shape:
    """A better and a worse answer. Their prompt is in one of `PROMPTS`, or inside them."""
    return Shape("pair", (chosen, rejected))


# The first row that fits a record decides. Two fits in one row are ambiguous.
SHAPES: tuple[tuple[Shape, ...], ...] = (
    (Shape("tokens", ("input_ids",)),),
    (
        chat("messages"),
        chat("conversations"),
        chat("conversation"),
        exchange("prompt", "completion"),
        exchange("question", "answer"),
        exchange("instruction", "output"),
    ),
    tuple(exchange(prompt, "response") for prompt in ("prompt", "question", "instruction")),
    (exchange("prompt", "answer"), exchange("prompt", "output"), exchange("question", "output")),
    (pair("chosen", "rejected"),),
    (exchange("input", "output"),),
    (Shape("text", ("text",)),),
    (chat("contents"),),  # Gemini
    (exchange("query", "response"),),  # ms-swift
    (pair("preferred_output", "non_preferred_output"),),  # OpenAI
    (pair("chosen_messages", "rejected_messages"),),  # LLaMA-Factory
    (pair("chosen_response", "rejected_response"),),
    (pair("response", "rejected_response"),),  # ms-swift, as are the next three
    (pair("conversation", "rejected_response"),),
    (pair("messages", "rejected_response"),),
    (pair("messages", "rejected_messages"),),
)
ALL_SHAPES = [shape for row in SHAPES for shape in row]
CHATS = tuple(shape.columns[0] for shape in ALL_SHAPES if shape.kind == "chat")
PROMPTS = ("prompt", "question", "instruction", *CHATS, "query", "input")
SHAPES_HELP = (
    "Expected messages, conversations, prompt and completion, question and answer, instruction and "
    'output, text, or input_ids. Map other names with columns, as in {"prompt": "q", '
    '"completion": "a"}.'
)

# Columns that may come with a conversation, each under the names that it goes by.
SYSTEM = ("system", "system_prompt", "system_instruction", "systeminstruction")
TOOLS = ("tools", "tool_config", "toolconfig")
# Columns that may come with token ids: which are targets, and where packed samples end.
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
LENGTHS = ("seq_lengths", "seq_lens", "doc_lens", "sequence_lengths", "document_lengths")
STARTS = "seq_start_id"  # NeMo's offsets, which lack the row's end
OFFSETS = ("cu_seqlens", "cu_seqlens_q", "cu_seq_lens", "cu_seq_lens_q", "seq_boundaries", STARTS)
SAMPLE_NUMBERS = ("attention_mask", "segment_ids", "document_ids", "sequence_ids", "seq_idx")

OPTIONAL = {*SYSTEM, *TOOLS, "input", "context", "history", "chat_template_kwargs"}
OPTIONAL |= {"labels", "position_ids", *MASKS, *LENGTHS, *OFFSETS, *SAMPLE_NUMBERS}
NAMES = OPTIONAL | {name for shape in ALL_SHAPES for name in shape.columns}
# Never read, and so named in a warning: the sample is probably incomplete without these columns,
# or they say what to learn from it, or where packed samples end.
TELLING = re.compile(
    r"images?|audios?|videos?|documents|choices|passage|functions|enable_thinking|kto_tag|train"
    r"|training|trainable|train_on\w*|(\w+_)?(labels?|weights?|loss|masks?|rewards?|advantages?)(_\w+)?"
    r"|\w+_train|train_turns|learn|ignore|skip|(is_|un)?desirable"
    r"|lengths|\w+_(seq_lens|seqlens|boundaries)|positions|input_pos|doc_ids"
)
VERDICTS = ("label", "kto_tag")  # If false, the answer is an example of what not to say.
