"""Several sources, their weights, and what is held out of them."""

import random
from collections import Counter

import datasets
import numpy as np
import pytest

from hf_attn import PackedTrainingArguments
from hf_attn.data.mixing import MixedStream, Sampling, Weighted, mix
from hf_attn.runs.data import DataConfig, count_seen_in_training, load_data
from tests.data.support import CHATML, chat, ids, styled

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EITHER = pytest.mark.parametrize("streaming", [False, True], ids=["cached", "streamed"])


@pytest.fixture
def load(tokenizer, tmp_path):
    def rows(seed=0, group_column=None, pairs=False, tokenizer=tokenizer, **settings):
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
            eval_data=[entry | {"split": "test"}, str(jsonl({"x": "5", "y": "6"}, name="b.jsonl"))],
            columns=["prompt=x", "completion=y"],
        )
    for rows, texts in ((training, ["12", "12", "56"]), (evaluated, ["34", "56"])):
        expected = [tokenizer.apply_chat_template(chat(*text))["input_ids"] for text in texts]
        assert [row["input_ids"] for row in rows] == expected
    assert [row["source_name"] for row in evaluated] == ["f", "b.jsonl"]


def texts(rows):
    return {tuple(row["input_ids"]) for row in rows}


@EITHER
@pytest.mark.parametrize("train_on", ["assistant", "each_turn"])
def test_no_copy_of_a_held_out_row_is_trained_on(train_on, streaming, load, jsonl):
    rng = random.Random(0)
    records = [
        {"messages": chat(str(rng.randrange(20)), "a", rng.choice("bc"), "d")} for _ in range(60)
    ]
    data = [str(jsonl(*records[n::2], name=f"{n}.jsonl")) for n in range(2)]
    for seed in range(4):
        training, held_out = load(
            seed, data=data, holdout=9, train_on=train_on, streaming=streaming
        )
        assert len(held_out) >= 9 and training and texts(training).isdisjoint(texts(held_out))
        assert streaming or len(training) + len(held_out) == 60 * (1 + (train_on == "each_turn"))


@EITHER
def test_no_picture_is_on_both_sides(streaming):
    rng = random.Random(0)
    shown = [rng.sample("abcdefghijklmnopqrst", rng.choice([0, 1, 1, 1, 2])) for _ in range(40)]
    rows = [
        {"input_ids": [n], "where": str(n), "image_refs": [{"checksum": x} for x in own] or None}
        for n, own in enumerate(shown)
    ]
    sources = [Weighted(name="a", rows=datasets.Dataset.from_list(rows), weight=1)]
    for seed in range(5):
        sampling = Sampling(seed=seed, holdout=6)
        stream = MixedStream(sources, sampling)
        sides = (stream, stream.held_out) if streaming else mix(sources, sampling)
        trained, held = ({x for row in side for x in shown[int(row["where"])]} for side in sides)
        assert trained and held and trained.isdisjoint(held)


def test_a_row_with_very_many_copies_does_not_fill_the_holdout(load, jsonl):
    data = [str(jsonl(*({"text": text} for text in "a" * 50 + "bcdefghijk")))]
    assert len(texts(load(data=data, holdout=4)[1])) == 4


@pytest.mark.parametrize(("together", "letters"), [(False, "abcd" * 4), (True, "abcdefghijklmnop")])
def test_the_draw_that_stored_runs_rest_on(together, letters, load, jsonl):
    data = [str(jsonl(*({"text": letter} for letter in letters)))]
    _, held_out = load(seed=3, data=data, holdout=5, keep_copies_together=together)
    drawn = np.flatnonzero(np.random.RandomState(3).permutation(16) < 5)
    assert [int(row["where"].split()[-1]) - 1 for row in held_out] == drawn.tolist()


def test_a_holdout_below_1_is_a_share(load, two):
    assert load(data=two, holdout=0.25) == load(data=two, holdout=12)
    assert list(map(len, load(data=two, holdout=0.1, max_samples=30))) == [27, 3]
    assert len(load(data=two, holdout=0.001)[1]) == 1


