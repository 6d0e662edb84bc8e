"""`hf-attn eval`: the loss, perplexity and token accuracy of a model or an adapter."""

import json

from hf_attn.cli.flags import FlagParser
from hf_attn.cli.terminal import say
from hf_attn.runs.measuring import measure

FLAGS = (
    "model adapter revision trust_remote_code "
    "chat_template chat_template_kwargs data split columns train_on skip_bad_rows "
    "max_samples holdout group_column seed data_seed max_length overlong max_tokens share_prefixes "
    "encoding template_date keep_copies_together load_in_4bit use_cpu bf16 fp16 json"
).split()


def main(argv: list[str]) -> int:
    parser = FlagParser("eval", FLAGS)
    parser.add_argument("--json", action="store_true", help="Print the same as JSON.")
    config, options = parser.read(argv, "model", "data")
    report = measure(config)
    if options.json:
        say(json.dumps(report, indent=2))
        return 0
    say(f"{report['samples']:,} samples, {report['targets']:,} targets")
    say(f"loss: {report['loss']:.4f}")
    for name, loss in report.get("loss_by_source", {}).items():
        say(f"  {name}: {loss:.4f}")
    say(f"perplexity: {report['perplexity']:,.2f}")
    say(f"token accuracy: {report['token_accuracy']:.1%}")
    return 0
