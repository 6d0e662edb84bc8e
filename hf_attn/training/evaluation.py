"""Evaluation and prediction: a loss weighted by token, and one result a sample, in order."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import EvalPrediction, Trainer
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.prefix_tree import PrefixTree
from hf_attn.parallel.metadata import gather_one_each
from hf_attn.patches.apply import patched
from hf_attn.training.dataset import IndexedData
from hf_attn.training.memory import MemoryFitter
from hf_attn.training.micro_batch import MicroBatch
from hf_attn.training.objectives.base import Loss, Objective
from hf_attn.training.objectives.pairs import PairObjective
from hf_attn.training.step import Step
from hf_attn.training.step_source import StepSource

Results = dict[str, Any]  # `EvalPrediction`'s arguments, each with a row for each sample


def evaluate(
    trainer: Trainer,
    steps: StepSource,
    forward: Callable[[MicroBatch], Loss],
    predictions: "Predictions | None",
) -> EvalLoopOutput:
    """The means of the loss and of the objective's metrics, over all ranks and for each source."""

    def run_passes(step: Step) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        if predictions is not None:
            predictions.begin_step()
        with closing(step.loss_passes(steps.model)) as passes:
            for batch in passes:
                loss = forward(batch)
                for name, value in {"loss": loss.total, **loss.metric_sums}.items():
                    sums[name] = sums.get(name, 0) + value.to(trainer.args.device, torch.float32)
                if predictions is not None:
                    assert loss.logits is not None
                    predictions.add(batch, loss.logits)
        return sums

    totals: dict[str | None, Counter[str]] = defaultdict(Counter)  # for each source
    samples = 0
    with _evaluating(trainer), MemoryFitter(steps) as fitter:
        for planned in steps:
            step, sums = fitter.retrying(run_passes, planned)
            summed = gather_one_each(torch.stack(list(sums.values())), step.metadata).sum(dim=0)
            found = dict(zip(sums, summed.tolist(), strict=True), count=step.loss_count)
            totals[step.batch.source].update(found)
            samples += sum(step.metadata.samples)
            if predictions is not None:
                predictions.end_step(step)
            trainer.control = trainer.callback_handler.on_prediction_step(
                trainer.args, trainer.state, trainer.control
            )
        results: Any
        results, metrics = ({}, {}) if predictions is None else predictions.finish()
    overall = Counter[str]()
    for name, source in totals.items():
        overall.update(source)
        if name is not None:
            metrics |= {f"{name}_{key}": x for key, x in _means(source, steps.objective).items()}
    return EvalLoopOutput(
        predictions=results.get("predictions"),
        label_ids=results.get("label_ids"),
        metrics=metrics | _means(overall, steps.objective),
        num_samples=samples,
    )


def precompute_reference_logprobs(trainer: Trainer, steps: StepSource) -> None:
    """Score every pair with the untrained model, so that training needs no second copy of it."""
    objective = steps.objective
    assert isinstance(objective, PairObjective)
    if not isinstance(steps.data, IndexedData):
        raise InputError(
            f"{type(objective).__name__} must read all the data beforehand, so it cannot take a "
            "stream. Give a data set."
        )

    def score(step: Step) -> None:
        with closing(step.loss_passes(steps.model)) as passes:
            for batch in passes:
                objective.preview(steps.model, batch)

    with _evaluating(trainer), MemoryFitter(steps) as fitter:
        for planned in steps:
            step, _ = fitter.retrying(score, planned)
            objective.record_reference([x for one in step.micro_batches for x in one.plan.examples])


@contextmanager
def _evaluating(trainer: Trainer) -> Iterator[None]:
    args, model = trainer.args, trainer.model
    assert model is not None
    was_training = model.training
    if not trainer.is_in_train and (args.fp16_full_eval or args.bf16_full_eval):
        model.to(args.device, torch.float16 if args.fp16_full_eval else torch.bfloat16)
    model.eval()
    getattr(trainer.optimizer, "eval", lambda: None)()  # Schedule-free optimizers have modes.
    try:
        with patched(model), trainer.accelerator.autocast(), torch.no_grad():
            yield
    finally:
        model.train(was_training)


def _means(totals: Mapping[str, float], objective: Objective) -> dict[str, float]:
    if not (count := totals.get("count")):
        return {}
    return objective.report({name: x / count for name, x in totals.items() if name != "count"})


