"""Evaluation and prediction: a loss weighted by token, and one result a sample, in order."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.prefix_tree import PrefixTree
from hf_attn.training.step import Batch, Step

Results = dict[str, Any]  # `EvalPrediction`'s arguments, each with a row for each sample


@torch.no_grad()
def evaluate(trainer: Any, model: Any, loader: Any, *, loss_only: bool) -> EvalLoopOutput:
    args, collected = trainer.args, Collector(trainer)
    summed = torch.zeros(1, device=args.device)
    total, count, samples = 0.0, 0, 0
    # The router's balance belongs to a forward, not to a sample, so it would move with the layout.
    routed = getattr(model.config.get_text_config(), "output_router_logits", False)
    extra = {"output_router_logits": False} if routed else {}
    for step in loader:
        rows: list[Results] = []
        for forward in step._forwards:
            batch = step._on_device(forward) | extra
            batch["return_logits"] = trainer._own_loss or not loss_only
            loss, outputs = trainer._mean_loss(model, batch, forward.count, return_outputs=True)
            summed += loss.float() * forward.count if forward.count else 0
            if not loss_only:
                rows += _per_sample(trainer, batch, outputs["logits"], forward.places)
        with step.metadata.sized([1] * len(step.metadata.tokens)):
            total += step.metadata.all_gather(summed).sum().item()
        summed.zero_()
        count, samples = count + step._total, samples + sum(step.metadata.samples)
        if not loss_only:
            collected.add(_gathered(trainer, step, rows))
        trainer.control = trainer.callback_handler.on_prediction_step(
            args, trainer.state, trainer.control
        )
    results: Any
    results, metrics = collected.finish()
    return EvalLoopOutput(
        predictions=results.get("predictions"),
        label_ids=results.get("label_ids"),
        metrics=metrics | ({"loss": total / count} if count else {}),
        num_samples=samples,
    )


def _per_sample(trainer: Any, batch: Batch, logits: Tensor, places: list[int]) -> list[Results]:
    """As if each sample were a batch of one. An idle forward's filler gets the place -1."""
    ids, tree, labels = batch["input_ids"], batch["position_ids"], batch["labels"]
    ids = ids[:, tree.path] if isinstance(tree, PrefixTree) else ids
    lengths = batch["seq_info"].lengths
    if len(lengths) != max(len(places), 1):
        raise InputError("a row holds several packed samples: to get predictions, give one a row")
    rows, wanted = [], trainer.args.include_for_metrics
    pieces = (tensor.split(lengths, dim=1) for tensor in (logits, labels, ids))
    for place, scores, own, tokens in zip(places or [-1], *pieces, strict=True):
        reduce = trainer.preprocess_logits_for_metrics
        row = {
            "place": own.new_tensor([place]),
            "predictions": scores if reduce is None else reduce(scores, own),
            "label_ids": own,
        }
        if "inputs" in wanted:
            row["inputs"] = tokens
        if "loss" in wanted:
            row["losses"] = F.cross_entropy(scores[0, :-1].float(), own[0, 1:])[None]
        rows.append(row)
    return rows


def _gathered(trainer: Any, step: Step, rows: list[Results]) -> Results:
    """The whole step's results, padded to one length, in the data set's order."""
    real = torch.cat([row["place"] for row in rows]) >= 0

    def gather(*tensors: Tensor) -> Tensor:
        if tensors[0].ndim == 0 or len(tensors[0]) != 1:
            raise InputError(
                "preprocess_logits_for_metrics must keep the batch dimension, but returned shape "
                f"{tuple(tensors[0].shape)} for one sample"
            )
        if tensors[0].ndim == 1:
            return step.metadata.all_gather(torch.cat(tensors)[real])
        own = torch.nn.utils.rnn.pad_sequence([x[0] for x in tensors], True, IGNORE_INDEX)
        own = trainer.accelerator.pad_across_processes(own, dim=1, pad_index=IGNORE_INDEX)
        return step.metadata.all_gather(own[real])

    with step.metadata.sized(step.metadata.samples):
        results: Results = tree_map(gather, *rows)
    order = results.pop("place").argsort()
    ordered: Results = tree_map(lambda tensor: tensor[order], results)
    return ordered


class Collector:
    """Keeps results on the host, or hands them on step by step with `batch_eval_metrics`."""

    def __init__(self, trainer: Any) -> None:
        self.args, self.compute_metrics = trainer.args, trainer.compute_metrics
        self.stepwise = self.args.batch_eval_metrics and self.compute_metrics is not None
        self.keep = not self.stepwise or trainer._predicting
        self.containers: dict[str, EvalLoopContainer] = {}
        self.pending: Results = {}  # held back until it is known whether it is the last

    def add(self, results: Results) -> None:
        if self.stepwise and self.pending:
            self.compute_metrics(EvalPrediction(**self.pending), compute_result=False)
        self.pending = results
        for name, value in results.items() if self.keep else ():
            new = EvalLoopContainer(self.args.eval_do_concat_batches, padding_index=IGNORE_INDEX)
            self.containers.setdefault(name, new).add(value)
            self.containers[name].to_cpu_and_numpy()

    def finish(self) -> tuple[Results, dict[str, float]]:
        results = {name: container.get_arrays() for name, container in self.containers.items()}
        if self.compute_metrics is None or not self.pending:
            return results, {}
        if self.stepwise:
            metrics = self.compute_metrics(EvalPrediction(**self.pending), compute_result=True)
        else:
            metrics = self.compute_metrics(EvalPrediction(**results))
        return results, denumpify_detensorize(metrics)
