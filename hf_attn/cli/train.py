"""`hf-attn train`: fine-tune with `PackedTrainer`."""

import shlex
from contextlib import closing
from pathlib import Path

from hf_attn.attention.selection import choose
from hf_attn.cli.flags import FlagParser
from hf_attn.cli.main import INTERRUPTED
from hf_attn.cli.progress import ProgressDisplay
from hf_attn.cli.terminal import say, saying_the_log
from hf_attn.runs.card import Outcome
from hf_attn.runs.finetuning import Interrupted, fine_tune
from hf_attn.runs.folder import MERGED
from hf_attn.runs.inspection import describe_seen
from hf_attn.runs.verify import describe


def main(argv: list[str]) -> int:
    config, _ = FlagParser("train").read(argv, "model", "data", "output_dir")
    choose.cache_clear()  # Only a new choice of backend is logged.
    try:
        with saying_the_log(), closing(ProgressDisplay()) as progress:
            outcome = fine_tune(config, progress)
    except Interrupted as stop:
        say(str(stop))
        return INTERRUPTED
    say("\n".join(["", *_summary(outcome), "", "next:", *_next_commands(outcome)]))
    return 0


def _summary(outcome: Outcome) -> list[str]:
    lines = [outcome.describe_losses()]
    lines += [f"  {name}: {loss:.4f} after" for name, loss in outcome.loss_by_source.items()]
    if outcome.best_step is not None:
        lines.append(f"kept the weights of step {outcome.best_step} of {outcome.steps}, the best")
    if outcome.seen_in_training:
        lines.append(describe_seen(outcome.seen_in_training, outcome.measured))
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
    config, folder = outcome.config, Path(outcome.config.output_dir)
    lines.append(describe(outcome.differences))
    lines.append(f"saved the {'adapter' if config.lora_rank else 'model'} in {folder}")
    if config.merge:
        lines.append(f"saved the merged model in {folder / MERGED}")
    return lines


def _next_commands(outcome: Outcome) -> list[str]:
    config, folder = outcome.config, Path(outcome.config.output_dir)
    model = (
        f"--model {shlex.quote(str(folder))}" + " --trust_remote_code" * config.trust_remote_code
    )
    commands = [f"generate {model}", f"eval {model} --data FILE"]
    if config.lora_rank and not config.merge:
        commands.append(f"merge {model} --output_dir {shlex.quote(f'{folder}-merged')}")
    return [f"  hf-attn {command}" for command in commands]
