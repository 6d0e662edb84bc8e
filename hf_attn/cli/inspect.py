"""`hf-attn inspect`: what a model would learn from some data, and at what cost. No weights load."""

import json
import sys
import warnings
from dataclasses import asdict, replace
from itertools import groupby, islice
from typing import Any

import numpy as np

from hf_attn.attention.boundaries import Ints
from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.collator import collate
from hf_attn.packing.planner import Budget, StepSize
from hf_attn.packing.sample import Sample
from hf_attn.runs import loading, settings
from hf_attn.runs.data import load_data
from hf_attn.training import options
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.rows import RowCounts, RowReader, row_name
from hf_attn.training.sources import IndexedData, each_row
from hf_attn.training.step import cost_of, plan_forwards

STREAMED_ROWS = 10_000  # that are read from a stream
SIMULATED_STEPS = 50
LISTED = 5  # rows of each kind that the text names; --json has all


def main(argv: list[str]) -> int:
    parser = settings.make_parser("inspect", "--model M --data D")
    parser.add_argument("--ranks", type=int, default=1, help="The ranks to plan the steps for.")
    parser.add_argument("--show", type=int, default=3, help="The samples to print.")
    parser.add_argument("--json", action="store_true", help="Print the same as JSON.")
    values = settings.read_values(parser, argv)
    if values["ranks"] < 1 or values["show"] < 0:
        raise InputError("--ranks must be 1 or more, and --show 0 or more")
    # Nothing runs here, so a recipe for GPUs can be inspected anywhere.
    run, args = settings.build(values | {"use_cpu": True, "bf16": False, "fp16": False})
    config = loading.load_config(run).get_text_config()
    tokenizer = loading.load_tokenizer(run)
    data, _ = load_data(run, args, tokenizer, pairs=run.objective == "dpo")
    data = list(islice(data, STREAMED_ROWS)) if run.streaming else data
    reader = loading.row_reader(run, args, config)
    report = _rows(data, reader, tokenizer, values["show"])
    report["plan"] = _plan(data, reader, args, config, values["ranks"])
    print(json.dumps(report, indent=2) if values["json"] else _as_text(report))
    return 0


def _rows(data: Any, reader: RowReader, tokenizer: Any, show: int) -> dict[str, Any]:
    lengths, targets, too_long, without_target, samples = [], 0, [], [], []
    for number, row in enumerate(each_row(data)):
        example = reader.read(row, where := row_name(row, number))
        lengths += [len(sample.ids) for sample in example]
        targets += sum(sample.targets for sample in example)
        if reader.max_length and max(len(sample.ids) for sample in example) > reader.max_length:
            too_long.append(where)
        if not all(sample.targets for sample in example):
            without_target.append(where)
        if number < show:
            samples += [{"where": where, "spans": _spans(sample, tokenizer)} for sample in example]
    if not sum(lengths):
        raise InputError("no tokens are left to train on: check the data, and --holdout")
    return {
        "rows": len(data),
        "tokens": sum(lengths),
        "targets": targets,
        "target_share": targets / sum(lengths),
        "median_length": float(np.median(lengths)),
        "longest": max(lengths),
        "histogram": _histogram(np.array(lengths)),
        "max_length": reader.max_length,
        "too_long": too_long,
        "without_target": without_target,
        "samples": samples,
    }


def _spans(sample: Sample, tokenizer: Any) -> list[dict[str, Any]]:
    runs = groupby(
        zip(sample.ids.tolist(), sample.labels, strict=True), lambda x: x[1] != IGNORE_INDEX
    )
    return [
        {"text": tokenizer.decode([token for token, _ in run]), "target": bool(target)}
        for target, run in runs
    ]


def _histogram(lengths: Ints) -> list[dict[str, int]]:
    powers = np.ceil(np.log2(lengths.clip(min=1))).astype(int)
    counts = enumerate(np.bincount(powers).tolist())
    return [{"up_to": 2**power, "samples": n} for power, n in counts if power >= powers.min()]


