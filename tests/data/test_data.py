"""`load_samples`: shapes, sources, options and the cache."""

import gzip
import json
import pickle
import random
import re
from itertools import count, islice

import datasets
import pytest

from hf_attn.data.images import LazyProcessor
from hf_attn.data.load import load_pairs, load_samples
from hf_attn.data.records import Report
from hf_attn.data.shapes.columns import Columns
from hf_attn.data.sources import open_source
from tests.data.support import QWEN3, as_table, chat, ids, runs, styled, write_jsonl
from tests.data.test_data_targets import SHAREGPT
from tests.data.test_formats import CONVERSATIONS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS = [{"prompt": f"q{number}", "completion": f"a{number}"} for number in range(5)]


@pytest.fixture
def expected(tokenizer):
    return [tokenizer.apply_chat_template(chat(*row.values()))["input_ids"] for row in ROWS]


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"messages": chat("q\n\nr", "4"), "prompt": "q\n\nr", "id": 1}, None),
        ({" Messages": json.dumps(chat("q\n\nr", "4"))}, None),
        (
            {"conversations": [{"From": " Human", "Value": "q\n\nr"}, {"from": "GPT", "value": 4}]},
            None,
        ),
        ({"instruction": "q", "input": "r", "output": "4"}, None),
        ({"instruction": "q\n\nr", "input": float("nan"), "output": "4", "text": ""}, None),
        ({"instruction": "q", "context": "r", "response": "4"}, None),
        ({"prompt": "q\n\nr", "completion": "4", "messages": None}, None),
        ({"question": "q\n\nr", "answer": 4}, None),
        ({"Q": "q\n\nr", "text": "4"}, {"prompt": "q", "completion": "text"}),
        ({"prompt": "4", "completion": "q\n\nr"}, {"prompt": "completion", "completion": "prompt"}),
    ],
)
def test_every_shape_gives_the_same_sample(record, columns, jsonl, tokenizer):
    (row,) = load_samples(jsonl(record), tokenizer, columns=columns)
    assert row["input_ids"] == tokenizer.apply_chat_template(chat("q\n\nr", "4"))["input_ids"]
    assert runs(row["labels"], tokenizer) == ["4<|im_end|>"]


