"""`hf-attn merge`: save an adapter and its base model as one plain model."""

from pathlib import Path

from hf_attn.cli.terminal import say
from hf_attn.runs.flags import FlagParser
from hf_attn.runs.merging import merge
from hf_attn.runs.settings import run_settings


def main(argv: list[str]) -> int:
    values = FlagParser("merge", ["model", "adapter", "output_dir"]).read(
        argv, "model", "output_dir"
    )
    merge(run_settings(values), Path(values["output_dir"]))
    say(f"saved the merged model in {values['output_dir']}")
    return 0
