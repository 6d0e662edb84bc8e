"""Which files of a folder or a glob are read: all that are data of the split, and no others."""

import bz2
from contextlib import nullcontext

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
        ("train/0 test/0", "train/0"),
        ("latest contest", "contest latest"),
        ("test-0 test-1", "test-0 test-1"),
    ],
)
def test_held_out_files_are_not_read_beside_others(names, expected, pattern, folder, read):
    unread = set(names.split()) - set(expected.split())
    with pytest.warns(UserWarning, match="not read") if unread else nullcontext():
        assert read(folder(names) / pattern) == expected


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
    with pytest.raises(ValueError, match=r"all\.jsonl is in neither.*--split train"):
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
