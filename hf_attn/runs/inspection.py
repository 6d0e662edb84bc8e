"""`hf-attn inspect`: what a model would learn from some data, and at what cost."""

import math
import re
import warnings
from dataclasses import asdict, replace
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from hf_attn.attention.boundaries import Ints
from hf_attn.data.chat.template import TAG
from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.models.capabilities import capabilities
from hf_attn.models.parts import model_parts
from hf_attn.packing.sample import Sample
from hf_attn.patches.apply import patched
from hf_attn.patches.experts import FOUR_BITS, routable
from hf_attn.patches.memory_estimate import Estimate, Machine
from hf_attn.planning.epoch import StepSize
from hf_attn.planning.passes import Purpose
from hf_attn.planning.step import plan_step
from hf_attn.runs.base_model import BaseModel
from hf_attn.runs.config import DEFAULTS, RunConfig
from hf_attn.runs.data import count_seen_in_training, load_data
from hf_attn.runs.trainable import trainable_skeleton
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.dataset import IndexedData, Rows, each_row
from hf_attn.training.memory import Demand, choose_fit
from hf_attn.training.micro_batch import collate_pass
from hf_attn.training.objectives.base import Objective
from hf_attn.training.rows import RowCounts, RowReader, row_name
from hf_attn.training.step_source import budget_for, cpu_max_tokens, rules_for

STREAMED_ROWS = 10_000  # that are read from a stream
SIMULATED_STEPS = 50
GIB = 2**30
REPEATS = re.compile(rf"({TAG.pattern})\1{{3,}}")  # an image's tokens, which are shown as a count
Report = dict[str, Any]  # as `--json` prints it
Features = dict[str, str | None]  # for each of our savings, None if a run gets it, and else why not


def inspect(config: RunConfig, *, ranks: int, show: int, gpu_memory: float | None = None) -> Report:
    """No weights are loaded, and nothing runs, so a recipe for GPUs can be inspected anywhere."""
    if ranks < 1 or show < 0:
        raise InputError("--ranks must be 1 or more, and --show 0 or more")
    if gpu_memory is not None and not 0 < gpu_memory < math.inf:
        raise InputError(f"--gpu_memory is one GPU's memory in GiB, got {gpu_memory}")
    args = config.training_arguments(use_cpu=True, bf16=False, fp16=False)
    base = BaseModel.open(config)
    objective = config.make_objective()
    model, reader = trainable_skeleton(base, config), base.row_reader(args, objective)
    data, held_out = load_data(config, args, base.preprocessor, pairs=len(reader.sides) == 2)
    seen = count_seen_in_training(data, held_out)
    data = list(islice(data, STREAMED_ROWS)) if config.streaming else data
    report = _survey(data, reader, base.tokenizer, show)
    report |= {"evaluation_rows": len(held_out or ()), "seen_in_training": seen}
    report["why_not"] = features_of(model, args)
    args.share_prefixes = report["why_not"]["shared_prefixes"] is None
    corpus = _trainable_rows(data, reader)
    report["plan"] = corpus and _plan(corpus, args, model, ranks, objective)
    if corpus and gpu_memory:
        machine = Machine(memory=gpu_memory * GIB, ranks=ranks)
        report["gpu_memory"] = _estimate_recipes(base, config, args, corpus, machine)
    return report


def features_of(model: nn.Module, args: PackedTrainingArguments) -> Features:
    """From the capabilities that the trainer reads too. The model may be on the meta device."""
    can = capabilities(model)
    unshared = None if args.share_prefixes else "--share_prefixes is false"
    if args.neftune_noise_alpha:  # The model shows this only once training has begun.
        unshared = "NEFTune gives each sample a noise of its own"
    unfused = "label smoothing needs all the logits" if args.label_smoothing_factor else None
    return {
        "packing": can.why_not_pack,
        "shared_prefixes": can.why_not_share or unshared,
        "fused_loss": can.why_not_fuse_loss or unfused,
    }


