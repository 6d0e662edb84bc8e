"""`hf-attn eval`: how well a model or an adapter does on some data."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

from accelerate.utils.memory import clear_device_cache
from transformers import set_seed

from hf_attn.data.chat.template import ChatTemplate
from hf_attn.errors import InputError
from hf_attn.packing.sample import Sample
from hf_attn.patches.experts import keep_routed
from hf_attn.runs import grading
from hf_attn.runs.base_model import BaseModel, on_device
from hf_attn.runs.config import RunConfig
from hf_attn.runs.data import holds_pairs, load_data
from hf_attn.runs.finetuning import loss_by_source, quiet_trainer
from hf_attn.runs.folder import reading_of_result
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.dataset import IndexedData
from hf_attn.training.finite import NonFiniteError
from hf_attn.training.objectives.base import Objective
from hf_attn.training.objectives.reference import Reference
from hf_attn.training.objectives.tokens import TokenAccuracy

LARGEST_EXPONENT = math.log(sys.float_info.max)
Report = dict[str, Any]  # as `--json` prints it


def measure(
    config: RunConfig, *, max_new_tokens: int | None = None, answers: Path | None = None
) -> Report:
    """Every process calls this. With `max_new_tokens`, the model's own answers are graded too."""
    base = BaseModel.open(config, may_be_adapter=True)
    with TemporaryDirectory() as unused:  # Trainer makes its output folder.
        args = config.training_arguments(output_dir=unused)
        if holds_pairs(config):
            if max_new_tokens:
                raise InputError(
                    "--generate needs one right answer for each prompt, and these are preference "
                    "pairs. Add --columns completion=chosen rejected="
                )
            return _measure_pairs(base, config, args)
        whole, held_out = load_data(config, args, base.preprocessor, pairs=False)
        rows = held_out or (list(whole) if config.streaming else whole)
        data = IndexedData(rows, base.row_reader(args, TokenAccuracy()))
        questions = grading.questions_in(data) if max_new_tokens else []
        if answers and args.should_save:
            grading.check_answers_file(answers)
        model = base.load(**on_device(config, args))
        metrics = _evaluate(model, data, args, TokenAccuracy())
    by_source = loss_by_source(metrics, data)
    report = {
        "loss": metrics["eval_loss"],
        "perplexity": math.exp(metrics["eval_loss"]),
        "token_accuracy": metrics["eval_token_accuracy"],
        "samples": len(data.lengths),
        "targets": int(data.targets.sum()),
        **({"loss_by_source": by_source} if by_source else {}),
    }
    if max_new_tokens:
        template = ChatTemplate(base.tokenizer, config.chat_template_kwargs or {})
        keep_routed(model)  # or peft would copy all experts for each token
        graded = grading.grade(model, base, questions, template, args, max_new_tokens)
        report["answers"] = len(graded)
        report["exact_match"] = mean(float(answer.exact_match) for answer in graded)
        report["stopped"] = mean(float(answer.stopped) for answer in graded)
        if answers and args.should_save:
            grading.write_answers(graded, answers)
    return report


class _FirstScores(Reference):
    """A reference that keeps what the first model scored, when a second one is evaluated."""

    is_complete = False

    def add(self, samples: Sequence[Sample], logprobs: Sequence[float]) -> None:
        if not self.is_complete:
            super().add(samples, logprobs)


def _measure_pairs(base: BaseModel, config: RunConfig, args: PackedTrainingArguments) -> Report:
    """By the run's objective and against its reference.

    Without those, an adapter is compared with its base as in DPO, and a whole model is judged by
    its answers' mean log-probabilities as in SimPO.
    """
    started_from = reading_of_result(base.own_folder).get("started_from")
    if len(config.make_objective().sides) < 2:
        config = replace(config, objective="dpo" if base.adapter else "simpo")
    objective, start = config.make_objective(), None
    whole, held_out = load_data(
        replace(config, train_on="assistant"), args, base.preprocessor, pairs=True
    )
    data = IndexedData(held_out or whole, base.row_reader(args, objective))
    if objective.reference is not None:
        start = started_from or {"model": base.name, "revision": base.revision}
        if base.adapter:  # whose base may have moved since
            start = start | {"model": base.name, "revision": base.revision}
        elif not started_from:
            raise InputError(
                f"{config.objective} needs a reference, and {base.name} does not say which model "
                "it was trained from. Leave --objective out."
            )
        objective.reference = scores = _FirstScores(is_precomputed=True)
        _evaluate(_load_reference(start, base, config, args), data, args, objective)
        scores.is_complete = True
        objective = config.make_objective()  # The first one would keep its model in memory.
        objective.reference = scores
        clear_device_cache(garbage_collection=True)
    metrics = _evaluate(base.load(**on_device(config, args)), data, args, objective)
    return {
        "loss": metrics["eval_loss"],
        "reward_accuracy": metrics["eval_reward_accuracy"],
        "reward_margin": metrics["eval_reward_margin"],
        "pairs": len(data.lengths),
        "objective": config.objective,
        "reference": start and (start.get("adapter") or start["model"]),
    }


def _load_reference(
    start: dict[str, Any], tuned: BaseModel, config: RunConfig, args: PackedTrainingArguments
) -> Any:
    """The model that the run started from, with room for the tokens that the run added."""
    fix = "Put it back, or give --objective simpo to rank the pairs without a reference."
    name, reading = start.get("adapter") or start["model"], reading_of_result(tuned.own_folder)
    try:
        first = BaseModel.open(RunConfig(**start, trust_remote_code=config.trust_remote_code))
    except InputError as error:
        raise InputError(f"the run's reference, {name}, does not load: {error}. {fix}") from error
    if "started_from" in reading and (recorded := reading.get("start_checksums")):
        weights, adapter = first.checksums
        is_comparable = None not in (weights, recorded[0])  # Quantised weights have no checksum.
        if adapter != recorded[1] or (is_comparable and weights != recorded[0]):
            raise InputError(f"the run's reference, {name}, has changed since. {fix}")
    model = first.load(**on_device(config, args))
    if len(tuned.tokenizer) > max(len(first.tokenizer), len(model.get_input_embeddings().weight)):
        set_seed(args.seed)
        model.resize_token_embeddings(len(tuned.tokenizer))
    return model


def _evaluate(
    model: Any, data: IndexedData, args: PackedTrainingArguments, objective: Objective
) -> dict[str, float]:
    model.is_quantized = False  # Trainer would refuse it as one that cannot be trained.
    metrics: dict[str, float] = quiet_trainer(model, args, objective=objective).evaluate(data)
    if not (loss := metrics["eval_loss"]) < LARGEST_EXPONENT:
        raise NonFiniteError(f"the loss is {loss}: the weights are broken, or they overflow fp16")
    return metrics
