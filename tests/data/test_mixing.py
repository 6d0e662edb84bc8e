"""Several sources, their weights, and what is held out of them."""

from collections import Counter

import pytest

from hf_attn import PackedTrainingArguments
from hf_attn.runs.data import DataConfig, load_data
from tests.data.test_data_targets import chat

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EITHER = pytest.mark.parametrize("streaming", [False, True], ids=["cached", "streamed"])


@pytest.fixture
def load(tokenizer, tmp_path):
    def rows(seed=0, group_column=None, pairs=False, **settings):
        args = PackedTrainingArguments(tmp_path, seed=seed, group_column=group_column, use_cpu=True)
        both = load_data(DataConfig(**settings), args, tokenizer, pairs=pairs)
        return [list(each or ()) for each in both]

    return rows


@pytest.fixture
def two(jsonl):
    def source(name, size):
        rows = ({"messages": chat(f"{name}{n}", *"bcd"), "group": n // 4} for n in range(size))
        return str(jsonl(*rows, name=name))

    return [source("a.jsonl", 16), source("b.jsonl", 32)]


def passes(rows, name):
    """How many of a source's rows come once, twice and so on."""
    return Counter(Counter(x["where"] for x in rows if x["source_name"] == name).values())


def test_weights_are_passes_and_a_fraction_is_a_seeded_draw(load, two):
    training, held_out = load(data=two, data_weights=[2.5, 0.25])
    assert passes(training, "a.jsonl") == {2: 8, 3: 8} and passes(training, "b.jsonl") == {1: 8}
    assert not held_out
    assert load(data=two, data_weights=[2.5, 0.25])[0] == training
    assert load(data=two, data_weights=[2.5, 0.25], seed=1)[0] != training


def test_streams_take_turns_by_their_weights(load, two):
    training, _ = load(data=two, data_weights=[2, 0.5], streaming=True)
    assert passes(training, "a.jsonl") == {2: 16} and 8 < passes(training, "b.jsonl")[1] < 24
    assert Counter(row["source_name"] for row in training[:20]) == {"a.jsonl": 16, "b.jsonl": 4}
    assert load(data=two, data_weights=[2, 0.5], streaming=True)[0] == training


@EITHER
def test_rows_are_held_out_before_any_is_repeated(streaming, load, two):
    training, held_out = load(data=[*two, two[0]], holdout=12, streaming=streaming)
    held = {row["where"] for row in held_out}
    assert len(held) == len(held_out) == 12 and held.isdisjoint(x["where"] for x in training)
    names = [row["source_name"] for row in held_out]
    assert names == sorted(names)
    assert passes(training, "a.jsonl") == {2: 16 - names.count("a.jsonl")}


@EITHER
def test_a_conversations_turns_stay_together_in_each_pass(streaming, load, two):
    training, held_out = load(
        data=two, data_weights=[2, 0.5], holdout=7, train_on="each_turn", streaming=streaming
    )
    assert {x["where"] for x in held_out}.isdisjoint(x["where"] for x in training)
    for rows in (training, held_out):
        groups = Counter((row["turn_group"], row["where"]) for row in rows)
        assert set(groups.values()) == {2} and len(groups) == len({group for group, _ in groups})


def test_a_group_is_drawn_whole_and_its_copies_are_apart(load, two):
    training, _ = load(data=two[:1], data_weights=[1.5], group_column="group")
    assert sorted(Counter(row["group"] for row in training).values()) == [4] * 6


def test_an_entry_has_its_own_columns_split_and_weight(load, jsonl, tmp_path, tokenizer):
    (tmp_path / "f").mkdir()
    jsonl({"q": "1", "a": "2"}, name="f/train.jsonl")
    jsonl({"q": "3", "a": "4"}, name="f/test.jsonl")
    entry = {"path": str(tmp_path / "f"), "columns": {"prompt": "q", "completion": "a"}}
    other = str(jsonl({"x": "5", "y": "6"}))
    with pytest.warns(UserWarning, match="another split"):
        training, evaluated = load(
            data=[entry | {"weight": 2}, other],
            eval_data=[entry | {"split": "test"}, other],
            columns=["prompt=x", "completion=y"],
        )
    for rows, texts in ((training, ["12", "12", "56"]), (evaluated, ["34", "56"])):
        expected = [tokenizer.apply_chat_template(chat(*text))["input_ids"] for text in texts]
        assert [row["input_ids"] for row in rows] == expected
    assert [row["source_name"] for row in evaluated] == ["f", "a.jsonl"]


def test_pairs_mix_too(load, jsonl):
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    data = [str(jsonl(pair, name=name)) for name in ("a.jsonl", "b.jsonl")]
    training, _ = load(data=data, data_weights=[1, 2], pairs=True)
    assert [row["source_name"] for row in training] == ["a.jsonl", "b.jsonl", "b.jsonl"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data_weights": [1]}, "one number for each of the 2 sources"),
        ({"data_weights": [1, -1]}, "must be 0 or more, got -1"),
        ({"data_weights": [1, float("nan")]}, "must be 0 or more, got nan"),
        ({"data_weights": [0, 0]}, "every source has the weight 0"),
        ({"data": [{"path": "a", "wieght": 2}]}, "may have split, columns, weight"),
        ({"data": [{"path": "a", "weight": "much"}]}, "the weight of a"),
        ({"data": ["missing.jsonl"]}, "missing.jsonl: no such file"),
        ({"eval_data": ["a"], "holdout": 1}, "drop one"),
    ],
)
def test_a_bad_setting_is_named(settings, message, load, two):
    with pytest.raises(ValueError, match=message):
        load(**{"data": two} | settings)