def describe_features(features: Features) -> list[str]:
    """The lines about what a run gets, and why it lacks the rest.

    >>> describe_features({"packing": None, "fused_loss": "it has its own"})
    ['this run gets: packing', '  no fused loss, as it has its own']
    """
    reasons = {name.replace("_", " "): reason for name, reason in features.items()}
    given = ", ".join(name for name, reason in reasons.items() if reason is None)
    lacking = [f"  no {name}, as {reason}" for name, reason in reasons.items() if reason]
    return [f"this run gets: {given or 'one sample in each forward, without padding'}", *lacking]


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


def describe_seen(seen: int, evaluated: int) -> str:
    return f"{seen:,} of {evaluated:,} evaluation samples also occur in training"


def _survey(data: Any, reader: RowReader, tokenizer: PreTrainedTokenizerBase, show: int) -> Report:
    lengths, targets, too_long, without_target, samples = [], 0, [], [], []
    images: set[str] = set()
    for number, row in enumerate(each_row(data)):
        example = reader.read(row, where := row_name(row, number))
        lengths += [len(sample.ids) for sample in example]
        targets += sum(sample.targets for sample in example)
        images |= {image.checksum for sample in example for image in sample.images}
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
        "images": len(images),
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
    spans = ((str(tokenizer.decode([token for token, _ in run])), target) for target, run in runs)
    return [
        {"text": REPEATS.sub(_counted, text) if sample.images else text, "target": bool(target)}
        for text, target in spans
    ]


def _counted(repeats: re.Match[str]) -> str:
    return f"{repeats[1]}*{len(repeats[0]) // len(repeats[1])}"


def _histogram(lengths: Ints) -> list[dict[str, int]]:
    powers = np.ceil(np.log2(lengths.clip(min=1))).astype(int)
    counts = enumerate(np.bincount(powers).tolist())
    return [{"up_to": 2**power, "samples": n} for power, n in counts if power >= powers.min()]


def _trainable_rows(data: Rows, reader: RowReader) -> IndexedData | None:
    """None if no sample is left to train on."""
    reader = replace(reader, overlong="drop" if reader.overlong == "error" else reader.overlong)
    if not any(reader.examples(row, n, RowCounts()) for n, row in enumerate(each_row(data))):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The report has the same counts.
        return IndexedData(data, reader)


def _plan(
    corpus: IndexedData,
    args: PackedTrainingArguments,
    model: nn.Module,
    ranks: int,
    objective: Objective,
) -> Report:
    options = args.packing_options(ranks)
    rules = rules_for(model, options, objective, ranks)
    max_tokens = args.max_tokens or cpu_max_tokens(int(corpus.lengths.max()), rules)
    budget = budget_for(model, max_tokens, ranks)
    steps = len(corpus.plan(options.step_size, options.seed))
    costs, tokens, computed = [], 0, 0
    batches = corpus.batches(options.step_size, options.seed, 0)
    for batch in islice(batches, min(steps, SIMULATED_STEPS)):
        by_rank = [
            [collate_pass(batch, x, rules) for x in own if x.pieces and x.purpose is Purpose.LOSS]
            for own in plan_step(batch, budget, rules)
        ]
        costs.append([sum(one.cost(budget) for one in passes) for passes in by_rank])
        tokens += int(batch.lengths.sum())
        computed += sum(one.tokens for passes in by_rank for one in passes)
    return {
        **asdict(corpus.counts),
        "batch_size": args.per_device_train_batch_size,
        "padding_saved": padding_share(corpus, args),
        "sources": source_shares(corpus),
        "ranks": ranks,
        "max_tokens": budget.max_tokens,
        "steps_per_epoch": steps,
        "simulated_steps": len(costs),
        "imbalance": float(np.max(costs, axis=1).sum() / np.mean(costs, axis=1).sum() - 1),
        "shared_tokens": tokens - computed,
        "shared_share": 1 - computed / tokens,
    }