@EITHER
@pytest.mark.parametrize("names", [["."], ["*.jsonl"], ["a.jsonl", "b.jsonl"]])
def test_eval_data_is_not_trained_on(names, streaming, load, two, tmp_path):
    data = [str(tmp_path / name) for name in names]
    with pytest.warns(UserWarning, match=r"b\.jsonl is in --eval_data"):
        training, evaluated = load(data=data, eval_data=two[1:], streaming=streaming)
    assert (len(training), len(evaluated)) == (16, 32)


def test_evaluation_rows_that_occur_in_training_are_counted(two, jsonl, tokenizer, tmp_path):
    args = PackedTrainingArguments(tmp_path, use_cpu=True)
    some = str(
        jsonl(*({"messages": chat(f"a.jsonl{n}", *"bcd")} for n in (1, 2, 99)), name="c.jsonl")
    )
    for evaluated, count in ((some, 2), (two[0], 16), (two[1], 0)):
        config = DataConfig(data=two[:1], eval_data=[evaluated])
        assert count_seen_in_training(*load_data(config, args, tokenizer, pairs=False)) == count


@pytest.mark.parametrize("names", ["test train", "chats test", "test/0 train/0"])
def test_a_glob_that_the_shell_expanded_does_not_train_on_the_test_split(
    names, load, jsonl, tmp_path
):
    for folder in ("test", "train"):
        (tmp_path / folder).mkdir()
    data = [str(jsonl({"text": name}, name=f"{name}.jsonl")) for name in names.split()]
    with pytest.raises(ValueError, match=r"a train split and .*/test(/0)?\.jsonl"):
        load(data=data)
    assert len(load(data=data, data_weights=[1, 1])[0]) == 2


def test_a_split_column_is_followed_across_sources(load, jsonl):
    a, b, c = (
        {"text": x, "split": y} for x, y in zip("abc", ["train", "test", "train"], strict=True)
    )
    first, second, both = (
        str(jsonl(*x, name=f"{n}.jsonl")) for n, x in enumerate([[a], [b], [b, c]])
    )
    with pytest.raises(ValueError, match=r"a train split and .*/1\.jsonl"):
        load(data=[first, second])
    with pytest.warns(UserWarning, match="Rows of another split"):
        found = load(data=[first, both], split="train", eval_data=[{"path": both, "split": "test"}])
    assert [[row["where"][-15:] for row in rows] for rows in found] == [
        ["0.jsonl, line 1", "2.jsonl, line 2"],
        ["2.jsonl, line 1"],
    ]


def test_a_folder_of_splits_does_not_give_its_train_file_for_evaluation(load, jsonl, tmp_path):
    _, train = (str(jsonl({"text": name}, name=f"{name}.jsonl")) for name in ("test", "train"))
    with pytest.raises(ValueError, match=r"several splits.*such as .*/test\.jsonl"):
        load(data=[train], eval_data=[str(tmp_path)])


def test_each_source_may_have_its_own_encoding(load, tmp_path):
    for name in ("utf-8", "cp500", "cp037"):
        (tmp_path / f"{name}.txt").write_text("Milk!", name)
    data = [
        {"path": str(tmp_path / f"{name}.txt"), "encoding": name} for name in ("utf-8", "cp500")
    ]
    assert len(texts(load(data=[*data, str(tmp_path / "cp037.txt")], encoding="cp037")[0])) == 1


def test_a_template_prints_the_date_that_it_is_given(load, two, tokenizer):
    dated = styled(tokenizer, "{{ strftime_now('%d %b %Y') if strftime_now is defined }}" + CHATML)
    for date, printed in (("2001-02-03", "03 Feb 2001"), ("2004-05-06T07:08", "06 May 2004")):
        training, _ = load(data=two[:1], template_date=date, tokenizer=dated)
        assert dated.decode(ids(training)[0]).startswith(printed)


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
        ({"data_weights": [1, 1e12]}, "over the limit of 10,000"),
        ({"holdout": 1.5}, "whole number, or a share"),
        ({"holdout": 0.5, "streaming": True}, "as a number of rows"),
        ({"template_date": "Monday"}, "a date such as"),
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
