"""`hf-attn merge`: save an adapter and its base model as one plain model."""

from hf_attn.cli.flags import FlagParser
from hf_attn.cli.terminal import say
from hf_attn.runs.merge import merge


def main(argv: list[str]) -> int:
    parser = FlagParser("merge", "model adapter revision trust_remote_code output_dir".split())
    config, _ = parser.read(argv, "model", "output_dir")
    say(f"loaded again: the merged model {merge(config)}")
    say(f"saved the merged model in {config.output_dir}")
    return 0
