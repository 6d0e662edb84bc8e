"""`hf-attn eval`: a model's loss and accuracy, its own answers, or how it ranks pairs."""

import json
from pathlib import Path

from hf_attn.cli.flags import FlagParser
from hf_attn.cli.terminal import say
from hf_attn.errors import InputError
from hf_attn.runs.base_model import BaseModel
from hf_attn.runs.config import OBJECTIVE_FLAGS
from hf_attn.runs.measuring import Report, measure

FLAGS = (
    "model adapter revision trust_remote_code chat_template chat_template_kwargs template_date "
    "data split encoding columns train_on skip_bad_rows max_samples holdout keep_copies_together "
    "group_column seed data_seed max_length overlong max_tokens share_prefixes load_in_4bit "
    "streaming quantise_experts use_cpu bf16 fp16 max_pixels"
).split()
NEW_TOKENS = 512


def main(argv: list[str]) -> int:
    parser = FlagParser("eval", [*FLAGS, *OBJECTIVE_FLAGS])
    parser.add_argument("--json", action="store_true", help="Print the same as JSON.")
    parser.add_argument("--generate", action="store_true", help="Grade the model's own answers.")
    parser.add_argument("--max_new_tokens", type=int, help=f"The longest answer: {NEW_TOKENS}.")
    parser.add_argument("--answers", type=Path, help="A JSON Lines file for the answers.")
    config, options = parser.read(argv, "model", "data")
    limit = options.max_new_tokens
    if not options.generate and (options.answers or limit is not None):
        raise InputError("--answers and --max_new_tokens need --generate")
    if limit is not None and limit < 1:
        raise InputError(f"--max_new_tokens must be 1 or more, got {limit}")
    limit = (limit or NEW_TOKENS) if options.generate else None
    base = BaseModel.open(config, may_be_adapter=True)
    try:
        report = measure(base, config, max_new_tokens=limit, answers=options.answers)
    except InputError as error:
        if "columns" not in parser.inherited:
            raise
        note = f"--columns {config.columns} was taken from the run. Give --columns '' for none."
        raise InputError(f"{error}\n{note}") from error
    lines = _about_pairs(report) if "pairs" in report else _about_samples(report)
    say(json.dumps(report, indent=2) if options.json else "\n".join(lines))
    return 0


def _about_samples(report: Report) -> list[str]:
    lines = [
        f"{report['samples']:,} samples, {report['targets']:,} targets",
        f"loss: {report['loss']:.4f}",
        *(f"  {name}: {loss:.4f}" for name, loss in report.get("loss_by_source", {}).items()),
        f"perplexity: {report['perplexity']:,.2f}",
        f"token accuracy: {report['token_accuracy']:.1%}",
    ]
    if "answers" in report:
        lines.append(f"exact match: {report['exact_match']:.1%} of {report['answers']:,} answers")
        lines.append(f"stopped by themselves: {report['stopped']:.1%}")
    return lines


def _about_pairs(report: Report) -> list[str]:
    against = f", against {report['reference']}" if report["reference"] else ""
    return [
        f"{report['pairs']:,} pairs, by {report['objective']}{against}",
        f"loss: {report['loss']:.4f}",
        f"reward accuracy: {report['reward_accuracy']:.1%}",
        f"reward margin: {report['reward_margin']:.4f}",
    ]