class Predictions:
    """Collects each sample's logits on the host, or feeds `batch_eval_metrics` step by step.

    The trainer puts `prefix` before each metric's name, so one that has it already loses it here.
    """

    def __init__(self, trainer: Trainer, prefix: str, *, must_keep: bool) -> None:
        self.trainer, self.args, self.prefix = trainer, trainer.args, prefix
        self.compute_metrics: Any = trainer.compute_metrics  # whose keywords depend on the args
        self.stepwise = self.args.batch_eval_metrics and self.compute_metrics is not None
        self.keep = must_keep or not self.stepwise
        self.containers: dict[str, EvalLoopContainer] = {}
        self.rows: list[Results] = []  # this rank's, in the current step
        self.pending: Results = {}  # a step's, held back until it is known whether it is the last

    def begin_step(self) -> None:
        self.rows = []

    def add(self, batch: MicroBatch, logits: Tensor) -> None:
        """As if each sample were a batch of one. An idle forward's filler gets the index -1."""
        ids, tree, labels = (batch.inputs[name] for name in ("input_ids", "position_ids", "labels"))
        ids = ids[:, tree.path] if isinstance(tree, PrefixTree) else ids
        lengths, indices = batch.inputs["seq_info"].lengths, batch.plan.examples or (-1,)
        if len(lengths) != len(indices):
            raise InputError("a row holds several samples: to get predictions, give one a row")
        logits = logits[:, -labels.shape[1] :]  # without a prompt's virtual tokens
        pieces = (tensor.split(lengths, dim=1) for tensor in (logits, labels, ids))
        reduce = self.trainer.preprocess_logits_for_metrics
        for index, scores, own, tokens in zip(indices, *pieces, strict=True):
            row = {
                "index": own.new_tensor([index]),
                "predictions": scores if reduce is None else reduce(scores, own),
                "label_ids": own,
            }
            if "inputs" in self.args.include_for_metrics:
                row["inputs"] = tokens
            if "loss" in self.args.include_for_metrics:
                row["losses"] = F.cross_entropy(scores[0, :-1].float(), own[0, 1:])[None]
            self.rows.append(row)

    def end_step(self, step: Step) -> None:
        if self.stepwise and self.pending:
            self.compute_metrics(EvalPrediction(**self.pending), compute_result=False)
        self.pending = self._gathered(step)
        for name, value in self.pending.items() if self.keep else ():
            new = EvalLoopContainer(self.args.eval_do_concat_batches, padding_index=IGNORE_INDEX)
            self.containers.setdefault(name, new).add(value)
            self.containers[name].to_cpu_and_numpy()

    def finish(self) -> tuple[Results, dict[str, float]]:
        results = {name: container.get_arrays() for name, container in self.containers.items()}
        if (compute := self.compute_metrics) is None:
            return results, {}
        if self.stepwise:
            metrics = compute(EvalPrediction(**self.pending), compute_result=True)
        else:
            metrics = compute(EvalPrediction(**results))
        metrics = {name.removeprefix(self.prefix): value for name, value in metrics.items()}
        return results, denumpify_detensorize(metrics)

    def _gathered(self, step: Step) -> Results:
        """All ranks' results in this step, padded to one length, in the data set's order."""
        real = torch.cat([row["index"] for row in self.rows]) >= 0

        def gather(*tensors: Tensor) -> Tensor:
            if tensors[0].ndim == 0 or len(tensors[0]) != 1:
                raise InputError(
                    "preprocess_logits_for_metrics must keep the batch dimension, but returned "
                    f"shape {tuple(tensors[0].shape)} for one sample"
                )
            if tensors[0].ndim == 1:
                return step.metadata.all_gather(torch.cat(tensors)[real])
            own = torch.nn.utils.rnn.pad_sequence([x[0] for x in tensors], True, IGNORE_INDEX)
            own = self.trainer.accelerator.pad_across_processes(own, dim=1, pad_index=IGNORE_INDEX)
            return step.metadata.all_gather(own[real])

        with step.metadata.sized(step.metadata.samples):
            results: Results = tree_map(gather, *self.rows)
        order = results.pop("index").argsort()
        ordered: Results = tree_map(lambda tensor: tensor[order], results)
        return ordered
