"""What a model would learn from some data, and at what cost. No weights are loaded."""

import warnings
from dataclasses import asdict, replace
from itertools import groupby, islice
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedTokenizerBase

from hf_attn.attention.boundaries import Ints
from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.sample import Sample
from hf_attn.planning.epoch import StepSize
from hf_attn.planning.passes import Purpose
from hf_attn.planning.step import plan_step
from hf_attn.runs import loading
from hf_attn.runs.data import load_data
from hf_attn.runs.features import features_of
from hf_attn.runs.settings import Values, run_settings, training_arguments
from hf_attn.runs.tokenizer import load_tokenizer
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.dataset import IndexedData, Rows, each_row
from hf_attn.training.micro_batch import collate_pass
from hf_attn.training.objectives.base import Objective
from hf_attn.training.rows import RowCounts, RowReader, row_name
from hf_attn.training.step_source import budget_for, cpu_max_tokens, rules_for

STREAMED_ROWS = 10_000  # that are read from a stream
SIMULATED_STEPS = 50
Report = dict[str, Any]  # as `--json` prints it


def inspect(values: Values, *, ranks: int, show: int) -> Report:
    if ranks < 1 or show < 0:
        raise InputError("--ranks must be 1 or more, and --show 0 or more")
    run = loading.with_base_model(run_settings(values))
    # Nothing runs here, so a recipe for GPUs can be inspected anywhere.
    args = training_arguments(values | {"use_cpu": True, "bf16": False, "fp16": False})
    model = loading.model_without_weights(run)
    tokenizer = load_tokenizer(run)
    data, _ = load_data(run, args, tokenizer, pairs=run.objective == "dpo")
    data = list(islice(data, STREAMED_ROWS)) if run.streaming else data
    reader = loading.row_reader(run, args, tokenizer)
    report = _rows(data, reader, tokenizer, show)
    report["why_not"] = features_of(model, args)
    args.share_prefixes = report["why_not"]["shared_prefixes"] is None
    report["plan"] = _plan(data, reader, args, model, ranks, loading.objective_of(run))
    return report


def padding_share(corpus: IndexedData, args: PackedTrainingArguments) -> float:
    """The share of padding in an epoch of shuffled batches of per_device_train_batch_size."""
    size = StepSize(tokens=None, samples=args.per_device_train_batch_size)
    batches = (corpus.lengths[step] for step in corpus.plan(size, args.packing_options().seed))
    return float(1 - corpus.lengths.sum() / sum(len(x) * x.max() for x in batches))


def source_shares(corpus: IndexedData) -> dict[str, dict[str, float]]:
    """For each of several sources, its `token_share` and its `target_share`."""
    sources: dict[str, dict[str, float]] = {}
    for key, share in corpus.shares().items():
        kind, _, name = key.partition("/")
        sources.setdefault(name, {})[kind] = share
    return sources


def describe_sources(sources: dict[str, dict[str, float]]) -> list[str]:
    return [
        f"  {name}: {x['token_share']:.0%} of the tokens, {x['target_share']:.0%} of the targets"
        for name, x in sources.items()
    ]


def _rows(data: Any, reader: RowReader, tokenizer: PreTrainedTokenizerBase, show: int) -> Report:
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
            names = [where] if len(example) == 1 else [f"{where}, {side}" for side in reader.sides]
            for name, sample in zip(names, example, strict=True):
                samples.append({"where": name, "spans": _spans(sample, tokenizer)})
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


def _spans(sample: Sample, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, object]]:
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
    data: Rows,
    reader: RowReader,
    args: PackedTrainingArguments,
    model: nn.Module,
    ranks: int,
    objective: Objective,
) -> Report | None:
    """None if no sample is left to train on."""
    reader = replace(reader, overlong="drop" if reader.overlong == "error" else reader.overlong)
    if not any(reader.examples(row, n, RowCounts()) for n, row in enumerate(each_row(data))):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The report has the same counts.
        corpus = IndexedData(data, reader)
    batch, seed = args.per_device_train_batch_size, args.packing_options().seed
    size = StepSize(
        tokens=args.tokens_per_step, samples=batch * args.gradient_accumulation_steps * ranks
    )
    rules = rules_for(model, args.packing_options(ranks), objective, ranks)
    cap = args.max_tokens or cpu_max_tokens(int(corpus.lengths.max()), rules)
    budget = budget_for(model, cap, ranks)
    cap = budget.max_tokens
    steps = corpus.plan(size, seed)
    costs, tokens, computed = [], 0, 0
    for step in islice(corpus.batches(size, seed, 0), min(len(steps), SIMULATED_STEPS)):
        own = [
            [collate_pass(step, x, rules) for x in passes if x.pieces and x.purpose is Purpose.LOSS]
            for passes in plan_step(step, budget, rules)
        ]
        cost, count = (
            [sum(x.cost(budget) for x in xs) for xs in own],
            sum(x.tokens for xs in own for x in xs),
        )
        costs.append(cost)
        tokens, computed = tokens + int(step.lengths.sum()), computed + count
    return {
        **asdict(corpus.counts),
        "batch_size": batch,
        "padding_saved": padding_share(corpus, args),
        "sources": source_shares(corpus),
        "ranks": ranks,
        "max_tokens": cap,
        "steps_per_epoch": len(steps),
        "simulated_steps": len(costs),
        "imbalance": float(np.max(costs, axis=1).sum() / np.mean(costs, axis=1).sum() - 1),
        "shared_tokens": tokens - computed,
        "shared_share": 1 - computed / tokens,
    }
