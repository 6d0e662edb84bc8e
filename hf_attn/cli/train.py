"""`hf-attn train`: fine-tune with `PackedTrainer`."""

import shlex
from contextlib import closing

from hf_attn.attention.selection import choose
from hf_attn.cli.main import INTERRUPTED
from hf_attn.cli.progress import Progress
from hf_attn.cli.terminal import say, saying_the_log
from hf_attn.runs.finetuning import Interrupted, fine_tune
from hf_attn.runs.flags import FlagParser
from hf_attn.runs.outcome import Outcome
from hf_attn.runs.ownership import MERGED


def main(argv: list[str]) -> int:
    parser = FlagParser("train")
    values = parser.read(argv, "model", "data", "output_dir")
    choose.cache_clear()  # Only a new choice of backend is logged.
    try:
        with saying_the_log(), closing(Progress()) as progress:
            outcome = fine_tune(values, parser, progress)
    except Interrupted as stop:
        say(str(stop))
        return INTERRUPTED
    say("\n".join(["", *_summary(outcome), "", "next:", *_next_commands(outcome)]))
    return 0


def _summary(outcome: Outcome) -> list[str]:
    lines = [outcome.describe_losses()]
    lines += [f"  {name}: {loss:.4f} after" for name, loss in outcome.loss_by_source.items()]
    if outcome.computed_tokens:
        tokens = f"tokens computed: {outcome.computed_tokens:,}"
        if padded := outcome.padded_tokens:
            tokens += f", where padded batches of {outcome.batch_size} would compute about "
            tokens += f"{padded:,} ({padded / outcome.computed_tokens:.1f} times as many)"
        lines += [
            tokens,
            f"speed: {outcome.tokens_per_second:,.0f} tokens per second",
            f"peak memory: {outcome.peak_memory_gib:.1f} GiB",
        ]
    lines.append(f"saved the {'adapter' if outcome.run.lora_rank else 'model'} in {outcome.folder}")
    if outcome.run.merge:
        lines.append(f"saved the merged model in {outcome.folder / MERGED}")
    return lines


def _next_commands(outcome: Outcome) -> list[str]:
    model = f"--model {shlex.quote(str(outcome.folder))}"
    commands = [f"generate {model}", f"eval {model} --data FILE"]
    if outcome.run.lora_rank and not outcome.run.merge:
        commands.append(f"merge {model} --output_dir {shlex.quote(f'{outcome.folder}-merged')}")
    return [f"  hf-attn {command}" for command in commands]
