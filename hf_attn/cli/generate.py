"""`hf-attn generate`: a model's answer to one prompt, or a conversation with it."""

import sys
from collections.abc import Iterator
from pathlib import Path

from hf_attn.cli.flags import FlagParser
from hf_attn.cli.terminal import say
from hf_attn.runs.conversation import Dialogue

FLAGS = (
    "model adapter revision trust_remote_code chat_template chat_template_kwargs max_pixels seed "
    "load_in_4bit quantise_experts use_cpu bf16 fp16"
).split()


def main(argv: list[str]) -> int:
    parser = FlagParser("generate", FLAGS)
    parser.add_argument("--prompt", help="The user's turn. Unset, each line of input is one.")
    parser.add_argument("--system", help="A system message.")
    parser.add_argument("--max_new_tokens", type=int, default=512, help="The longest answer.")
    parser.add_argument("--temperature", type=float, help="0 is greedy. Unset, it is the model's.")
    parser.add_argument("--tools", type=Path, help="A JSON file of the tools that it may call.")
    parser.add_argument(
        "--image", type=Path, nargs="+", action="extend", help="Pictures for the first question."
    )
    config, options = parser.read(argv, "model")
    conversation = Dialogue(
        config,
        system=options.system,
        max_new_tokens=options.max_new_tokens,
        temperature=options.temperature,
        tools=options.tools,
        images=options.image or (),
    )
    for turn in _typed_turns() if options.prompt is None else [options.prompt]:
        conversation.reply(turn, lambda piece: say(piece, end=""))
        say("")
    return 0


def _typed_turns() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        say("Type a message, and press Enter. Ctrl-D ends the conversation.")
    while True:
        try:
            line = input("\n> " if is_typed else "")
        except EOFError:
            return
        if line.strip():
            yield line
