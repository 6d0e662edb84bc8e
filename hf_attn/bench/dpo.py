"""The `dpo` recipe's trainer against TRL's `DPOTrainer`, on the same tokens."""

import random
from collections.abc import Iterator
from functools import partial

from transformers import Trainer

from hf_attn import patch
from hf_attn.bench.setup import Sample, Setup
from hf_attn.bench.table import Table
from hf_attn.bench.trainers import Build, CommonArguments, in_batches_of, race_trainers
from hf_attn.data.load import load_pairs
from hf_attn.errors import InputError
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.dpo import DPO, SIDES
from hf_attn.training.trainer import PackedTrainer


def run(setup: Setup) -> Iterator[Table]:
    if setup.data is None:
        raise InputError("the dpo benchmark needs --data with prompt, chosen and rejected")
    rows = list(load_pairs(setup.data, setup.tokenizer))
    pairs = random.Random(0).sample(rows, min(setup.samples, len(rows)))
    builders: dict[str, Build] = {
        f"TRL, {setup.batch_size} pairs a batch": partial(_trl, pairs),
        "TRL, one pair at a time": partial(_trl, pairs, single=True),
        "TRL with hf_attn.patch": partial(_trl, pairs, patched=True),
        "hf_attn": partial(_ours, pairs),
    }
    tokens = sum(len(pair[f"{side}_labels"]) for pair in pairs for side in SIDES)
    yield race_trainers("DPO", setup, builders, len(pairs), tokens)


def _ours(pairs: list[Sample], setup: Setup, arguments: CommonArguments) -> PackedTrainer:
    args = PackedTrainingArguments(**arguments, max_tokens=setup.max_tokens, share_prefixes=True)
    return PackedTrainer(setup.with_lora(), args, None, pairs, objective=DPO(beta=0.1))


def _trl(
    pairs: list[Sample],
    setup: Setup,
    arguments: CommonArguments,
    single: bool = False,
    patched: bool = False,
) -> Trainer:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class WithReadyTokens(DPOTrainer):
        def _prepare_dataset(self, dataset: Dataset, *_: object, **__: object) -> Dataset:
            return dataset

    rows = []
    for pair in pairs:
        start = min(pair[f"{side}_labels"].count(IGNORE_INDEX) for side in SIDES)
        answers = {f"{side}_ids": pair[f"{side}_input_ids"][start:] for side in SIDES}
        rows.append({"prompt_ids": pair["chosen_input_ids"][:start], **answers})
    arguments = in_batches_of(1, arguments) if single else arguments
    args = DPOConfig(**arguments, max_length=None, gradient_checkpointing=False)
    model = patch(setup.with_lora(), share_prefixes=True) if patched else setup.with_lora()
    data = Dataset.from_list(rows)
    return WithReadyTokens(model, args=args, train_dataset=data, processing_class=setup.tokenizer)
