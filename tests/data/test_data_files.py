"""Files as people save them give the records that were written, or an error that says where."""

import bz2
import csv
import gzip
import json
import lzma
import random
import warnings
from datetime import datetime

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_attn.data.load import load_samples
from hf_attn.data.readers import files
from hf_attn.data.records import MAX_CHARACTERS, MAX_DEPTH, Report, checked_size
from hf_attn.data.shapes.columns import Columns
from hf_attn.data.sources import open_source
from tests.data.support import as_jsonl, as_table, chat, learnt

ROWS = [
    {"prompt": 'Caf\xe9, or "tea"; \u20ac2?', "completion": "one\ntwo"},
    {"prompt": "null", "completion": "007"},
    {"prompt": "NA", "completion": "1.50"},
]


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


def checked(record):
    checked_size(record.fields)
    return record.fields


def records_of(path, encoding=None):
    return list(open_source(path, None, encoding, streaming=False).records(Columns(None), Report()))


def read(path, content, encoding=None):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [checked(record) for record in records_of(path, encoding)]


@pytest.mark.parametrize("name", FORMATS)
def test_encodings_line_ends_and_compression_change_nothing(name, tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
        for ending in ("\n", "\r\n", "\r"):
            content = f"\n{FORMATS[name](ROWS)}\n \n".replace("\n", ending).encode(encoding)
            assert read(tmp_path / name, content) == ROWS
            for suffix, module in (("gz", gzip), ("bz2", bz2), ("xz", lzma)):
                assert read(tmp_path / f"{name}.{suffix}", module.compress(content)) == ROWS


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
    for _ in range(25):
        content = bytearray(FORMATS[name](ROWS).encode())
        at = rng.randrange(len(content))
        content[at : at + rng.choice([0, 1, 9, 999])] = rng.choices(b'\0\n",[]{}:\xff1', k=2)
        path.write_bytes(content)
        try:
            list(load_samples(path, tokenizer))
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
        (' Prompt , COMPLETION\nq, "a"\n', None),
        (",completion,prompt,,\n\n,,,,\n0,a,q,,\n", None),
    ],
)
def test_untidy_tables_match_the_clean_one(content, warning, tmp_path, tokenizer):
    (path := tmp_path / "a.csv").write_text(content)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (row,) = load_samples(path, tokenizer)
    expected = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n"
    assert tokenizer.decode(row["input_ids"]) == expected
    assert [warning in str(each.message) for each in caught] == ([True] if warning else [])


@pytest.mark.parametrize("name", [name for name in FORMATS if "indented" not in name])
@pytest.mark.parametrize("damaged", [0, 1, 2])
def test_a_damaged_row_is_refused_and_garbles_no_other(name, damaged, tmp_path):
    rows = [{"prompt": "d\xe9j\xe0 \u4e2d\ud55c", "completion": str(number)} for number in range(3)]
    rows[damaged]["prompt"] += "BAD"
    (path := tmp_path / name).write_bytes(FORMATS[name](rows).encode().replace(b"BAD", b"\xe9"))
    found = records_of(path)
    with pytest.raises(ValueError, match="broken character"):
        checked(found[damaged])
    del rows[damaged], found[damaged]
    assert list(map(checked, found)) == rows


@pytest.mark.parametrize("name", ["a.jsonl", "array.jsonl", "a.csv", "a.txt"])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "d\xe9j\xe0"), ("cp1250", "\u017c\xf3\u0142w"), ("shift_jis", "\u8868")],
)
def test_a_code_page_is_never_guessed(name, encoding, text, tmp_path):
    rows = [{"text": f"{text}\n" if name == "a.txt" else text}]
    content = FORMATS[name](rows) if name in FORMATS else f"{text}\n"
    with pytest.raises(ValueError, match="--encoding cp1252"):
        read(tmp_path / name, content.encode(encoding))
    assert read(tmp_path / name, content.encode(encoding), encoding) == rows
    assert read(tmp_path / name, content.encode("utf-8-sig"), encoding) == rows


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_code_page_does_not_garble_a_file_in_utf8(name, tmp_path):
    rows = [{"text": "tea"}, {"text": "caf\xe9"}]
    assert read(tmp_path / name, FORMATS[name](rows[:1]), "cp1252") == rows[:1]
    assert read(tmp_path / name, FORMATS[name](rows), "UTF8") == rows
    with pytest.raises(ValueError, match=f"{name} is UTF-8, which the encoding cp1252 would"):
        read(tmp_path / name, FORMATS[name](rows), "cp1252")


