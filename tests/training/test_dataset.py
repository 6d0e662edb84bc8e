import random
import zlib

import datasets
import numpy as np
import pytest

from hf_attn.planning.epoch import StepSize
from hf_attn.training import rows, survey
from hf_attn.training.dataset import IndexedData, StreamedData, open_data
from hf_attn.training.objectives.preference import DPO
from hf_attn.training.rows import RowReader
from tests.short_runs import dataset, load, mean_loss, pairs

pytestmark = pytest.mark.filterwarnings("ignore:.*tokens are lost")


def reader(**changes):
    return RowReader(**{"max_length": 10, "overlong": "truncate", "vocabulary": 128} | changes)


def random_rows(rng, extra):
    """Some are empty, too long or without a target."""
    made = []
    for _ in range(60):
        ids = rng.choices(range(128), k=rng.choice([0, 1, 3, 5, 9, 10, 11, 25]))
        labels = ids if rng.random() < 0.8 else [-100] * len(ids)
        row = {"input_ids": ids, "labels": labels, "is_text": True, "group": rng.randrange(9)}
        special = rng.random() < 0.1
        made.append(
            row
            | {
                "attention_mask": {"attention_mask": [int(not special or n > 0) for n in ids]},
                "seq_lengths": {
                    "seq_lengths": [len(ids) // 2, -(-len(ids) // 2)] if special else None
                },
                "turn_group": {"turn_group": None if special else rng.randrange(9)},
                "source_name": {"source_name": rng.choice("ab")},
                None: {},
            }[extra]
        )
    return made


def surveyed(data):
    columns = (data.rows, data.starts, data.lengths, data.targets, data.groups)
    return data.checksum, data.counts, data.shares(), [np.asarray(x).tolist() for x in columns]


@pytest.mark.parametrize(
    "extra", [None, "attention_mask", "seq_lengths", "turn_group", "source_name"]
)
@pytest.mark.parametrize("overlong", ["truncate", "drop", "split"])
def test_an_arrow_table_is_read_as_its_rows_would_be(overlong, extra, monkeypatch):
    monkeypatch.setattr(survey, "CHUNK_BYTES", 2000)
    rng = random.Random(f"{overlong}{extra}")
    whole = datasets.Dataset.from_list(random_rows(rng, extra))
    parts = [whole.select(range(n, n + 20)).flatten_indices() for n in (0, 20, 40)]
    table = datasets.concatenate_datasets(parts)
    for view in (table, table.select(rng.choices(range(60), k=70))):
        for group in (None, "group"):
            read = reader(overlong=overlong, group_column=group)
            quick, slow = IndexedData(view, read), IndexedData(view.to_list(), read)
            assert surveyed(quick) == surveyed(slow)
            for data in (quick, slow):
                running = 0
                for index in range(len(data.lengths)):
                    running = rows.checksum(data.example(index), running)
                numbers = [view[int(row)][group] if group else 0 for row in data.rows]
                first_seen = [list(dict.fromkeys(numbers)).index(x) for x in numbers]
                if extra != "turn_group":
                    assert zlib.crc32(np.array(first_seen).tobytes(), running) == data.checksum


def test_pairs_in_an_arrow_table_are_read_as_their_rows_would_be():
    read = reader(sides=DPO.sides, max_length=20)
    table = datasets.Dataset.from_list(pairs(20))
    assert surveyed(IndexedData(table, read)) == surveyed(IndexedData(pairs(20), read))


def test_ordinary_rows_of_an_arrow_table_are_not_read_one_by_one(monkeypatch):
    table = datasets.Dataset.from_list([x for x in dataset(50) if x["labels"][-1] != -100])
    monkeypatch.setattr(RowReader, "read", None)
    data = IndexedData(table.select(range(1, 50, 2)), read := reader(max_length=99))
    assert len(data.lengths) == 25 and open_data(data, read) is data


@pytest.mark.parametrize("token", [-1, 128])
@pytest.mark.parametrize("column", ["input_ids", "labels"])
def test_a_stray_token_in_an_arrow_table_is_named(column, token):
    good = {"input_ids": [5, 6], "labels": [5, 6]}
    table = datasets.Dataset.from_list([good, good | {column: [5, token]}, good])
    with pytest.raises(ValueError, match=f"row 1 has the token {token}"):
        IndexedData(table, reader())


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
def test_a_piece_of_a_document_is_read_without_the_rest(kind, monkeypatch):
    data = IndexedData(kind([{"input_ids": list(range(100))}]), reader(overlong="split"))
    stock, read = rows.read_sample, []
    monkeypatch.setattr(
        rows, "read_sample", lambda row, *more: read.append(row["input_ids"]) or stock(row, *more)
    )
    assert data.example(3)[0].ids.tolist() == list(range(27, 37))
    assert list(map(len, read)) == [10]


@pytest.mark.parametrize("kind", [IndexedData, StreamedData])
def test_the_turns_of_a_conversation_share_a_step(kind):
    groups = [0, 0, 0, None, None, 1, 1, 1, None]
    table = datasets.Dataset.from_list(
        [{"input_ids": [n, n], "turn_group": group} for n, group in enumerate(groups)]
    )
    steps = []
    for batch in kind(table, reader()).batches(StepSize(tokens=1, samples=0), 0, 0):
        steps.append(sorted(batch.fetch(n)[0].ids[0] for n in range(len(batch.lengths))))
        if batch.ends_epoch:
            break
    assert sorted(steps) == [[0, 1, 2], [3], [4], [5, 6, 7], [8]]


def test_each_source_has_its_shares_and_its_loss(train, model_folder):
    names = ("math", "eval_math")
    data = [row | {"source_name": names[n % 5 == 0]} for n, row in enumerate(dataset())]
    of = {name: [row for row in data if row["source_name"] == name] for name in names}
    trainer = train(datasets.Dataset.from_list(data), max_steps=1, learning_rate=0)
    first, metrics = trainer.state.log_history[0], trainer.evaluate(data)

    def tokens(some):
        return sum(len(row["input_ids"]) for row in some)

    def targets(some):
        return sum(label != -100 for row in some for label in row["labels"][1:])

    for name, own in of.items():
        assert first[f"token_share/{name}"] == pytest.approx(tokens(own) / tokens(data))
        assert first[f"target_share/{name}"] == pytest.approx(targets(own) / targets(data))
        assert metrics[f"eval_{name}_loss"] == pytest.approx(
            mean_loss(load(model_folder), own).item()
        )
    assert metrics["eval_loss"] == pytest.approx(mean_loss(load(model_folder), data).item())