def test_alpaca_takes_a_system_prompt_and_a_history(jsonl, tokenizer):
    record = {"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]}
    (row,) = load_samples(jsonl(record), tokenizer)
    messages = [{"role": "system", "content": "s"}, *chat("a", "b", "c", "d")]
    assert row["input_ids"] == tokenizer.apply_chat_template(messages)["input_ids"]
    assert runs(row["labels"], tokenizer) == ["d<|im_end|>"]


@pytest.mark.parametrize("chunk_rows", [1, 3])
@pytest.mark.parametrize("sees", [False, True])
def test_ready_tokens_mix_with_other_shapes(sees, chunk_rows, jsonl, tokenizer, monkeypatch):
    monkeypatch.setattr("hf_attn.data.load.CHUNK_ROWS", chunk_rows)
    path = jsonl({"text": "a"}, {"input_ids": [5, 6]}, {"text": "a"})
    given = LazyProcessor(tokenizer=tokenizer, load=None, identity="") if sees else tokenizer
    first, ready, last = ids(load_samples(path, given))
    assert ready == [5, 6] and first == last


def test_ready_tokens_keep_their_labels_and_lose_their_padding(jsonl, tokenizer):
    path = jsonl(
        {"input_ids": [5, 6, 7]},
        {"input_ids": [0, 5, 6, 7], "labels": [0, -100, 6, 7], "attention_mask": [0, 1, 1, 1]},
        {"input_ids": "[5, 6, 7]", "completion_mask": [0, 0, 1]},
    )
    assert load_samples(path, tokenizer)[:] == {
        "input_ids": [[5, 6, 7]] * 3,
        "labels": [[5, 6, 7], [-100, 6, 7], [-100, -100, 7]],
        "is_text": [True, False, False],
        "where": [f"{path}, line {number}" for number in (1, 2, 3)],
    }


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a", "answer": None}, r"columns are: question, answer \(null\)"),
        ({"prompt": "a", "completion": True}, "completion must be text"),
        ({"instruction": "a", "output": {"from": "B", "to": "C"}}, "output must be text"),
        ({"instruction": "a", "output": [{"type": "B"}, "C"]}, "output must be text"),
        ({"messages": [{"speaker": "a"}]}, "message 1 of messages has no role"),
        ({"prompt": " ", "completion": "a"}, "prompt is empty"),
        ({"messages": "hi"}, "messages must be a list"),
        ({"messages": []}, "conversation is empty"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "role 'narrator'"),
        ({"messages": [{"role": "user"}]}, "message 1 of messages has no content"),
        ({"messages": chat([{"type": "video"}], "a")}, "must be text"),
        ({"messages": chat("a", "b") * 1001}, "limit of 2,000 messages"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "no function name"),
        ({"messages": chat("a", "b"), **ROWS[0]}, "both messages, and prompt and completion"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "dpo recipe"),
        ({"input_ids": [5, 9999]}, "9999 is not among"),
        ({"input_ids": [5, 6.5]}, "must hold integers"),
        ({"input_ids": [5, 6], "labels": [6]}, "labels .* each of its 2 tokens"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(record, message, jsonl, tokenizer):
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 2: .*{message}"):
        load_samples(jsonl(ROWS[0], record), tokenizer)


@pytest.mark.parametrize("load", [load_samples, load_pairs])
def test_records_with_odd_values_load_or_are_counted(load, jsonl, tokenizer):
    rng = random.Random(0)
    odd = [None, True, 0, -1.5, 2**70, "", "[]", "{}", "x", [], [[]], [{}], [None], {}, {"name": 1}]
    odd += [chat("a"), chat("a", "b")[1:], "tool", "system"]
    seeds = [
        SHAREGPT,
        {**calling(x=1), "system": "s", "tools": [{"type": "function", "function": {"name": "f"}}]},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]},
        {"prompt": chat("a"), "completion": [{"role": "assistant", "content": "b", "weight": 1}]},
        {"prompt": "a", "chosen": chat("a", "b"), "rejected": "c"},
        {"input_ids": [5, 6], "labels": [5, 6], "attention_mask": [1, 1]},
        *CONVERSATIONS.values(),
        {"input": {"messages": chat("a")}, "preferred_output": "b", "non_preferred_output": "c"},
        {"conversation": [{"human": "a", "assistant": "b"}], "chat_template_kwargs": {"x": 1}},
        {"messages": chat("a", "b"), "rejected_response": "c"},
    ]

    def mutated(value):
        if rng.random() < 0.08:
            return rng.choice(odd)
        if isinstance(value, dict):
            return {key: mutated(item) for key, item in value.items()}
        return list(map(mutated, value)) if isinstance(value, list) else value

    path = jsonl(*(mutated(seed) for seed in seeds for _ in range(300)))
    with pytest.warns(UserWarning) as caught:
        data = load(path, styled(tokenizer, QWEN3), skip_bad_rows=True)
    counts = [re.match(r".*skipped: ([\d,]+)", str(each.message)) for each in caught]
    skipped = sum(int(found[1].replace(",", "")) for found in counts if found)
    assert skipped == 300 * len(seeds) - len(set(data["where"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_on": "user"}, "train_on must be one of"),
        ({"columns": {"q": "prompt"}}, "'q' is not one of ours. Swap the sides: prompt=q"),
        ({"columns": {"q": "a"}}, "'q' is not one of ours. Those are .*prompt"),
        ({"columns": {"prompt": "q"}}, "line 1: there is no value for 'q'"),
        ({"keep_columns": ["group"]}, "line 1: there is no value for 'group'"),
        ({"keep_columns": ["labels"]}, "Cannot keep"),
        ({"split": "test"}, "no split 'test'"),
    ],
)
def test_a_bad_option_is_refused(options, message, jsonl, tokenizer):
    with pytest.raises(ValueError, match=message):
        load_samples(jsonl(*ROWS), tokenizer, **options)


def test_columns_settle_an_ambiguous_record(jsonl, tokenizer, expected):
    path = jsonl({"messages": chat("a", "b"), "instruction": "c", "output": "d", **ROWS[0]})
    assert ids(load_samples(path, tokenizer, columns={"prompt": "prompt"})) == expected[:1]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_mapped_column_must_be_in_some_record(streaming, jsonl, tokenizer, expected):
    options = {"columns": {"system": "rules"}, "streaming": streaming}
    with pytest.raises(ValueError, match="no column 'rules'"):
        load_samples(jsonl(*ROWS), tokenizer, **options)
    rows = load_samples(jsonl(ROWS[0], ROWS[1] | {"rules": "Be brief."}), tokenizer, **options)
    assert [row in expected for row in ids(rows)] == [True, False]


def test_rows_without_a_target_are_kept_and_counted_from_the_cache_too(jsonl, tokenizer):
    path = jsonl({"text": " "}, {"messages": chat("q")}, {"prompt": "q", "completion": ""}, 7)
    for _ in range(2):
        with pytest.warns(UserWarning) as caught:
            data = load_samples(path, tokenizer, skip_bad_rows=True)
        assert [set(row["labels"]) for row in data] == [{-100}] * 3
        assert {str(warning.message).partition(" (")[0] for warning in caught} == {
            "Rows without a target: 3",
            "Empty replies, not trained on: 1",
            "Bad rows skipped: 1",
        }


@pytest.mark.parametrize("streaming", [False, True])
def test_kept_columns_stay_with_their_rows(streaming, jsonl, tokenizer, expected, monkeypatch):
    monkeypatch.setattr("hf_attn.data.load.CHUNK_ROWS", 2)
    path = jsonl(*({**row, "Group": number} for number, row in enumerate(ROWS)))
    data = load_samples(path, tokenizer, keep_columns=["group"], streaming=streaming)
    assert isinstance(data, datasets.IterableDataset if streaming else datasets.Dataset)
    assert data.column_names == ["input_ids", "labels", "is_text", "where", "group"]
    for again in (data, pickle.loads(pickle.dumps(data))):
        assert [(row["group"], row["input_ids"]) for row in again] == list(enumerate(expected))


@pytest.mark.parametrize("other", ["b", 1.5])
def test_a_kept_column_of_two_types_is_refused(other, jsonl, tokenizer):
    path = jsonl({"text": "a", "group": 1}, {"text": "a", "group": other})
    with pytest.raises(ValueError, match="line 2: cannot keep"):
        load_samples(path, tokenizer, keep_columns=["group"])


def test_every_source_gives_the_same_rows(tmp_path, tokenizer, expected):
    data = datasets.Dataset.from_list(ROWS)
    both = datasets.DatasetDict(train=data, test=data.select([4]))
    data.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet").read_bytes()))
    data.save_to_disk(tmp_path / "saved")
    both.save_to_disk(tmp_path / "both")
    (parts := tmp_path / "parts").mkdir()
    write_jsonl(parts / "1.jsonl", ROWS[:2])
    (parts / "2.csv").write_text(as_table(ROWS[2:]))
    (parts / "README.md").write_text("Not data")
    local = [
        tmp_path / name
        for name in ("a.parquet", "saved", "both", "parts", "parts/*", "b.parquet.gz")
    ]
    for source in (*local, [parts / "1.jsonl", parts / "2.csv"], data.with_format("torch"), both):
        assert ids(load_samples(source, tokenizer)) == expected
        assert ids(load_samples(source, tokenizer, streaming=True)) == expected
    for source in (both, tmp_path / "both"):
        assert ids(load_samples(source, tokenizer, split="test")) == expected[4:]
        with pytest.raises(ValueError, match="one of: train, test"):
            load_samples(source, tokenizer, split="dev")
    assert ids(load_samples(data.select([1, 0]), tokenizer)) == expected[1::-1]


def test_a_folders_test_files_are_not_trained_on(tmp_path, tokenizer, expected):
    write_jsonl(tmp_path / "train-00.jsonl", ROWS[:4])
    write_jsonl(tmp_path / "test-00.jsonl", ROWS[4:])
    for split, rows, other in ((None, expected[:4], "test"), ("test", expected[4:], "train")):
        with pytest.warns(UserWarning, match=f"not read: 1 .*{other}-00"):
            assert ids(load_samples(tmp_path, tokenizer, split=split)) == rows


def test_a_hub_name_goes_to_datasets(tokenizer, expected, monkeypatch):
    def load_dataset(name, configuration, *, split, streaming):
        if (name, configuration, split, streaming) != ("owner/name", "main", "test[:5]", False):
            raise datasets.exceptions.DatasetNotFoundError(name)
        return datasets.Dataset.from_list(ROWS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert ids(load_samples("owner/name:main", tokenizer, split="test[:5]")) == expected
    with pytest.raises(FileNotFoundError, match="not a file or folder here, and did not load"):
        load_samples("owner/other", tokenizer)
    for name in ("data/missing.jsonl", "missing*.csv", "json"):
        with pytest.raises(FileNotFoundError, match="no such file"):
            load_samples(name, tokenizer)


def test_an_endless_stream_loads_and_warns(tokenizer, monkeypatch):
    monkeypatch.setattr("hf_attn.data.load.CHUNK_ROWS", 2)
    endless = datasets.IterableDataset.from_generator(
        lambda: ({"text": "a" * number} for number in count())
    )
    with pytest.warns(UserWarning, match="without a target: 1"):
        rows = list(islice(load_samples(endless, tokenizer, streaming=True), 5))
    assert [len(row["input_ids"]) for row in rows] == [1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="streaming=True"):
        load_samples(endless, tokenizer)


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [*chat("q"), {"role": "assistant", "content": "", "tool_calls": [call]}]}


def test_tool_arguments_load_unchanged(jsonl, tmp_path, tokenizer):
    tokenizer = styled(tokenizer, QWEN3)

    def arguments(source):
        texts = tokenizer.decode(ids(load_samples(source, tokenizer)))
        return [json.loads(text.split("<call>f")[1].split("</call>")[0]) for text in texts]

    mixed = [{"x": "x"}, {"x": 1}, {"x": None}]
    assert arguments(jsonl(*(calling(**each) for each in mixed))) == mixed
    data = datasets.Dataset.from_list([calling(x=1), calling(y="b")])
    data.to_parquet(tmp_path / "a.parquet")
    assert arguments(data) == arguments(tmp_path / "a.parquet") == [{"x": 1}, {"y": "b"}]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": chat("a", "b", "c"), "chosen": "yes", "rejected": chat("", "no")[1:]},
        {"chosen": chat("a", "b", "c", "yes"), "rejected": chat("a", "b", "c", "no")},
        {
            "prompt": "c",
            "chosen": chat("a", "b", "c", "yes"),
            "rejected": chat("a", "b", "c", "no"),
        },
        {"prompt": "c", "history": [["a", "b"]], "chosen": "yes", "rejected": "no"},
    ],
)
def test_only_the_final_answer_of_a_pair_is_a_target(record, jsonl, tokenizer):
    (row,) = load_pairs(jsonl(record), tokenizer)
    for side, answer in (("chosen", "yes"), ("rejected", "no")):
        whole = tokenizer.apply_chat_template(chat("a", "b", "c", answer))["input_ids"]
        assert row[f"{side}_input_ids"] == whole
        assert runs(row[f"{side}_labels"], tokenizer) == [f"{answer}<|im_end|>\n"]


def test_a_pair_needs_a_prompt_and_both_answers(jsonl, tokenizer):
    with pytest.raises(ValueError, match="line 1: a preference pair needs"):
        load_pairs(jsonl(*ROWS), tokenizer)
    with pytest.raises(ValueError, match="line 1: chosen has no prompt"):
        load_pairs(jsonl({"chosen": "a", "rejected": "b"}), tokenizer)


def test_the_quickstart_prompts_do_not_give_their_answers_away(tokenizer, monkeypatch):
    source = open_source("stdlib-docstrings", None, None, streaming=False)
    records = list(islice(source.records(Columns(None), Report()), 216))
    assert len({record.fields["completion"] for record in records}) == 216
    assert not any(record.fields["completion"] in record.fields["prompt"] for record in records)
    monkeypatch.setattr("hf_attn.data.load.CHUNK_ROWS", 1)
    rows = load_samples("stdlib-docstrings", tokenizer, streaming=True)
    assert next(iter(rows))["where"] == records[0].where
