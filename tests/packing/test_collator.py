import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from hf_attn import PackingCollator, SeqInfo, observe
from tests.helpers import assert_equals_alone, assert_same, model_pair, random_samples


def lists(batch):
    return [batch[key][0].tolist() for key in ("input_ids", "position_ids", "labels")]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda x: torch.tensor([x]).int()])
def test_no_target_crosses_a_boundary_and_the_samples_are_left_alone(kind):
    samples = [{"input_ids": kind(ids), "labels": kind(ids)} for ids in ([5, 6, 7], [8, 9])]
    batch = PackingCollator()(samples)
    assert lists(batch) == [[5, 6, 7, 8, 9], [0, 1, 2, 0, 1], [-100, 6, 7, -100, 9]]
    assert batch["seq_info"] == SeqInfo.from_lengths([3, 2])
    assert batch["input_ids"].dtype == batch["labels"].dtype == torch.long
    assert np.ravel(samples[1]["labels"]).tolist() == [8, 9]


def test_padding_goes_by_the_mask_and_not_by_the_token():
    sample = {"input_ids": [2, 5, 6, 2, 2], "attention_mask": [0, 1, 1, 1, 0], "text": "ignored"}
    assert lists(PackingCollator(pad_token_id=2)([sample])) == [[5, 6, 2], [0, 1, 2], [-100, 6, 2]]


def test_a_sample_that_is_a_pack_keeps_its_boundaries():
    batch = PackingCollator()([{"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}, [], [9]])
    assert batch["seq_info"].lengths == (2, 2, 1)
    assert lists(batch)[2] == [-100, 6, -100, 8, -100]


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7, 8, 9], "seq_lengths": [3, 2]},
        {"input_ids": [5, 6, 7, 8, 9], "seq_lengths": [3, 0, 2], "position_ids": [0, 1, 2, 0, 1]},
        {"input_ids": [0, 5, 6, 7, 8, 9], "seq_lengths": [3, 2], "attention_mask": [0] + [1] * 5},
        {"input_ids": [0, 5, 6, 7, 8, 9], "seq_lengths": [4, 2], "attention_mask": [0] + [1] * 5},
    ],
)
def test_seq_lengths_gives_a_rows_boundaries(row):
    assert lists(PackingCollator()([row])) == lists(PackingCollator()([[5, 6, 7], [8, 9]]))


@pytest.mark.parametrize("kind", [int, bool, float])
def test_masks_and_labels_each_take_targets_away(kind):
    masks = {"completion_mask": [0, 0, 1, 1, 1], "assistant_masks": [1, 1, 1, 0, 1]}
    row = {name: list(map(kind, mask)) for name, mask in masks.items()}
    row |= {"input_ids": [5, 6, 7, 8, 9], "labels": [5, 6, 7, 8, -100]}
    assert lists(PackingCollator()([row]))[2] == [-100, -100, 7, -100, -100]


@pytest.mark.parametrize("layout", [{"pad_to_multiple_of": 6}, {"share_prefixes": True}])
def test_kept_columns_are_shaped_like_the_labels(layout):
    rows = [
        {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "step": [9, 1, 2], "reward": 1},
        {"input_ids": [5, 6, 7], "step": torch.tensor([[3, 4, 5]]), "reward": -0.5},
    ]
    batch = PackingCollator(keep_columns=["step", "reward"], **layout)(rows)
    filler = [0] * ("pad_to_multiple_of" in layout)
    assert batch["step"].tolist() == [[1, 2, 3, 4, 5, *filler]]
    assert batch["reward"].tolist() == [[1, 1, -0.5, -0.5, -0.5, *filler]]
    assert (batch["step"].dtype, batch["reward"].dtype) == (torch.long, torch.float32)


