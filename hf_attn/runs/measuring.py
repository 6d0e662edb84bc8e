"""`hf-attn eval`: how well a model or an adapter does on some data.

That is its loss, how it ranks preference pairs, or how its own answers compare with the data's.
"""

import json
import math
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict, dataclass, replace
from itertools import chain, groupby, takewhile
from operator import eq
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache
from transformers import GenerationConfig, set_seed

from hf_attn.data.chat.template import CALL, CALLED, QUESTION, ChatTemplate
from hf_attn.data.shapes.messages import ARGUMENTS
from hf_attn.errors import InputError, as_input_error
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.pixels import ImageRef
from hf_attn.packing.sample import Sample
from hf_attn.parallel.ranks import from_all
from hf_attn.runs.base_model import BaseModel, on_device
from hf_attn.runs.config import RunConfig
from hf_attn.runs.conversation import content_of, prepare_to_generate, prompt_inputs
from hf_attn.runs.data import holds_pairs, load_data
from hf_attn.runs.finetuning import loss_by_source, quiet_trainer
from hf_attn.runs.folder import reading_of_result
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.dataset import IndexedData
from hf_attn.training.finite import NonFiniteError
from hf_attn.training.objectives.base import Objective
from hf_attn.training.objectives.reference import Reference
from hf_attn.training.objectives.tokens import TokenAccuracy
from hf_attn.training.rows import context_length

LARGEST_EXPONENT = math.log(sys.float_info.max)
BATCH_TOKENS = 16384  # prompts and answers in one batch, unless --max_tokens is given
Call = tuple[str, object]  # a function's name, and its arguments in a form that can be compared
Report = dict[str, Any]  # as `--json` prints it


def measure(
    base: BaseModel,
    config: RunConfig,
    *,
    max_new_tokens: int | None = None,
    answers: Path | None = None,
) -> Report:
    """Every process calls this. With `max_new_tokens`, the model's own answers are graded too."""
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
        questions = _questions_in(data) if max_new_tokens else []
        if answers and args.should_save:
            _check_answers_file(answers)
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
        graded = _grade(model, base, questions, config, args, max_new_tokens)
        report["answers"] = len(graded)
        report["exact_match"] = mean(float(answer.exact_match) for answer in graded)
        report["stopped"] = mean(float(answer.stopped) for answer in graded)
        if answers and args.should_save:
            lines = (f"{json.dumps(asdict(answer), ensure_ascii=False)}\n" for answer in graded)
            answers.write_text("".join(lines), "utf-8")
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
    recorded = reading.get("start_checksums")
    if "started_from" in reading and recorded and not first.has_checksums(*recorded):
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


@dataclass(frozen=True, kw_only=True)
class Question:
    """One reply of a sample, as the tokens before it and its own."""

    where: str
    prompt: list[int]
    reference: list[int]
    images: tuple[ImageRef, ...]  # in the prompt


@dataclass(frozen=True, kw_only=True)
class GradedAnswer:
    """One line of --answers."""

    prompt: str
    reference: str
    answer: str
    exact_match: bool
    stopped: bool
    where: str


def _check_answers_file(file: Path) -> None:
    """Before the work is done. Only an earlier file of answers is replaced."""
    with as_input_error(f"cannot write --answers {file}", OSError):
        is_new = not file.exists()
        with file.open("a+b") as content:
            content.seek(0)
            first = content.readline()
        if is_new:
            file.unlink()
    if first and not (first.startswith(b'{"prompt": ') and b', "exact_match": ' in first):
        raise InputError(f"--answers {file} exists, and holds no answers. Choose another name.")


def _questions_in(data: IndexedData) -> list[Question]:
    """Each reply that has targets, after the data's own earlier turns."""
    questions = []
    for index in range(len(data.lengths)):
        sample, start = data.example(index)[0], 0
        for is_target, run in groupby(np.not_equal(sample.labels, IGNORE_INDEX)):
            stop = start + len(list(run))
            if is_target and start <= 1:
                raise InputError(
                    f"{sample.where} has no prompt to answer, as all of it is learnt. --generate "
                    "needs chats or prompts, with --train_on assistant or last."
                )
            if is_target:
                prompt, reference = sample.ids[:start].tolist(), sample.ids[start:stop].tolist()
                images = sample.truncated(start).images
                questions.append(
                    Question(where=sample.where, prompt=prompt, reference=reference, images=images)
                )
            start = stop
    return questions


