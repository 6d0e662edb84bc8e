"""Files as people save them give the records that were written, or an error that says where."""

import csv
import gzip
import io
import json
import random
import warnings

import pytest

from hf_attn.data import files
from hf_attn.data.columns import Columns
from hf_attn.data.lines import NOT_UTF8
from hf_attn.data.load import iter_samples
from hf_attn.data.records import MAX_CHARACTERS, MAX_DEPTH, checked
from hf_attn.data.report import Report

ROWS = [
    {"prompt": 'Caf\xe9, or "tea"; \u20ac2?', "completion": "one\ntwo"},
    {"prompt": "null", "completion": "007"},
    {"prompt": "NA", "completion": "1.50"},
]


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_jsonl(path, rows):
    path.write_text(as_jsonl(rows), encoding="utf-8")
    return path


def as_table(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


FORMATS = {
    "a.jsonl": as_jsonl,
    "lines.json": as_jsonl,
    "a.json": lambda rows: json.dumps(rows, ensure_ascii=False, indent=2),
    "array.jsonl": lambda rows: json.dumps(rows, ensure_ascii=False),
    "indented.jsonl": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
    "a.csv": as_table,
    "SEMICOLONS.CSV": lambda rows: as_table(rows, delimiter=";"),
    "quoted.csv": lambda rows: as_table(rows, quoting=csv.QUOTE_ALL),
    "a.tsv": lambda rows: as_table(rows, delimiter="\t"),
}


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [checked(record) for record in files.file_records(path, Columns(None), Report())]


@pytest.mark.parametrize("name", FORMATS)
def test_encodings_line_ends_and_gzip_change_nothing(name, tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"):
        for ending in ("\n", "\r\n", "\r"):
            content = f"\n{FORMATS[name](ROWS)}\n \n".replace("\n", ending).encode(encoding)
            assert read(tmp_path / name, content) == ROWS
            assert read(tmp_path / f"{name}.gz", gzip.compress(content)) == ROWS


@pytest.mark.parametrize("name", FORMATS)
def test_random_cells_come_back_as_written(name, tmp_path):
    rng = random.Random(0)
    pieces = [*",;\t\n\"'\\[]{} |\u2028\xe9\u4e2d", "prompt", "0", "x" * 300]
    rows = [  # enough for records to straddle the pieces in which a file is read
        {key: "x".join("".join(rng.choices(pieces, k=4)) for _ in "ab") for key in ROWS[0]}
        for _ in range(1000)
    ]
    assert read(tmp_path / name, FORMATS[name](rows)) == rows


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_file_loads_or_is_refused_by_name(name, tmp_path, tokenizer):
    rng, path, refusals = random.Random(0), tmp_path / name, []
    for _ in range(60):
        content = bytearray(FORMATS[name](ROWS).encode())
        at = rng.randrange(len(content))
        content[at : at + rng.choice([0, 1, 9, 999])] = rng.choices(b'\0\n",[]{}:\xff1', k=2)
        path.write_bytes(content)
        try:
            list(iter_samples(path, tokenizer))
        except ValueError as error:
            refusals.append(str(error))
    assert refusals
    assert all(refusal.startswith(str(path)) for refusal in refusals)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("My data, v2\n,\nprompt,completion\nq,a\n", "above the header, skipped: 1"),
        ("sep=;\nprompt;completion\nq;a\n", "above the header, skipped: 1"),
        ("prompt,completion\nq,a\nPrompt,Completion\n", "Repeats of the header, skipped: 1"),
        (b"prompt,completion,by\nq,a,Ren\xe9\n", "Windows-1252: 1"),
        (' Prompt , COMPLETION\nq, "a"\n', None),
        (",completion,prompt,,\n\n,,,,\n0,a,q,,\n", None),
    ],
)
def test_untidy_tables_match_the_clean_one(content, warning, tmp_path, tokenizer):
    (path := tmp_path / "a.csv").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (row,) = iter_samples(path, tokenizer)
    expected = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n"
    assert tokenizer.decode(row["input_ids"]) == expected
    assert [warning in str(each.message) for each in caught] == ([True] if warning else [])


@pytest.mark.parametrize("name", [name for name in FORMATS if "indented" not in name])
@pytest.mark.parametrize("damaged", [0, 1, 2])
def test_a_damaged_row_is_refused_and_garbles_no_other(name, damaged, tmp_path):
    rows = [{"prompt": "d\xe9j\xe0 \u4e2d\ud55c", "completion": str(number)} for number in range(3)]
    rows[damaged]["prompt"] += "BAD"
    (path := tmp_path / name).write_bytes(FORMATS[name](rows).encode().replace(b"BAD", b"\xe9"))
    found = list(files.file_records(path, Columns(None), Report()))
    with pytest.raises(ValueError, match="broken character"):
        checked(found[damaged])
    del rows[damaged], found[damaged]
    assert list(map(checked, found)) == rows


def test_a_damaged_first_accent_is_named_and_garbles_no_other_row(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b'{"text": "caf\xc3"}\n{"text": "caf\xc3\xa9"}')
    _, good = files.file_records(path, Columns(None), report := Report())
    assert checked(good) == {"text": "caf\xe9"} and report.firsts == {NOT_UTF8: f"{path}, line 1"}