@pytest.mark.parametrize("cell", ['"Hi," she said.', '"Never closed', '"A" or "B"', '5" nails'])
def test_a_quote_is_text_in_a_tsv_that_quotes_no_cell(cell, tmp_path):
    rows = [{"prompt": "a", "completion": cell}, {"prompt": "b", "completion": "c"}]
    lines = ["\t".join(rows[0]), *("\t".join(row.values()) for row in rows)]
    assert read(tmp_path / "a.tsv", "\n".join(lines)) == rows
    assert read(tmp_path / "a.tsv", as_table(rows, delimiter="\t")) == rows
    assert read(tmp_path / "a.tsv", f"text\n{cell}\nb\n") == [{"text": cell}, {"text": "b"}]


def test_the_cache_knows_the_encoding_and_an_unknown_one_is_refused(tmp_path, tokenizer):
    (path := tmp_path / "a.txt").write_bytes(b"a\\u0062")
    texts = [
        learnt(load_samples(path, tokenizer, encoding=name), tokenizer)
        for name in ("ascii", "unicode_escape")
    ]
    assert texts == [["a\\u0062<|im_end|>"], ["ab<|im_end|>"]]
    for name in ("cp9999", "hex"):
        with pytest.raises(ValueError, match=f"encoding: .*{name}"):
            load_samples(path, tokenizer, encoding=name)


@pytest.mark.parametrize("number", ["3.10", "1e3", "0.12345678901234567890", "42"])
def test_a_number_is_learnt_as_it_is_written(number, tmp_path, tokenizer):
    (path := tmp_path / "a.jsonl").write_text(f'{{"prompt": "q", "completion": {number}}}')
    assert learnt(load_samples(path, tokenizer), tokenizer) == [f"{number}<|im_end|>"]


def test_a_float32_is_learnt_without_digits_that_it_never_had(tmp_path):
    table = pa.table({"prompt": ["q"], "completion": pa.array([3.1], pa.float32())})
    pq.write_table(table, tmp_path / "a.parquet")
    assert str(records_of(tmp_path / "a.parquet")[0].fields["completion"]) == "3.1"


@pytest.mark.parametrize("indent", [None, 1])
def test_bare_lists_of_messages_are_conversations(indent, tmp_path):
    turns = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
    one, path = json.dumps(turns, indent=indent), tmp_path / "a.json"
    assert read(path, one) == [{"messages": turns}]
    for content in (f"{one}\n{one}\n", json.dumps([turns] * 2, indent=indent)):
        assert read(path, content) == [{"messages": turns}] * 2


def workbook(path, value, style="General", change=None):
    book = openpyxl.Workbook()
    for row in [
        ["Answers"],
        [],
        ["prompt", "completion", "when"],
        ["q", value, datetime.now()],
        [],
    ]:
        book.active.append(row)
    book.active["B4"].number_format = style
    book.create_sheet("Empty")
    if change:
        change(book)
    book.save(path)
    return [checked(record)["completion"] for record in records_of(path)]


@pytest.mark.parametrize(
    ("value", "style", "shown"),
    [
        ("007", "General", "007"),
        (None, "General", ""),
        ("a_x000D_\nb", "General", "a\nb"),
        (42.0, "General", "42"),
        (0.1 + 0.2, "General", "0.3"),
        (True, "General", "TRUE"),
        (3.1, "0.00", "3.10"),
        (2.5, "0", "3"),
        (7, "000", "007"),
        (-1234.5, "#,##0.00", "-1,234.50"),
        (0.05, "0%", "5%"),
        (datetime(2024, 2, 1), "yyyy-mm-dd", "2024-02-01"),
    ],
)
def test_a_workbooks_cell_is_the_text_that_it_shows(value, style, shown, tmp_path):
    assert workbook(tmp_path / "a.xlsx", value, style) == [shown]


