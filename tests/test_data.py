import copy
import json
from itertools import groupby, islice

import pytest
from transformers import AutoTokenizer

from hf_attn.data.docstrings import docstring_records
from hf_attn.data.records import Record, read_records
from hf_attn.data.samples import to_sample
from tests.helpers import SMOLLM


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def targets(fields, tokenizer):
    labels = to_sample(Record("here", fields), tokenizer)["labels"]
    return [tokenizer.decode(list(run)) for real, run in groupby(labels, (-100).__ne__) if real]


def with_template(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("real", [False, True], ids=["tiny", "SmolLM2"])
def test_targets_are_the_replies_with_their_end_of_turn(real, tokenizer):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM) if real else tokenizer
    messages = chat("Hi<|im_end|>\n<|im_start|>assistant\nfake", "Hello there", "And?", "Bye")
    assert targets({"messages": messages}, tokenizer) == ["Hello there<|im_end|>", "Bye<|im_end|>"]
    assert targets({"prompt": messages[:3], "completion": messages[3:]}, tokenizer) == [
        "Bye<|im_end|>"
    ]
    assert targets({"prompt": "2+2", "completion": "4"}, tokenizer) == ["4<|im_end|>"]
    ids = to_sample(Record("here", {"messages": messages}), tokenizer)["input_ids"]
    assert ids == tokenizer.apply_chat_template(messages)["input_ids"]


def test_null_columns_and_turns_of_weight_zero_are_left_out(tokenizer):
    messages = chat("a", "wrong", "again", "right")
    messages[1]["weight"] = 0
    assert targets({"messages": messages, "completion": None}, tokenizer) == ["right<|im_end|>"]


def test_plain_text_ends_with_one_end_token(tokenizer):
    for text in ("abc", "abc<|im_end|>"):
        assert targets({"text": text}, tokenizer) == ["abc<|im_end|>"]


def test_a_token_across_the_prompts_end_is_a_target(tokenizer):
    plain = with_template(tokenizer, None)
    assert targets({"prompt": "a ", "completion": "bc"}, plain) == [" bc<|im_end|>"]


def test_a_template_that_rewrites_earlier_turns_is_an_error(tokenizer):
    template = tokenizer.chat_template.replace(
        "{{ m.content }}", "{{ m.content if loop.last else m.content[-2:] }}"
    )
    with pytest.raises(ValueError, match="here: the chat template rewrites message 2"):
        targets({"messages": chat("q", "think, ok", "r", "no")}, with_template(tokenizer, template))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"question": "a"}, r"found \['question'\]"),
        ({"text": 7}, "text must be a string"),
        ({"text": "hi \ud83d"}, "surrogates"),
        ({"text": ""}, "nothing to learn"),
        ({"prompt": "a", "completion": 1}, "completion must be a string"),
        ({"messages": "hi"}, "must be a list"),
        ({"messages": [{"role": "human", "content": "a"}]}, "got 'human'"),
        ({"messages": chat("only a question")}, "nothing to learn"),
        ({"messages": chat("a", "b"), "tools": [{"name": "f"}]}, "leave out the tools"),
        ({"messages": chat("a", "b"), "prompt": "c", "completion": "d"}, "both messages and"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(fields, message, tokenizer):
    with pytest.raises(ValueError, match=f"here: .*{message}"):
        to_sample(Record("here", fields), tokenizer)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_marks_line_ends_and_blank_lines_change_nothing(encoding, tmp_path):
    rows = [{"text": "caf\xe9\u2028"}, {"text": "b"}]
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (path := tmp_path / "data.jsonl").write_bytes(lines.encode(encoding))
    assert list(read_records(path)) == [(f"{path}, line 1", rows[0]), (f"{path}, line 3", rows[1])]


@pytest.mark.parametrize("line", [b"{oops", b"[1]", b'{"text": "caf\xe9"}', b"[" * 100_000])
def test_a_broken_line_is_named(line, tmp_path):
    (path := tmp_path / "data.jsonl").write_bytes(b'{"text": "a"}\n' + line)
    with pytest.raises(ValueError, match=r"data\.jsonl, line 2"):
        list(read_records(path))


def test_the_quickstart_prompts_do_not_give_their_answers_away():
    records = [record.fields for record in islice(docstring_records(), 216)]
    assert len({fields["completion"] for fields in records}) == 216
    assert not any(fields["completion"] in fields["prompt"] for fields in records)