def _plan(
    data: Any, reader: RowReader, args: PackedTrainingArguments, config: Any, ranks: int
) -> dict[str, Any] | None:
    """None if no sample is left to train on."""
    reader = replace(reader, overlong="drop" if reader.overlong == "error" else reader.overlong)
    if not any(reader.examples(row, n, RowCounts()) for n, row in enumerate(each_row(data))):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The report has the same counts.
        corpus = IndexedData(data, reader)
    batch, seed = args.per_device_train_batch_size, args._packing()["seed"]
    size = StepSize(
        tokens=args.tokens_per_step, samples=batch * args.gradient_accumulation_steps * ranks
    )
    longest, share = int(corpus.lengths.max()), args.share_prefixes
    cap = args.max_tokens or options.cpu_max_tokens(longest, share_prefixes=share)
    budget = Budget(ranks=ranks, max_tokens=cap, attention=options.attention_cost(config))
    steps = corpus.plan(size, seed)
    costs, tokens, computed = [], 0, 0
    for step in islice(corpus.batches(size, seed, 0), min(len(steps), SIMULATED_STEPS)):
        batches = [
            [
                collate([s for i in x for s in step.fetch(i)], share_prefixes=share)
                for x in forwards
                if x
            ]
            for forwards in plan_forwards(step, budget, share_prefixes=share)
        ]
        costs.append([sum(cost_of(x, budget) for x in own) for own in batches])
        tokens += int(step.lengths.sum())
        computed += sum(x["input_ids"].numel() for own in batches for x in own)
    shuffled = corpus.lengths[np.concatenate(steps)]
    padded = sum(len(x) * x.max() for x in np.split(shuffled, range(batch, len(shuffled), batch)))
    return {
        **asdict(corpus.counts),
        "batch_size": batch,
        "padding_saved": float(1 - shuffled.sum() / padded),
        "ranks": ranks,
        "max_tokens": cap,
        "steps_per_epoch": len(steps),
        "simulated_steps": len(costs),
        "imbalance": float(np.max(costs, axis=1).sum() / np.mean(costs, axis=1).sum() - 1),
        "shared_tokens": tokens - computed,
        "shared_share": 1 - computed / tokens,
    }


def _as_text(report: dict[str, Any]) -> str:
    most = max(row["samples"] for row in report["histogram"])
    lines = [
        f"{report['rows']:,} rows, {report['tokens']:,} tokens, {report['target_share']:.0%} of "
        f"them targets. Median {report['median_length']:,.0f}, longest {report['longest']:,}.",
        "",
        *(
            f"  up to {x['up_to']:>7,} {x['samples']:>9,} {'#' * -(-40 * x['samples'] // most)}"
            for x in report["histogram"]
        ),
        "",
        f"too long for max_length={report['max_length']}: {_listed(report['too_long'])}",
        f"without a target: {_listed(report['without_target'])}",
    ]
    if plan := report["plan"]:
        lines += [
            f"left out of this plan: {plan['lost_tokens']:,} tokens",
            f"padding saved: {plan['padding_saved']:.0%} of padded batches of {plan['batch_size']}",
            f"steps per epoch: {plan['steps_per_epoch']:,}",
            f"in the first {plan['simulated_steps']} steps, with ranks={plan['ranks']} and "
            f"max_tokens={plan['max_tokens']}:",
            f"  balance: the costliest rank is {plan['imbalance']:.1%} above the mean",
            f"  shared prefixes save {plan['shared_tokens']:,} tokens, {plan['shared_share']:.0%}",
        ]
    start, end = ("\033[1;32m", "\033[0m") if sys.stdout.isatty() else ("[[", "]]")
    for sample in report["samples"]:
        text = (start + x["text"] + end if x["target"] else x["text"] for x in sample["spans"])
        lines += ["", f"--- {sample['where']}, with {start}targets{end} marked", "".join(text)]
    return "\n".join(lines)


def _listed(rows: list[str]) -> str:
    more = "; ..." if len(rows) > LISTED else ""
    return f"{len(rows):,} ({'; '.join(rows[:LISTED])}{more})" if rows else "none"