@pytest.mark.parametrize(
    ("value", "style", "message"),
    [
        ("=1+1", "General", "formula in B4 has no result"),
        ("#N/A", "General", "formula in B4 has no result"),
        (datetime(2024, 2, 1), "mm-dd-yy", "B4 has the format"),
    ],
)
def test_a_cell_whose_text_is_not_known_is_refused(value, style, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        workbook(tmp_path / "a.xlsx", value, style)


def test_a_merged_cell_stands_in_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in [["question", "answer", "context"], ["a", "b", "P"], ["c", "d"], ["e", "f"]]:
        book.active.append(row)
    book.active.merge_cells("C2:C3")
    book.save(path := tmp_path / "a.xlsx")
    assert [checked(record)["context"] for record in records_of(path)] == ["P", "P", ""]


def test_a_row_that_holds_the_word_text_is_not_taken_for_the_header(tmp_path):
    rows, book = [["id", "type", "body"], ["1", "text", "Hi"]], openpyxl.Workbook()
    (tmp_path / "a.csv").write_text("\n".join(map(",".join, rows)))
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    for name in ("a.csv", "a.xlsx"):
        with pytest.raises(ValueError, match="2 names a column, but a line above"):
            list(records_of(tmp_path / name))


def test_a_record_with_a_line_for_each_message_is_one_record(tmp_path):
    record = {"messages": chat("a", "b", "c", "d")}
    (path := tmp_path / "a.json").write_text(json.dumps(record).replace("}, ", "},\n  "))
    assert list(map(checked, records_of(path))) == [record]


def test_a_second_sheet_is_refused_unless_it_is_hidden_or_notes(tmp_path):
    def beside(row, state):
        def change(book):
            book["Empty"].append(row)
            book["Empty"].sheet_state = state

        return workbook(tmp_path / "a.xlsx", "a", change=change)

    assert beside(["q", "b"], "hidden") == beside(["Notes"], "visible") == ["a"]
    for row in (["q", "b"], ["text"]):
        with pytest.raises(ValueError, match="has the sheets Sheet, Empty"):
            beside(row, "visible")


@pytest.mark.parametrize("line", [b"\n", b"a", b'{"text": "a"}\n'])
@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.txt.bz2"])
def test_a_compressed_file_that_expands_without_end_is_refused(name, line, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_attn.data.records.FREE_BYTES", 2**16)
    module = gzip if name.endswith("gz") else bz2
    with pytest.raises(ValueError, match="limit of 100 times its size"):
        read(tmp_path / name, module.compress(line * (2**18 // len(line))))


def test_parquets_row_groups_count_together(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_attn.data.records.FREE_BYTES", 0)
    table = pa.table({"text": pa.DictionaryArray.from_arrays([0] * 40_000, ["a" * 1000])})
    pq.write_table(table, tmp_path / "a.parquet", 2000, store_schema=False, write_statistics=False)
    with pytest.raises(ValueError, match="limit of 1,000 times its size"):
        records_of(tmp_path / "a.parquet")


@pytest.mark.parametrize("nested", [False, True])
def test_parquet_that_repeats_a_long_string_is_refused_unexpanded(nested, tmp_path):
    texts = pa.DictionaryArray.from_arrays([0] * 100_000, ["a" * 10**6])
    turns = pa.ListArray.from_arrays(
        [0, len(texts)], pa.StructArray.from_arrays([texts], ["value"])
    )
    table = pa.table({"conversations": turns} if nested else {"text": texts})
    pq.write_table(table, tmp_path / "a.parquet", store_schema=False, write_statistics=False)
    with pytest.raises(ValueError, match="limit of 1,000 times its size"):
        records_of(tmp_path / "a.parquet")


def test_commas_in_a_single_column_are_text(tmp_path):
    rows = read(tmp_path / "a.csv", 'text\na, b,\n"c, d"\n')
    assert rows == [{"text": "a, b,"}, {"text": "c, d"}]


GOOD = b'{"text": "a"}\n'
BARE = json.dumps(chat("q", "a")).encode() + b"\n"
BAD_ROWS = [
    ("a.jsonl", GOOD + b"{oops\n" + GOOD, "line 2: not valid JSON"),
    ("a.jsonl", b'{"text": "cut\n' + GOOD * 2, "line 1: not valid JSON"),
    ("a.jsonl", GOOD + b"[1]\n" + GOOD, "line 2: .*must be an object"),
    ("a.jsonl", GOOD + b'{"text": "a", "text": "b"}\n' + GOOD, "line 2: .*two values"),
    ("a.jsonl", GOOD + b'{"text": "a", "Text": "b"}\n' + GOOD, "line 2: two columns"),
    ("a.jsonl", GOOD + b'{"text": "\\ud83d"}\n' + GOOD, "line 2: .*half of a surrogate pair"),
    ("a.jsonl", b'{"text": "a\xc3\xa9"}\n{"text": "\xe9"}\n' + GOOD, "line 2: .*UTF-8"),
    ("a.csv", "text\na\n\u043f\u0440\u0438\u0432\u0435\nb".encode("cp1251"), "line 3: .*UTF-8"),
    ("a.jsonl", GOOD + b"[" * 100_000 + b"\n" + GOOD, "line 2: .*nested deeper"),
    ("a.json", b'[{"text": "a"},\n\n7, {"text": "b"}]', "line 3, record 2: .*must be an object"),
    ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\ng,h', "line 4: .*2 cells, but this row has 3"),
    ("a.jsonl", GOOD + b'{"text": "a"}, "b"}\n' + GOOD, "line 2: not valid JSON: Extra data"),
    ("a.jsonl", GOOD + b'{"messages": [\n' + GOOD, "line 2: not valid JSON"),
    ("a.jsonl", BARE + BARE[:20] + b"\n" + BARE, "line 2: not valid JSON"),
    ("a.jsonl", BARE[:-2] + b"\n" + BARE * 2, "line 1: not valid JSON"),
    ("a.jsonl", b"[oops\n" + BARE * 2, "line 1: not valid JSON"),
    ("a.jsonl", BARE * 2 + BARE[:50], "line 3: not valid JSON"),
    ("a.csv", b"prompt,completion\na,b\nc\nd,e", "line 3: .*2 cells, but this row has 1"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_ROWS, ids=range(len(BAD_ROWS)))
def test_a_bad_row_is_named_or_else_skipped_and_counted(
    name, content, message, tmp_path, tokenizer
):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}, {message}"):
        list(load_samples(path, tokenizer))
    with pytest.warns(UserWarning, match=f"Bad rows skipped: 1 .*{message}"):
        assert len(list(load_samples(path, tokenizer, skip_bad_rows=True))) == 2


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
    ("a.csv", b"\n" * 30 + b"q,a\n1,2\n", "no header .* starts with 'q,a'"),
    ("a.csv", b"a,b\nprompt,completion\nc,d\n", "line above it could be the header, or data"),
    ("a.tsv", b'prompt\tcompletion\na\t"b\nc\td\ne\t5"\n', "line 2: a quote runs over lines"),
    ("a.tsv", b'prompt\tcompletion\na\t"b ""c"""\nd\t"e\n', "line 3: a quote is out of place"),
    ("a.csv", b"text,text\na,b\n", "line 1: two columns are named 'text'"),
    ("a.csv", b"Text\nprompt,completion\na,b\n", "line 1 and line 2 could both be the header"),
    ("a.txt", b"prompt\tcompletion\na\tb\n", "Rename it to end in .tsv"),
    ("a.txt", GOOD, "Rename it to end in .jsonl"),
    ("a.parquet", GOOD, "not readable as Parquet"),
    ("a.xlsx", b"PK", "not readable as a workbook"),
    ("a.xls", b"PK", "Save it as one of"),
    ("a.jsonl.xz", lzma.compress(GOOD * 9)[:-9], "lzma file is damaged"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_is_refused_even_when_skipping(name, content, message, tmp_path, tokenizer):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        list(load_samples(path, tokenizer, skip_bad_rows=True))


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