def _estimate_recipes(
    base: BaseModel,
    config: RunConfig,
    args: PackedTrainingArguments,
    data: IndexedData,
    machine: Machine,
) -> list[dict[str, Any]]:
    """For each way to hold the weights, with the run's other settings. The GPUs compute in bf16."""
    adapter = {"lora_rank": config.lora_rank or DEFAULTS["lora_rank"]}
    whole = {"lora_rank": 0, "adapter": None, "merge": False}
    plain: dict[str, Any] = {"load_in_4bit": False, "shard": False, "tp_size": 1}
    config = replace(config, trainer={**config.trainer, "expert_parallel": 1})
    recipes: dict[str, dict[str, Any]] = {
        "lora": adapter,
        "qlora": adapter | {"load_in_4bit": True},
        "full": whole,
        **({"fsdp": whole | {"shard": True}} if machine.ranks > 1 else {}),
    }
    return [
        {"recipe": name, **_estimate(base, replace(config, **plain | own), args, data, machine)}
        for name, own in recipes.items()
    ]


def _estimate(
    base: BaseModel,
    config: RunConfig,
    args: PackedTrainingArguments,
    data: IndexedData,
    machine: Machine,
) -> dict[str, Any]:
    model = trainable_skeleton(base, config)
    _store_as_in_training(model, in_4_bits=config.load_in_4bit)
    machine = replace(machine, is_sharded=config.shard)
    options = args.packing_options(machine.ranks)
    layers = model_parts(model)[1].config.num_hidden_layers
    asks = args.gradient_checkpointing or getattr(args, "activation_checkpointing", False)
    with patched(model):
        rules = rules_for(model, options, config.make_objective(), machine.ranks)
        size, cut_over = options.step_size, machine.ranks if rules.context_parallel else 1
        demand = Demand(
            longest=-(-int(data.lengths.max()) // cut_over),
            step_tokens=int(size.tokens or size.samples * data.lengths.mean()) // machine.ranks,
            max_tokens=options.max_tokens,
            checkpointed=layers if asks else 0,
            is_sharded=config.shard,
        )
        estimate = Estimate(model, torch.bfloat16, torch.device("cuda"), supposed=machine)
        fit = choose_fit(estimate, rules, demand)
        max_tokens = options.max_tokens or estimate.default_max_tokens(
            fit.carried, fit.checkpointed
        )
        forward = min(max_tokens, demand.step_tokens)
        forward = forward if fit.rules.chunk_samples else max(forward, demand.longest)
        weights, peak = (estimate.bytes_taken(x, fit.checkpointed) for x in (0, forward))
        room = estimate.tokens_that_fit(fit.checkpointed, offload=bool(fit.checkpointed))
    return {
        "fits": forward <= room,
        "weights_gib": weights / GIB,
        "peak_gib": peak / GIB,
        "max_tokens": max_tokens,
        "checkpointed_layers": fit.checkpointed,
        "layers": layers,
    }


def _store_as_in_training(model: nn.Module, *, in_4_bits: bool) -> None:
    """Trained weights stay in fp32. Frozen ones go to bf16, or as matrices to half a byte each."""
    if not hasattr(model, "peft_config"):
        return
    root = model_parts(model)[0]
    unquantised = {
        *root.get_input_embeddings().parameters(),
        *root.get_output_embeddings().parameters(),
    }
    for experts in routable(model) if in_4_bits else ():
        vars(experts)[FOUR_BITS] = {}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            is_stack = weight.ndim == 3 and FOUR_BITS in vars(module)
            is_matrix = is_stack or (weight.ndim == 2 and isinstance(module, nn.Linear))
            if weight.requires_grad or not weight.is_floating_point():
                continue
            if in_4_bits and is_matrix and weight not in unquantised:
                weight.data = weight.new_empty(weight.numel() // 2, dtype=torch.uint8)
            else:
                weight.data = weight.data.bfloat16()
