"""`hf-attn train`: fine-tune with `PackedTrainer`."""

import shlex
from contextlib import closing
from pathlib import Path

from hf_attn.attention.selection import choose
from hf_attn.cli.flags import FlagParser
from hf_attn.cli.main import INTERRUPTED
from hf_attn.cli.progress import ProgressDisplay
from hf_attn.cli.terminal import say, saying_the_log
from hf_attn.runs.finetuning import Interrupted, fine_tune
from hf_attn.runs.result import MERGED


def main(argv: list[str]) -> int:
    config, _ = FlagParser("train").read(argv, "model", "data", "output_dir")
    choose.cache_clear()  # Only a new choice of backend is logged.
    try:
        with saying_the_log(), closing(ProgressDisplay()) as progress:
            summary = fine_tune(config, progress)
    except Interrupted as stop:
        say(str(stop))
        return INTERRUPTED

    folder = Path(config.output_dir)
    model = f"--model {shlex.quote(str(folder))}"
    if config.trust_remote_code:
        model += " --trust_remote_code"
    commands = [f"generate {model}", f"eval {model} --data FILE"]
    summary.append(f"saved the {'adapter' if config.lora_rank else 'model'} in {folder}")
    if config.merge:
        summary.append(f"saved the merged model in {folder / MERGED}")
    elif config.lora_rank:
        commands.append(f"merge {model} --output_dir {shlex.quote(f'{folder}-merged')}")
    say("\n".join(["", *summary, "", "next:", *(f"  hf-attn {line}" for line in commands)]))
    return 0
