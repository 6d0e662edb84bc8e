"""`hf-attn eval --generate`: the model's own answers, compared with those in the data."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import asdict, dataclass
from itertools import chain, groupby, takewhile
from operator import eq
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from hf_attn.data.chat.template import CALL, CALLED, QUESTION, ChatTemplate
from hf_attn.data.shapes.messages import ARGUMENTS
from hf_attn.errors import InputError, as_input_error
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.pixels import ImageRef
from hf_attn.parallel.ranks import from_all
from hf_attn.runs.base_model import BaseModel
from hf_attn.runs.conversation import content_of, generation_settings, prompt_inputs
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.dataset import IndexedData
from hf_attn.training.rows import context_length

BATCH_TOKENS = 16384  # prompts and answers in one batch, unless --max_tokens is given
Call = tuple[str, object]  # a function's name, and its arguments in a form that can be compared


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


def questions_in(data: IndexedData) -> list[Question]:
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


def grade(
    model: Any,
    base: BaseModel,
    questions: list[Question],
    template: ChatTemplate,
    args: PackedTrainingArguments,
    max_new_tokens: int,
) -> list[GradedAnswer]:
    """Greedy answers, in the questions' order. The processes share the work, and all get all."""
    settings = generation_settings(model, base, template)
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


def check_answers_file(file: Path) -> None:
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


def write_answers(answers: list[GradedAnswer], file: Path) -> None:
    lines = (f"{json.dumps(asdict(answer), ensure_ascii=False)}\n" for answer in answers)
    file.write_text("".join(lines), "utf-8")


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
    before, opening, separator, after = found.groups()
    marker = before[max(before.rfind("<"), 0) :].strip()
    closing = after[: len(list(takewhile(bool, map(eq, separator, after)))) + 1]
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


def _generate(model: Any, asked: list[Question], settings: GenerationConfig) -> list[list[int]]:
    """The longest prompt comes first. An answer that ends early is followed by padding."""
    prompts = [question.prompt for question in asked]
    width, limit = len(prompts[0]), settings.max_new_tokens
    context = context_length(model.config.get_text_config()) or width + limit
    # A prompt is padded with its own first token, which a repetition penalty counts anyway.
    ids = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    # Near the context's end, each has another number of tokens left.
    if len(asked) > 1 and (width + limit > context or any(x.images for x in asked)):
        return [_generate(model, [question], settings)[0] for question in asked]
    own = copy(settings)
    own.max_new_tokens = max(min(limit, context - width), 1)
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
