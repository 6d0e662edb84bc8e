"""Evaluation and prediction: a loss weighted by token, and one result a sample, in order."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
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
from hf_attn.training.batches import MicroBatch
from hf_attn.training.fitting import in_smaller_forwards, is_out_of_memory
from hf_attn.training.loader import PackedLoader
from hf_attn.training.objective import Loss, Objective
from hf_attn.training.step import Step

Results = dict[str, Any]  # `EvalPrediction`'s arguments, each with a row for each sample


@torch.no_grad()
def evaluate(
    trainer: Trainer,
    objective: Objective,
    loader: PackedLoader,
    forward: Callable[[MicroBatch], Loss],
    predictions: "Predictions | None",
) -> EvalLoopOutput:
    """The means of the loss and of the objective's metrics, over all ranks and for each source."""
    totals: dict[str | None, Counter[str]] = defaultdict(Counter)  # for each source
    samples = 0
    for step in loader:
        while (sums := _sums(step, forward, predictions, trainer.args.device)) is None:
            step = in_smaller_forwards(step, loader)
        with step.metadata.sized([1] * len(step.metadata.tokens)):
            summed = step.metadata.all_gather(torch.stack(list(sums.values()))[None]).sum(dim=0)
        source = totals[step._micro_batches[0].global_batch.source]
        source.update(dict(zip(sums, summed.tolist(), strict=True), count=step._loss_count))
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
            metrics |= {f"{name}_{key}": value for key, value in _means(source, objective).items()}
    return EvalLoopOutput(
        predictions=results.get("predictions"),
        label_ids=results.get("label_ids"),
        metrics=metrics | _means(overall, objective),
        num_samples=samples,
    )


def _sums(
    step: Step,
    forward: Callable[[MicroBatch], Loss],
    predictions: "Predictions | None",
    device: torch.device,
) -> dict[str, Tensor] | None:
    """This rank's sums of the loss and the metrics, or None if it ran out of memory."""
    sums: dict[str, Tensor] = {}
    if predictions is not None:
        predictions.rows = []
    try:
        for batch in map(step._on_device, step._micro_batches):
            loss = forward(batch)
            for name, value in {"loss": loss.mean * batch.loss_count, **loss.metric_sums}.items():
                value = value if batch.loss_count else torch.zeros_like(value)
                sums[name] = sums.get(name, 0) + value.to(device, torch.float32)
            if predictions is not None:
                assert loss.logits is not None
                predictions.add(batch, loss.logits)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None
    return sums


def _means(totals: Mapping[str, float], objective: Objective) -> dict[str, float]:
    if not (count := totals.get("count")):
        return {}
    return objective.report({name: x / count for name, x in totals.items() if name != "count"})


class Predictions:
    """Collects each sample's logits on the host, or feeds `batch_eval_metrics` step by step."""

    def __init__(self, trainer: Trainer, *, must_keep: bool) -> None:
        self.trainer, self.args = trainer, trainer.args
        self.compute_metrics: Any = trainer.compute_metrics  # whose keywords depend on the args
        self.stepwise = self.args.batch_eval_metrics and self.compute_metrics is not None
        self.keep = must_keep or not self.stepwise
        self.containers: dict[str, EvalLoopContainer] = {}
        self.rows: list[Results] = []  # this rank's, in the current step
        self.pending: Results = {}  # a step's, held back until it is known whether it is the last

    def add(self, batch: MicroBatch, logits: Tensor) -> None:
        """As if each sample were a batch of one. An idle forward's filler gets the index -1."""
        ids, tree, labels = (batch.inputs[name] for name in ("input_ids", "position_ids", "labels"))
        ids = ids[:, tree.path] if isinstance(tree, PrefixTree) else ids
        lengths, indices = batch.inputs["seq_info"].lengths, batch.example_indices or [-1]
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