def test_windows_1252_is_read_however_late_its_first_accent_comes(tmp_path):
    rows = [{"text": "a" * 1000}] * 300 + [{"text": "per\xf2 \u201egro\xdf\u201c \xe8 s\xed"}]
    assert read(tmp_path / "a.jsonl", as_jsonl(rows).encode("cp1252")) == rows


def test_commas_in_a_single_column_are_text(tmp_path):
    rows = read(tmp_path / "a.csv", 'text\na, b,\n"c, d"\n')
    assert rows == [{"text": "a, b,"}, {"text": "c, d"}]


GOOD = b'{"text": "a"}\n'
BAD_ROWS = [
    ("a.jsonl", GOOD + b"{oops\n" + GOOD, "line 2: not valid JSON"),
    ("a.jsonl", b'{"text": "cut\n' + GOOD * 2, "line 1: not valid JSON"),
    ("a.jsonl", GOOD + b"[1]\n" + GOOD, "line 2: .*must be an object"),
    ("a.jsonl", GOOD + b'{"text": "a", "text": "b"}\n' + GOOD, "line 2: .*two values"),
    ("a.jsonl", GOOD + b'{"text": "a", "Text": "b"}\n' + GOOD, "line 2: two columns"),
    ("a.jsonl", GOOD + b'{"text": "\\ud83d"}\n' + GOOD, "line 2: .*broken character"),
    ("a.jsonl", b'{"text": "a\xc3\xa9"}\n{"text": "\xe9"}\n' + GOOD, "line 2: .*UTF-8"),
    ("a.csv", "text\na\n\u043f\u0440\u0438\u0432\u0435\nb".encode("cp1251"), "line 3: .*UTF-8"),
    ("a.jsonl", GOOD + b"[" * 100_000 + b"\n" + GOOD, "line 2: .*nested deeper"),
    ("a.json", b'[{"text": "a"},\n\n7, {"text": "b"}]', "line 3, record 2: .*must be an object"),
    ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\ng,h', "line 4: .*2 cells, but this row has 3"),
    ("a.csv", b"prompt,completion\na,b\nc\nd,e", "line 3: .*2 cells, but this row has 1"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_ROWS, ids=range(len(BAD_ROWS)))
def test_a_bad_row_is_named_or_else_skipped_and_counted(
    name, content, message, tmp_path, tokenizer
):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}, {message}"):
        list(iter_samples(path, tokenizer))
    with pytest.warns(UserWarning, match=f"Bad rows skipped: 1 .*{message}"):
        assert len(list(iter_samples(path, tokenizer, skip_bad_rows=True))) == 2


BAD_FILES = [
    ("a.json", b'[{"text": "a"},\n{"text"\n"b"}]', "line 3: not valid JSON"),
    ("a.json", b'[{"text": "a"},\n', "no closing bracket"),
    ("a.json", b"[" * 100_000, "nested deeper"),
    ("a.jsonl", b"\n", "has no records"),
    ("a.jsonl", b'{"q": "a"}', "line 1: the record has no known shape. Its columns are: q"),
    ("a.jsonl.gz", gzip.compress(GOOD * 9)[:-9], "gzip file is damaged"),
    ("a.jsonl", GOOD.decode().encode("utf-16")[:-1], "starts as utf-16"),
    ("a.csv", b'prompt,completion\na,b\nc,"d\ne,f\n', "line 3: a quote is out of place"),
    ("a.csv", b"q,a\n1,2\n", "no header .* starts with 'q,a'"),
    ("a.csv", b"text,text\na,b\n", "line 1: two columns are named 'text'"),
    ("a.csv", b"Text\nprompt,completion\na,b\n", "line 1 and line 2 could both be the header"),
    ("a.txt", b"prompt\tcompletion\na\tb\n", "Rename it to end in .tsv"),
    ("a.txt", GOOD, "Rename it to end in .jsonl"),
    ("a.parquet", GOOD, "not readable as Parquet"),
    ("a.xlsx", b"PK", "Save it as one of"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_is_refused_even_when_skipping(name, content, message, tmp_path, tokenizer):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        list(iter_samples(path, tokenizer, skip_bad_rows=True))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_a_record_over_the_size_limit_is_refused(name, tmp_path):
    content = FORMATS.get(name, as_table)([{"text": "a" * (MAX_CHARACTERS + 100_000)}])
    with pytest.raises(ValueError, match="over the limit of 16,000,000 characters"):
        read(tmp_path / name, content)


def test_an_array_on_one_line_may_be_over_the_size_limit(tmp_path):
    rows = [{"text": str(number) * (MAX_CHARACTERS // 5)} for number in range(6)]
    assert read(tmp_path / "a.json", json.dumps(rows)) == rows


def test_the_nesting_limit_is_as_stated(tmp_path):
    def nested(levels):
        return '{"text": "a", "more": ' + "[" * (levels - 1) + "1" + "]" * (levels - 1) + "}"

    assert read(tmp_path / "a.jsonl", nested(MAX_DEPTH))
    with pytest.raises(ValueError, match="limit of 64 levels"):
        read(tmp_path / "a.jsonl", nested(MAX_DEPTH + 1))


def test_a_text_file_is_one_document_and_a_long_one_is_cut_at_blank_lines(tmp_path, monkeypatch):
    text = "one two\nthree\n\n" * 4
    assert read(tmp_path / "a.txt", text) == [{"text": text}]
    monkeypatch.setattr(files, "DOCUMENT", 20)
    assert read(tmp_path / "a.txt", text) == [{"text": "one two\nthree\n\n" * 2}] * 2