def _grade(
    model: Any,
    base: BaseModel,
    questions: list[Question],
    config: RunConfig,
    args: PackedTrainingArguments,
    max_new_tokens: int,
) -> list[GradedAnswer]:
    """Greedy answers, in the questions' order. The processes share the work, and all get all."""
    template = ChatTemplate(base.tokenizer, config.chat_template_kwargs or {})
    settings = prepare_to_generate(model, base, template)
    settings.do_sample, settings.max_new_tokens = False, max_new_tokens
    longest_first = sorted(range(len(questions)), key=lambda n: -len(questions[n].prompt))
    waiting = longest_first[args.process_index :: args.world_size]
    answers: dict[int, list[int]] = {}
    while waiting:
        width = len(questions[waiting[0]].prompt) + max_new_tokens
        rows = max((args.max_tokens or BATCH_TOKENS) // width, 1)
        batch, waiting = waiting[:rows], waiting[rows:]
        asked = [questions[number] for number in batch]
        answers |= dict(zip(batch, _generate(model, asked, settings), strict=True))
    answers = dict(chain.from_iterable(part.items() for part in from_all(answers)))
    stops = settings.eos_token_id or []
    return [_graded(x, answers[n], stops, template) for n, x in enumerate(questions)]


def _generate(model: Any, asked: list[Question], settings: GenerationConfig) -> list[list[int]]:
    """The longest prompt comes first. An answer that ends early is followed by padding."""
    prompts = [question.prompt for question in asked]
    width, limit = len(prompts[0]), settings.max_new_tokens
    context = context_length(model.config.get_text_config()) or width + limit
    # These run alone: near the context's end, each has another number of tokens left.
    if len(asked) > 1 and (width + limit > context or any(x.images for x in asked)):
        return [_generate(model, [question], settings)[0] for question in asked]
    own = copy(settings)
    own.max_new_tokens = max(min(limit, context - width), 1)
    # A prompt is padded with its own first token, which a repetition penalty counts anyway.
    ids = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    inputs = prompt_inputs(model, prompts[0], asked[0].images)
    inputs["input_ids"] = torch.tensor(ids, device=model.device)
    inputs["attention_mask"] = torch.tensor(mask, device=model.device)
    output = model.generate(**inputs, generation_config=own)
    return list(output[:, width:].tolist())


def _graded(
    question: Question, answer: list[int], stops: list[int], template: ChatTemplate
) -> GradedAnswer:
    def text(ids: list[int]) -> str:
        length = next((place for place, token in enumerate(ids) if token in stops), len(ids))
        return str(template.tokenizer.decode(ids[:length]))

    reference, reply = text(question.reference), text(answer)
    wanted, found = (x.rpartition("</think>")[2] for x in (reference, reply))
    if calls := calls_in(wanted, template):
        matches = calls_in(found, template) == calls
    else:
        matches = content_of(found, template).strip() == content_of(wanted, template).strip()
    return GradedAnswer(
        prompt=str(template.tokenizer.decode(question.prompt)),
        reference=reference,
        answer=reply,
        exact_match=matches,
        stopped=not set(stops).isdisjoint(answer),
        where=question.where,
    )


def calls_in(reply: str, template: ChatTemplate) -> list[Call]:
    """The tool calls that a reply makes, whatever its spacing and the order of their arguments."""
    calls: list[Call] = []
    for value in _json_objects(reply):
        value = value["function"] if isinstance(value.get("function"), dict) else value
        keys = value.keys() - {"name", "id", "type"}
        if isinstance(value.get("name"), str) and len(keys) == 1 and keys <= set(ARGUMENTS):
            arguments = value[keys.pop()]
            if isinstance(arguments, str):
                arguments = next(_json_objects(arguments), None)
            if isinstance(arguments, dict):
                calls.append((value["name"], arguments))
    return calls or _calls_outside_json(reply, template)


def _calls_outside_json(reply: str, template: ChatTemplate) -> list[Call]:
    """Where the name is not in JSON, a trial call shows what stands around it and the arguments."""
    function = {"name": "TrialName", "arguments": {"TrialA": "TrialOne", "TrialB": "TrialTwo"}}
    trial = template.trial(QUESTION, CALL | {"tool_calls": [CALLED | {"function": function}]})
    written = trial.partition(QUESTION["content"])[2].removeprefix(template.generation_prompt)
    if any("TrialName" in json.dumps(value) for value in _json_objects(written)):
        return []
    form = r"(.*)TrialName(.*)TrialA.*TrialOne(.*)TrialB.*TrialTwo(.*)"
    if not (found := re.fullmatch(form, written, re.DOTALL)) or not found[1].strip():
        return []
    # Before the name, between it and the arguments, between two of those, and after the last.
    before, opening, separator, after = found.groups()
    marker = before[max(before.rfind("<"), 0) :].strip()
    closing = after[: sum(takewhile(bool, map(eq, separator, after))) + 1]  # to where they differ
    calls: list[Call] = []
    for call in reply.split(marker)[1:]:
        if name := re.match(r"\s*([\w.-]+)", call):
            rest = call[name.end() :]
            if opening.endswith('{"'):
                calls.append((name[1], next(_json_objects(rest), None)))
            else:
                arguments = rest.removeprefix(opening).rsplit(closing or "\0", 1)[0]
                calls.append((name[1], sorted(arguments.split(separator))))
    return calls


def _json_objects(text: str) -> Iterator[dict[str, Any]]:
    """The outermost ones."""
    end = 0
    while (start := text.find("{", end)) >= 0:
        end = start + 1
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, start)
            yield value