@pytest.mark.parametrize(
    ("keep", "value", "message"),
    [
        (["w"], None, "sample 0 has no value for 'w'"),
        (["w"], "high", "must hold numbers"),
        (["w"], [1, 2], "one for each of its 3 tokens"),
        ("w", 1, "a list of column names"),
        (["labels"], 1, "which the model reads"),
    ],
)
def test_a_column_that_cannot_be_kept_is_named(keep, value, message):
    with pytest.raises(ValueError, match=message):
        PackingCollator(keep_columns=keep)([{"input_ids": [5, 6, 7], "w": value}])


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
def test_a_stock_trainer_drops_no_column_that_the_collator_reads(kind, tmp_path):
    row = {
        "input_ids": [5, 6, 7, 8],
        "seq_lengths": [2, 2],
        "completion_mask": [1, 1, 0, 0],
        "w": 2,
    }
    model, args = model_pair("llama")[0], TrainingArguments(tmp_path, use_cpu=True)
    collator = PackingCollator(keep_columns=["w"])
    (batch,) = Trainer(model, args, collator, kind([row])).get_train_dataloader()
    assert lists(batch)[1:] == [[0, 1, 0, 1], [-100, 6, -100, -100]]
    assert batch["w"].tolist() == [[2] * 4]
    (batch,) = Trainer(model, args, None, kind([row])).get_train_dataloader()
    assert list(batch) == ["input_ids"]


def test_a_wrapped_collator_is_told_of_the_columns_that_it_loses(tmp_path):
    collator, args = PackingCollator(), TrainingArguments(tmp_path, use_cpu=True)
    data = datasets.Dataset.from_list([{"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}])
    trainer = Trainer(model_pair("llama")[0], args, lambda rows: collator(rows), data)
    with pytest.warns(UserWarning, match="drops seq_lengths.*remove_unused_columns=False"):
        trainer.get_train_dataloader()


@pytest.mark.parametrize(("multiple", "total"), [(8, 16), (5, 10)])
def test_rounding_up_changes_no_sample(multiple, total):
    (model, eager), samples = model_pair("llama"), random_samples([7, 3])
    batch = PackingCollator(pad_to_multiple_of=multiple)(samples)
    assert batch["input_ids"].shape == (1, total) and (batch["labels"][0, 10:] == -100).all()
    with observe(model) as forwards:
        assert_equals_alone(model, model(**batch).logits[0, :10], eager, samples)
    assert forwards[0].query_lengths == (7, 3)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "nothing to pack"),
        ([[1], {"text": "hi"}], "sample 1 has no input_ids"),
        ([{"input_ids": [1, 2], "labels": [1]}], "labels of sample 0.*2 tokens"),
        ([{"input_ids": [1, 2], "labels": 1}], "labels of sample 0"),
        ([[1.5]], "integers"),
        ([[[1, 2], [3, 4]]], "one dimension"),
        ([{"input_ids": [1, 2], "completion_mask": [1]}], "completion_mask of sample 0"),
        ([{"input_ids": [1, 2], "shift_labels": [2, -100]}], "give unshifted labels"),
        ([{"input_ids": [1, 2], "seq_lengths": [2, 1]}], "must add up to its 2 tokens"),
    ],
)
def test_bad_samples_are_named(samples, message):
    with pytest.raises(ValueError, match=message):
        PackingCollator()(samples)


def test_a_batch_survives_workers_and_pinning(monkeypatch):
    loader = DataLoader([[5, 6, 7], [8]], batch_size=2, collate_fn=PackingCollator(), num_workers=1)
    if not torch.cuda.is_available():  # Pinning needs a GPU. Mark the tensors that would be.
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x, *_: x.to("meta"))
    info = pin_memory(next(iter(loader)))["seq_info"]
    assert info.lengths == (3, 1)
    assert all(x.is_meta or x.is_pinned() for x in (info.cu_seqlens_q, info.cu_seqlens_k))


def test_a_stock_trainer_learns_what_it_would_from_padded_batches(tmp_path, tokenizer):
    samples = random_samples([7, 2, 12, 5, 9, 3, 4, 8])
    data = [
        {"input_ids": ids.tolist(), "labels": [-100, *ids[1:].tolist()], "unused": 1}
        for ids in samples
    ]
    arguments = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.5,
        dataloader_num_workers=1,
        use_cpu=True,
        save_strategy="no",
    )
    (model, eager), (untrained, _) = model_pair("llama"), model_pair("llama")
    with observe(model) as forwards:
        Trainer(model, arguments, data_collator=PackingCollator(), train_dataset=data).train()
    Trainer(
        eager, arguments, data_collator=DataCollatorForSeq2Seq(tokenizer), train_dataset=data
    ).train()
    assert [forward.num_samples for forward in forwards] == [2] * 4
    for ours, theirs, start in zip(
        *(m.parameters() for m in (model, eager, untrained)), strict=True
    ):
        assert_same(ours - start, theirs - start, 1e-3)
