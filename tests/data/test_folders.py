"""Which files of a folder or a glob are read: all that are data of the split, and no others."""

import bz2
from contextlib import nullcontext

import datasets
import pytest

from hf_attn import load_samples
from tests.data.support import learnt, write_jsonl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def folder(tmp_path):
    """Makes a folder of files that each hold their own name."""

    def make(names):
        for name in names.split():
            (path := tmp_path / "f" / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
            write_jsonl(path, [{"text": name}])
        return tmp_path / "f"

    return make


@pytest.fixture
def read(tokenizer):
    def names(source, **options):
        texts = learnt(load_samples(source, tokenizer, **options), tokenizer)
        return " ".join(texts).replace("<|im_end|>", "")

    return names


@pytest.mark.parametrize("pattern", ["", "*", "**/*.jsonl"])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("data test", "data"),
        ("a b dev-1 my_evaluation", "a b"),
        ("training_set testing_set", "training_set"),
        ("chats chatsTest", "chats"),
        ("train/a test/b", "train/a"),
        ("train-0-8c1f2a9be0d4c7ff test-0-a1b2c3d4e5f6a7b8", "train-0-8c1f2a9be0d4c7ff"),
        ("latest contest", "contest latest"),
        ("test-0 test-1", "test-0 test-1"),
    ],
)
def test_held_out_files_are_not_read_beside_others(names, expected, pattern, folder, read):
    unread = set(names.split()) - set(expected.split())
    with pytest.warns(UserWarning, match="not read") if unread else nullcontext():
        assert read(folder(names) / pattern) == expected


@pytest.mark.parametrize(
    "names", ["a unit-test-questions", "train validation_matched", "train_val test", "a dev/setup"]
)
def test_a_file_that_may_only_be_about_tests_is_not_dropped(names, folder, read):
    with pytest.raises(ValueError, match=r"leaves open whether it is held out.*--split train"):
        read(path := folder(names))
    with pytest.warns(UserWarning, match="not read: 1"):
        assert read(path, split="train") == names.split()[0]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_rows_of_a_held_out_split_are_not_read_beside_others(suffix, tmp_path, read):
    splits = ["train", "Test", "", "validation_matched"]
    rows = datasets.Dataset.from_dict({"text": list("abcd"), "Split": splits})
    getattr(rows, f"to_{suffix.removesuffix('l')}")(path := tmp_path / f"a.{suffix}")
    for source in (path, rows):
        with pytest.raises(ValueError, match=r"held-out rows beside others.*--columns Split=$"):
            read(source)
        assert read(source, columns={"split": None}) == "a b c d"
        for split, expected in (("train", "a c"), ("test", "b"), ("validation", "d")):
            with pytest.warns(UserWarning, match="Rows of another split, not read"):
                assert read(source, split=split) == expected
        with pytest.raises(ValueError, match=r"no records to read\. Rows of another split"):
            read(source, split="dev")


@pytest.mark.parametrize(
    "splits",
    ["fold1 fold10 fold2", "2024 2023 test", "test1 test2", "train_sft train_gen"],
)
def test_a_split_is_told_from_those_with_a_like_name(splits, folder, jsonl, read):
    wanted = splits.split()[0]
    for source in (folder(splits), jsonl(*({"text": x, "split": x} for x in splits.split()))):
        with pytest.warns(UserWarning, match="of another split, not read"):
            assert read(source, split=wanted) == wanted


@pytest.mark.parametrize("split", ["train[:1]", "train+test"])
def test_a_slice_of_files_is_refused(split, folder, read):
    with pytest.raises(ValueError, match="only a data set on the Hub takes the split"):
        read(folder("train-1 train-2 test"), split=split)


def test_rows_of_one_split_or_of_a_topic_are_all_read(jsonl, read):
    assert read(jsonl(*({"text": x, "split": "test"} for x in "ab"))) == "a b"
    assert read(jsonl({"text": "a", "subset": "unit test"}, {"text": "b", "subset": "x"})) == "a b"


def test_the_folders_above_a_source_tell_no_split(folder, read, monkeypatch):
    monkeypatch.chdir(folder("test/x/train test/x/unit-test-questions test/y/a") / "test" / "y")
    with pytest.raises(ValueError, match=r"unit-test-questions\.jsonl leaves open"):
        read("../../test/x")


def test_a_document_about_tests_is_no_test_split(tmp_path, read):
    (tmp_path / "dev").mkdir()
    for name in ("dev/setup", "how-to-test", "intro", "test"):
        (tmp_path / f"{name}.md").write_text(name)
    with pytest.warns(UserWarning, match="not read: 1"):
        assert read(tmp_path) == "dev/setup how-to-test intro"


def test_held_out_files_are_read_only_when_they_are_asked_for(folder, read):
    path = folder("test validation")
    with pytest.raises(ValueError, match="Set split to one of: test, validation"):
        read(path)
    assert read(path / "v*.jsonl") == "validation"
    assert read([path / "test.jsonl", path / "validation.jsonl"]) == "test validation"
    with pytest.warns(UserWarning, match="not read: 1"):
        assert read(path / "*.jsonl", split="test") == "test"


def test_a_file_of_no_split_beside_splits_is_refused(folder, read):
    with pytest.raises(ValueError, match=r"all\.jsonl leaves open.*--split train"):
        read(path := folder("all test train"))
    with pytest.warns(UserWarning, match="not read: 2"):
        assert read(path, split="train") == "train"


@pytest.mark.parametrize("name", ["notes.txt", "TODO.md", "b.jsonl.zst", "b.arrow"])
def test_a_file_that_may_or_may_not_be_data_is_refused(name, folder, read):
    (path := folder("a")).joinpath(name).write_text("Some words.")
    with pytest.raises(ValueError, match=name):
        read(path)
    assert read(path / "*.jsonl") == "a"


def test_what_is_plainly_no_data_is_passed_over(folder, read):
    path = folder("a .cache/b")
    for name in ("README.md", "make.py", "~$a.xlsx", "Thumbs.db", ".DS_Store"):
        (path / name).write_text("Some words.")
    assert read(path) == "a"


def test_links_and_compressed_shards_are_read_once(folder, read, tmp_path):
    path = folder("a ../elsewhere/c")
    (path / "b.jsonl.bz2").write_bytes(bz2.compress(b'{"text": "b"}'))
    for link, target in [("f/more", "elsewhere"), ("f/same", "elsewhere"), ("elsewhere/up", "f")]:
        (tmp_path / link).symlink_to(tmp_path / target)
    assert read(path) == "a b ../elsewhere/c"
    (path / "gone.jsonl").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match="gone"):
        read(path)
