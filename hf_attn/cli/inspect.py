"""`hf-attn inspect`: what a model would learn from some data, and at what cost. No weights load."""

import json
import sys

from hf_attn.cli.flags import FlagParser
from hf_attn.cli.terminal import printable, say
from hf_attn.runs import inspection

LISTED = 5  # rows of each kind that the text names; --json has all


def main(argv: list[str]) -> int:
    parser = FlagParser("inspect")
    parser.add_argument("--ranks", type=int, default=1, help="The ranks to plan the steps for.")
    parser.add_argument("--show", type=int, default=3, help="The samples to print.")
    parser.add_argument("--gpu_memory", type=float, help="Estimate what fits a GPU of so many GiB.")
    parser.add_argument("--json", action="store_true", help="Print the same as JSON.")
    config, options = parser.read(argv, "model", "data")
    report = inspection.inspect(
        config, ranks=options.ranks, show=options.show, gpu_memory=options.gpu_memory
    )
    if options.json:
        say(json.dumps(report, indent=2))
        return 0
    say(_as_text(report, options.gpu_memory))
    for sample in report["samples"]:
        print(_marked(sample))
    return 0


def _as_text(report: inspection.Report, gpu_memory: float | None) -> str:
    most = max(row["samples"] for row in report["histogram"])
    rows = f"{report['rows']:,} rows"
    if (samples := sum(row["samples"] for row in report["histogram"])) != report["rows"]:
        rows += f" ({samples:,} samples)"
    lines = [
        f"{rows}, {report['tokens']:,} tokens, {report['target_share']:.0%} of "
        f"them targets. Median {report['median_length']:,.0f}, longest {report['longest']:,}.",
        "",
        *(
            f"  up to {x['up_to']:>7,} {x['samples']:>9,} {'#' * -(-40 * x['samples'] // most)}"
            for x in report["histogram"]
        ),
        "",
        f"too long for max_length={report['max_length']}: {_listed(report['too_long'])}",
        f"without a target: {_listed(report['without_target'])}",
        *inspection.describe_features(report["why_not"]),
    ]
    if report["evaluation_rows"]:
        lines.append(
            f"held out for evaluation, and not counted above: {report['evaluation_rows']:,}"
        )
    if report["images"]:
        lines.append(f"distinct images: {report['images']:,}")
    if seen := report["seen_in_training"]:
        lines.append(inspection.describe_seen(seen, report["evaluation_rows"]))
    if plan := report["plan"]:
        steps = f"{plan['simulated_steps']} steps" if plan["simulated_steps"] > 1 else "step"
        lines += inspection.describe_sources(plan["sources"])
        lines += [
            f"left out of this plan: {plan['lost_tokens']:,} tokens",
            f"padding saved: {plan['padding_saved']:.0%} of padded batches of {plan['batch_size']}",
            f"steps per epoch: {plan['steps_per_epoch']:,}",
            f"in the first {steps}, with ranks={plan['ranks']} and "
            f"max_tokens={plan['max_tokens']}:",
            f"  balance: the costliest rank is {plan['imbalance']:.1%} above the mean",
        ]
    if plan and report["why_not"]["shared_prefixes"] is None:
        saved = f"{plan['shared_tokens']:,} tokens, {plan['shared_share']:.0%}"
        lines.append(f"  shared prefixes save {saved}")
    if estimates := report.get("gpu_memory"):
        gpus = f"each of {plan['ranks']} GPUs" if plan["ranks"] > 1 else "one GPU"
        lines.append(f"an estimate for {gpus} of {gpu_memory:g} GiB, in bf16 with AdamW:")
        lines += map(_estimated, estimates)
    return "\n".join(lines)


def _estimated(row: inspection.Report) -> str:
    verdict = "fits" if row["fits"] else "does not fit"
    line = f"  {row['recipe']}: {verdict}. {row['weights_gib']:.1f} GiB for weights and optimizer"
    if not row["fits"]:
        return line
    checkpointed = f"{row['checkpointed_layers']} of {row['layers']} layers checkpointed"
    line += f", {row['peak_gib']:.1f} in all"
    return f"{line}, with max_tokens={row['max_tokens']} and {checkpointed}"


def _marked(sample: inspection.Report) -> str:
    start, end = ("\033[1;32m", "\033[0m") if sys.stdout.isatty() else ("[[", "]]")
    spans = ((printable(span["text"]), span["target"]) for span in sample["spans"])
    text = "".join(start + text + end if is_target else text for text, is_target in spans)
    return f"\n--- {printable(sample['where'])}, with {start}targets{end} marked\n{text}"


def _listed(rows: list[str]) -> str:
    more = "; ..." if len(rows) > LISTED else ""
    return f"{len(rows):,} ({'; '.join(rows[:LISTED])}{more})" if rows else "none"
