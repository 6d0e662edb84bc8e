"""The benchmark of chats with images: LoRA on the decoder, against TRL on the same files."""

import copy
import importlib.util
from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from datasets import Dataset, Image, List
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer

from hf_attn.bench.measure import Table
from hf_attn.bench.setup import SMOLLM, Row, Setup, count_tokens
from hf_attn.bench.training_speed import (
    SHARING,
    CommonArguments,
    TrainerFactory,
    packed_trainer,
    race_trainers,
)
from hf_attn.data.load import load_samples
from hf_attn.errors import as_input_error
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.models.parts import model_parts

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 512  # of the generated pictures


class VisionSetup(Setup):
    """With a model that sees. `scale` multiplies the size to which its processor brings images."""

    @cached_property
    def base(self) -> Any:
        model: Any = AutoModelForImageTextToText.from_pretrained(self.model, dtype=self.dtype)
        return model.to(self.device).requires_grad_(False)

    def with_lora(self, attention: str = "sdpa") -> Any:
        model = copy.deepcopy(self.base, {id(x): x for x in self.base.parameters()})
        parts = {x for x in model_parts(model)[1].modules() if isinstance(x, torch.nn.Linear)}
        targets = [path for path, module in model.named_modules() if module in parts]
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(r=16, lora_alpha=16, target_modules=targets))

    def processor(self) -> Any:
        with as_input_error(f"cannot load the processor of {self.model}", OSError, ImportError):
            processor = AutoProcessor.from_pretrained(self.model)
        if (size := processor.image_processor.size).longest_edge:
            size.longest_edge = self.scaled(size.longest_edge)
        return processor


def bench_images(setup: Setup) -> Iterator[Table]:
    """With one question about each picture, and with five."""
    given = {field.name: getattr(setup, field.name) for field in fields(setup)}
    setup = VisionSetup(**given)
    setup.model = SMOLVLM if setup.model == SMOLLM else setup.model
    for questions in (1, 5):
        with TemporaryDirectory() as folder:
            chats = _chats(Path(folder), setup.samples, questions)
            rows = list(load_samples(Dataset.from_list(chats), setup.processor(), streaming=True))
            builders: dict[str, TrainerFactory] = {}
            if importlib.util.find_spec("trl"):
                builders[f"TRL, batch {setup.batch_size}"] = partial(_trl_trainer, chats)
            rows = list(map(_learnt_to_the_end, rows))
            builders[SHARING] = partial(packed_trainer, rows, share_prefixes=True)
            title = f"{Path(setup.model).name}, questions about each image: {questions}"
            yield race_trainers(title, setup, builders, len(rows), count_tokens(rows))


def _chats(folder: Path, count: int, questions: int) -> list[Row]:
    import PIL.Image

    rng, chats = np.random.default_rng(0), []
    for number in range(count):
        if not (file := folder / f"{number // questions}.png").exists():
            PIL.Image.fromarray(rng.integers(0, 256, (SIDE, SIDE, 3), np.uint8)).save(file)
        question = {"role": "user", "content": f"How many dots are in row {number}?"}
        answer = {"role": "assistant", "content": f"There are {rng.integers(SIDE)} of them."}
        chats.append({"prompt": [question], "completion": [answer], "images": [str(file)]})
    return chats


def _learnt_to_the_end(row: Row) -> Row:
    """TRL's targets include what the template writes after the end-of-turn token."""
    first = next(place for place, label in enumerate(row["labels"]) if label != IGNORE_INDEX)
    return row | {"labels": row["labels"][:first] + row["input_ids"][first:]}


def _trl_trainer(chats: list[Row], setup: Any, arguments: CommonArguments) -> Trainer:
    from trl import SFTConfig, SFTTrainer

    args = SFTConfig(
        **arguments, max_length=None, completion_only_loss=True, gradient_checkpointing=False
    )
    data = Dataset.from_list(chats).cast_column("images", List(Image()))
    return SFTTrainer(
        setup.with_lora(), args, train_dataset=data, processing_class=setup.processor()
    )
