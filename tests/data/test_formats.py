"""Other tools' formats give the samples of the plain one, and their switches are followed."""

import json
import random
from itertools import accumulate

import datasets
import pyarrow as pa
import pytest

from hf_attn import PackingCollator
from hf_attn.data.load import load_pairs, load_samples
from hf_attn.data.shapes.columns import switch_of
from hf_attn.data.shapes.messages import to_messages
from tests.data.support import (
    CHATML,
    QWEN3,
    as_table,
    byte_tokenizer,
    chat,
    ids,
    learnt,
    runs,
    styled,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
# It shows every key that a format may get wrong, so equal texts mean equal conversations.
TELLTALE = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.name }}"
    "{{ m.reasoning_content }}|{{ m.content }}{% for c in m.tool_calls %}"
    "<call>{{ c.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}}
F, G = {"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {"x": 2}}
DECLARED = [{"name": name, "parameters": SCHEMA} for name in "fg"]
OPENAI = {
    "messages": [
        {"role": "system", "content": "s"},
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": "so", "tool_calls": [{"function": F}, {"function": G}]},
        {"role": "tool", "name": "g", "content": '{"y": 4}'},
        {"role": "tool", "name": "f", "content": '{"y": 3}'},
        {"role": "assistant", "content": "a", "reasoning_content": "hm"},
    ],
    "tools": [{"type": "function", "function": tool} for tool in DECLARED],
}
IN_ORDER = [OPENAI["messages"][n] for n in (0, 1, 2, 4, 3, 5)]  # each result in its call's place


def turn(role, *parts, key="content"):
    return {"role": role, key: list(parts)}


def typed(kind, value):
    return {"type": kind, "value": value}


def gemini(system, declarations, call, response):
    return {
        system: {"parts": [{"text": "s"}]},
        "tools": [{declarations: DECLARED}],
        "contents": [
            turn(role, *parts, key="parts")
            for role, *parts in [
                ("user", {"text": "q"}),
                (
                    "model",
                    {"text": "so"},
                    {call: {"name": "f", "args": {"x": 1}}},
                    {call: {"name": "g", "args": {"x": 2}}},
                ),
                (
                    "user",
                    {response: {"name": "g", "response": {"y": 4}}},
                    {response: {"name": "f", "response": {"y": 3}}},
                ),
                ("model", {"text": "hm", "thought": True}, {"text": "a"}),
            ]
        ],
    }


CONVERSATIONS = {
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "s"}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": x, "inputSchema": {"json": SCHEMA}}} for x in "fg"]
        },
        "messages": [
            turn("user", {"text": "q"}),
            turn(
                "assistant",
                {"text": "so"},
                {"toolUse": {"toolUseId": "1", "name": "f", "input": {"x": 1}}},
                {"toolUse": {"toolUseId": "2", "name": "g", "input": {"x": 2}}},
            ),
            turn(
                "user",
                {"toolResult": {"toolUseId": "2", "content": [{"json": {"y": 4}}]}},
                {"toolResult": {"toolUseId": "1", "content": [{"text": '{"y": 3}'}]}},
            ),
            turn(
                "assistant", {"reasoningContent": {"reasoningText": {"text": "hm"}}}, {"text": "a"}
            ),
        ],
    },
    "Anthropic": {
        "system": "s",
        "tools": [{"name": name, "input_schema": SCHEMA} for name in "fg"],
        "messages": [
            {"role": "user", "content": "q"},
            turn(
                "assistant",
                {"type": "text", "text": "so"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}},
                {"type": "tool_use", "id": "2", "name": "g", "input": {"x": 2}},
            ),
            turn(
                "user",
                {"type": "tool_result", "tool_use_id": "2", "content": '{"y": 4}'},
                {"type": "tool_result", "tool_use_id": "1", "content": '{"y": 3}'},
            ),
            turn(
                "assistant", {"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}
            ),
        ],
    },
    "Gemini": gemini(
        "systemInstruction", "functionDeclarations", "functionCall", "functionResponse"
    ),
    "Gemini in snake case": gemini(
        "system_instruction", "function_declarations", "function_call", "function_response"
    ),
    "LLaMA-Factory": {
        "tools": json.dumps(DECLARED),
        "messages": [
            turn("system", typed("text", "s")) | {"loss_weight": 0.0},
            turn("user", typed("text", "q")) | {"loss_weight": 0.0},
            turn(
                "assistant",
                typed("text", "so"),
                *(typed("tool_call", json.dumps(x)) for x in (F, G)),
            ),
            turn("tool", typed("text", '{"y": 4}')) | {"name": "g"},
            turn("tool", typed("text", '{"y": 3}')) | {"name": "f"},
            turn("assistant", typed("reasoning", "hm"), typed("text", "a")) | {"loss_weight": 1.0},
        ],
    },
    "Responses": {
        "instructions": "s",
        "tools": [{"type": "function", **tool} for tool in DECLARED],
        "input": [turn("user", {"type": "input_text", "text": "q"})],
        "output": [
            turn("assistant", {"type": "output_text", "text": "so", "annotations": []}),
            *({"type": "function_call", "id": "x", "call_id": x["name"], **x} for x in (F, G)),
            {"type": "function_call_output", "call_id": "g", "output": '{"y": 4}'},
            {"type": "function_call_output", "call_id": "f", "output": '{"y": 3}'},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
            {"type": "message", "role": "assistant", "content": "a", "status": "completed"},
        ],
    },
    "ms-swift": {
        "tools": json.dumps(OPENAI["tools"]),
        "messages": [
            *OPENAI["messages"][:2],
            {"role": "assistant", "content": "so"},
            *({"role": "tool_call", "content": json.dumps(call)} for call in (F, G)),
            *(result | {"role": "tool_response"} for result in OPENAI["messages"][3:5]),
            OPENAI["messages"][5],
        ],
    },
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_another_tools_conversation_equals_the_plain_one(name, jsonl, tokenizer):
    tokenizer = styled(tokenizer, TELLTALE)
    plain, other = load_samples(jsonl(OPENAI, CONVERSATIONS[name]), tokenizer)
    assert (
        other["input_ids"] == tokenizer.apply_chat_template(IN_ORDER, OPENAI["tools"])["input_ids"]
    )
    assert other["labels"] == plain["labels"]
    assert runs(other["labels"], tokenizer)[1] == "hm|a<|im_end|>"


def test_a_turn_of_geminis_needs_no_role(jsonl, tokenizer):
    turns = CONVERSATIONS["Gemini"]["contents"]
    bare = [each if each["role"] == "model" else {"parts": each["parts"]} for each in turns]
    path = jsonl({"contents": turns}, {"contents": bare})
    first, second = load_samples(path, styled(tokenizer, TELLTALE))
    assert first | {"where": ""} == second | {"where": ""}


def test_parts_are_read_from_arrow_which_gives_each_the_keys_of_all(tokenizer):
    tokenizer, rows = styled(tokenizer, TELLTALE), [CONVERSATIONS["Gemini"]]
    (row,) = load_samples(datasets.Dataset.from_list(rows), tokenizer)
    expected = tokenizer.apply_chat_template(IN_ORDER, OPENAI["tools"])
    assert row["input_ids"] == expected["input_ids"]


@pytest.mark.parametrize(
    "record",
    [
        {"conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
        {"query": "c", "response": "d", "history": [["a", "b"]]},
    ],
)
def test_ms_swifts_short_forms_load(record, jsonl, tokenizer):
    (row,) = load_samples(jsonl(record), tokenizer)
    assert row["input_ids"] == tokenizer.apply_chat_template(chat(*"abcd"))["input_ids"]


@pytest.mark.parametrize("part", [{"video": {"format": "mp4"}}, {"fileData": {}}, "text", None])
def test_a_part_that_is_not_text_is_refused(part, jsonl, tokenizer):
    with pytest.raises(ValueError, match="line 1: the content of message 1 of messages must be"):
        load_samples(jsonl({"messages": chat([{"text": "a"}, part], "b")}), tokenizer)


YES, NO = chat("a", "b", "c", "yes"), chat("a", "b", "c", "no")
TRANSCRIPT = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: "


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": f"{TRANSCRIPT}yes", "rejected": f"{TRANSCRIPT}no"},
        {"chosen": f"{TRANSCRIPT}yes".strip(), "rejected": f"{TRANSCRIPT}no".strip()},
        {
            "input": {"messages": YES[:3]},
            "preferred_output": YES[3:],
            "non_preferred_output": NO[3:],
        },
        {"messages": YES, "rejected_response": "no"},
        {"conversation": YES, "rejected_response": "no"},
        {"messages": YES, "rejected_messages": NO},
        {"query": "c", "history": [["a", "b"]], "response": "yes", "rejected_response": "no"},
        {"chosen_messages": YES, "rejected_messages": json.dumps(NO)},
    ],
)
def test_another_tools_pair_equals_the_plain_one(record, jsonl, tokenizer):
    plain, other = load_pairs(jsonl({"chosen": YES, "rejected": NO}, record), tokenizer)
    assert other | {"where": ""} == plain | {"where": ""}
    assert runs(other["rejected_labels"], tokenizer) == ["no<|im_end|>\n"]


def test_two_texts_common_start_is_their_prompt(jsonl, tokenizer):
    path = jsonl({"chosen": "The sky is grey.", "rejected": "The sky is green."})
    with pytest.raises(ValueError, match=r"has no prompt.*--columns prompt=$"):
        load_pairs(path, tokenizer)
    (row,) = load_pairs(path, tokenizer, columns={"prompt": None})
    assert runs(row["chosen_labels"], tokenizer) == [" grey.<|im_end|>"]
    base = styled(tokenizer, None)
    (row,) = load_pairs(jsonl({"chosen": f"{TRANSCRIPT}yes", "rejected": f"{TRANSCRIPT}yet"}), base)
    assert runs(row["rejected_labels"], base) == [" yet<|im_end|>"]


EARLY = chat("a", "x", "c", "no")


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": YES, "rejected": EARLY},
        {"chosen": YES + chat("e"), "rejected": EARLY + chat("e")},
        {"prompt": YES[:1], "chosen": YES[1:], "rejected": EARLY[1:]},
        {"chosen": f"{TRANSCRIPT}yes", "rejected": f"{TRANSCRIPT}no".replace(" b", " x")},
    ],
)
def test_two_conversations_are_compared_from_where_they_part(record, jsonl, tokenizer):
    (row,) = load_pairs(jsonl(record), tokenizer)
    assert runs(row["chosen_labels"], tokenizer) == ["b<|im_end|>", "yes<|im_end|>\n"]
    assert runs(row["rejected_labels"], tokenizer) == ["x<|im_end|>", "no<|im_end|>\n"]


def test_two_conversations_that_part_at_a_question_are_refused(jsonl, tokenizer):
    with pytest.raises(ValueError, match="part at message 3, which is no reply"):
        load_pairs(jsonl({"chosen": YES, "rejected": chat("a", "b", "x", "no")}), tokenizer)


def test_a_pair_is_compared_with_its_reasoning(jsonl):
    tokenizer = byte_tokenizer("deepseek_r1_distill", "<\uff5cend\u2581of\u2581sentence\uff5c>")
    sides = {side: f"<think>\n{side}\n</think>\n\nNo." for side in ("chosen", "rejected")}
    (row,) = load_pairs(jsonl({"prompt": "q", **sides}), tokenizer)
    for side in sides:
        assert runs(row[f"{side}_labels"], tokenizer)[0].startswith(f"{side}\n</think>\n\nNo.")


def test_messages_in_a_cell_are_messages_and_other_json_is_text(tmp_path, tokenizer):
    def load(prompt, completion):
        (tmp_path / "a.csv").write_text(as_table([{"prompt": prompt, "completion": completion}]))
        return load_samples(tmp_path / "a.csv", tokenizer)

    expected = [tokenizer.apply_chat_template(YES)["input_ids"]]
    for completion in (json.dumps(YES[3:]), json.dumps(YES[3]), json.dumps(YES), "yes"):
        assert ids(load(json.dumps(YES[:3]), completion)) == expected
    for answer in ('[{"from": "A", "value": 1}]', '{"role": "user", "name": "B"}'):
        assert learnt(load("q", answer), tokenizer) == [f"{answer}<|im_end|>"]
    for cells in [(repr(YES[:3]), "yes"), (json.dumps(YES), "a summary"), ("q", json.dumps(YES))]:
        with pytest.raises(ValueError, match=r"messages|prompt is not part"):
            load(*cells)


def calling(declared, arguments, required=()):
    schema = {"properties": dict.fromkeys(declared, SCHEMA), "required": list(required)}
    reply = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}
    return {"messages": [*chat("q"), reply], "tools": [{"name": "f", "parameters": schema}]}


@pytest.mark.parametrize("exported", [False, True], ids=["Arrow", "exported to JSON"])
def test_the_nulls_that_arrow_fills_in_go_and_required_ones_stay(exported, jsonl, tokenizer):
    records = [calling("x", {"x": None}, "x"), calling("y", {"y": 1}), calling("xy", {"x": 2})]
    tokenizer, table = styled(tokenizer, TELLTALE), pa.Table.from_pylist(records)
    expected = ids(load_samples(jsonl(*records), tokenizer))
    assert '{"x": null}' in tokenizer.decode(expected[0])
    source = jsonl(*table.to_pylist()) if exported else datasets.Dataset(table)
    assert ids(load_samples(source, tokenizer)) == expected


def test_what_arrow_stores_as_json_is_read_as_it_was_written(jsonl, tmp_path, tokenizer):
    record, tokenizer = calling("x", {"x": None}), styled(tokenizer, TELLTALE)
    expected = ids(load_samples(jsonl(record), tokenizer))
    call = {"name": datasets.Value("string"), "arguments": datasets.Json()}
    turn = {"role": datasets.Value("string"), "content": datasets.Json(), "tool_calls": [call]}
    features = datasets.Features(messages=[turn], tools=[datasets.Json()])
    data = datasets.Dataset.from_list([record], features)
    data.to_parquet(tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", data):
        assert ids(load_samples(source, tokenizer)) == expected


def test_a_result_is_not_given_to_a_call_that_has_none(jsonl, tokenizer):
    messages = [OPENAI["messages"][n] for n in (1, 2, 3, 5)]
    with pytest.raises(ValueError, match="the call of f has no result"):
        load_samples(jsonl({"messages": messages}), styled(tokenizer, TELLTALE))


def with_first_reply(**keys):
    messages = chat("a", "wrong", "again", "right")
    messages[1] |= keys
    return {"messages": messages}


@pytest.mark.parametrize("key", ["loss", "train", "Training", "weight", "loss_weight", "masked"])
def test_a_reply_is_learnt_as_its_switch_says(key, jsonl, tokenizer):
    values = [False, 0, 0.0, "false", "0", True, 1, 1.0, "True", "1"]
    rows = load_samples(jsonl(*(with_first_reply(**{key: value}) for value in values)), tokenizer)
    learnt = ["wrong<|im_end|>" in runs(row["labels"], tokenizer) for row in rows]
    assert learnt == [key == "masked"] * 5 + [key != "masked"] * 5
    with pytest.raises(ValueError, match=f"message 2 of messages has the {key.lower()} 0.5"):
        load_samples(jsonl(with_first_reply(**{key: 0.5})), tokenizer)


QUESTION = {"question": "Which?", "answer": "B"}


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (with_first_reply(train_detail=[{"train": False}]), "train_detail"),
        (with_first_reply(images=["a.png"]), "images"),
        ({"messages": YES, "images": ["a.png"]}, "images"),
        ({"messages": YES, "roles_to_train": ["user"]}, "roles_to_train"),
        ({"messages": YES, "weight": 0.5}, "weight"),
        ({"messages": YES, "reward": -1}, "reward"),
        ({"messages": YES, "context": "Unseen."}, "context"),
        (QUESTION | {"choices": [1, 2]}, "choices"),
        (QUESTION | {"passage": "Unseen."}, "passage"),
        (QUESTION | {"instruction": "Unseen."}, "instruction"),
        (QUESTION | {"solution": "Unseen."}, "solution"),
        ({"text": "Which?", "answer": "B"}, "answer"),
        ({"input_ids": [5, 6, 7, 8], "input_pos": [0, 1, 0, 1]}, "input_pos"),
    ],
)
def test_what_would_be_lost_is_refused_until_it_is_left_out(record, name, jsonl, tokenizer):
    with pytest.raises(ValueError, match=f"line 1: {name} .*--columns {name}=$"):
        load_samples(jsonl(record), tokenizer)
    assert len(load_samples(jsonl(record), tokenizer, columns={name: None})) == 1


@pytest.mark.parametrize(
    "more",
    [
        {"id": 1, "source": "web", "score": 0, "label": "maths", "weight": 1, "images": []},
        {"label": True, "reward": 0.5, "loss": 0.7, "text": "Which? B"},
        {"choices": ["Which", "B"], "prompt": "Which?"},  # The sample has them already.
    ],
)
def test_metadata_changes_nothing(more, jsonl, tokenizer):
    plain, other = ids(load_samples(jsonl(QUESTION, QUESTION | more), tokenizer))
    assert other == plain


def test_a_mapped_column_follows_the_question(jsonl, tokenizer):
    path = jsonl(QUESTION | {"passage": "P", "choices": ["A", "B"]})
    rows = load_samples(path, tokenizer, columns={"input": "passage", "context": "choices"})
    assert ids(rows) == [
        tokenizer.apply_chat_template(chat("Which?\n\nP\n\nA\nB", "B"))["input_ids"]
    ]


@pytest.mark.parametrize("off", [{"weight": 0}, {"Train": "FALSE"}, {"skip": True}])
def test_a_record_that_is_switched_off_is_skipped_and_counted(off, jsonl, tokenizer):
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    for load, record in [
        (load_samples, QUESTION),
        (load_samples, {"text": "a"}),
        (load_pairs, pair),
    ]:
        with pytest.warns(UserWarning, match="switched off, skipped: 1"):
            (row,) = load(jsonl(record | off, record), tokenizer)
        assert row["where"].endswith("line 2")


def test_a_reply_that_is_switched_off_is_not_learnt_with_everything_else(jsonl, tokenizer):
    rows = load_samples(jsonl(with_first_reply(loss=False)), tokenizer, train_on="all")
    whole = tokenizer.decode(rows[0]["input_ids"])
    assert learnt(rows, tokenizer) == whole.split("wrong<|im_end|>")


@pytest.mark.parametrize(
    ("message", "train_on", "cause"),
    [
        ({"content": "a", "train": True}, "assistant", "switched on, but is no reply"),
        ({"content": "a", "train": False}, "all", "switched off, but"),
        ({"content": [{"text": "a", "loss": False}]}, "assistant", "part that is switched off"),
    ],
)
def test_a_switch_that_cannot_be_followed_is_refused(message, train_on, cause, jsonl, tokenizer):
    path = jsonl({"messages": [{"role": "user", **message}, *YES[1:]]})
    with pytest.raises(ValueError, match=cause):
        load_samples(path, tokenizer, train_on=train_on)


def test_a_variable_that_the_template_lacks_is_named(jsonl, tokenizer):
    with pytest.warns(UserWarning, match="'think' in chat_template_kwargs"):
        load_samples(jsonl(QUESTION), tokenizer, chat_template_kwargs={"think": 1})
    with pytest.raises(ValueError, match="leaves out the persona in chat_template_kwargs"):
        load_samples(
            jsonl(QUESTION | {"chat_template_kwargs": {"persona": "A pirate."}}), tokenizer
        )


@pytest.mark.parametrize("verdict", [{"label": False}, {"Label": "0"}, {"kto_tag": False}])
def test_an_undesirable_answer_is_refused_unless_its_verdict_is_kept(verdict, jsonl, tokenizer):
    path = jsonl({"prompt": "a", "completion": "Go away.", **verdict})
    with pytest.raises(ValueError, match=r"line 1: (label|kto_tag) is (false|0)"):
        load_samples(path, tokenizer)
    assert len(load_samples(path, tokenizer, keep_columns=list(verdict))) == 1


def test_a_rows_template_variables_go_before_the_files(jsonl, tokenizer):
    tokenizer = styled(tokenizer, "{{ mood }} {{ tone }}" + CHATML)
    own = [None, {"tone": "c"}, '{"mood": "d"}']
    path = jsonl(*({"messages": YES, "chat_template_kwargs": each} for each in own))
    for given, starts in [
        (None, [" ", " c", "d "]),
        ({"mood": "a", "tone": "b"}, ["a b", "a c", "d b"]),
    ]:
        texts = tokenizer.decode(
            load_samples(path, tokenizer, chat_template_kwargs=given)[:]["input_ids"]
        )
        assert [text.partition("<")[0] for text in texts] == starts
    with pytest.raises(ValueError, match="line 1: chat_template_kwargs cannot set 'tokenize'"):
        load_samples(jsonl({"messages": YES, "chat_template_kwargs": {"tokenize": 1}}), tokenizer)


@pytest.mark.parametrize("shown", ["arguments | tojson", "arguments", "arguments + ''"])
@pytest.mark.parametrize("saved", [{"x": "y"}, '{"x":"y"}', json.dumps('{"x": "y"}')])
def test_arguments_are_json_encoded_once(shown, saved, jsonl, tokenizer):
    tokenizer = styled(tokenizer, QWEN3.replace("arguments | tojson", shown))
    reply = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": saved}}]}
    (row,) = load_samples(jsonl({"messages": [*chat("q"), reply]}), tokenizer)
    assert tokenizer.decode(row["input_ids"]).endswith('<call>f{"x": "y"}</call><|im_end|>\n')


def numbered(lengths):
    return [number for number, length in enumerate(lengths, start=1) for _ in range(length)]


BOUNDARIES = {
    "seq_lengths": lambda lengths, left, right: lengths,
    "seq_lens": lambda lengths, left, right: json.dumps([left, *lengths, right]),
    "cu_seqlens": lambda lengths, left, right: [0, *accumulate(lengths)],
    "seq_start_id": lambda lengths, left, right: [0, *accumulate([left, *lengths])][:-1],
    "position_ids": lambda lengths, left, right: (
        [1] * left + [place for length in lengths for place in range(length)] + [0] * right
    ),
    "attention_mask": lambda lengths, left, right: [0] * left + numbered(lengths) + [0] * right,
    "segment_ids": lambda lengths, left, right: [0] * left + numbered(lengths) + [0] * right,
}


@pytest.mark.parametrize("form", BOUNDARIES)
def test_a_packed_row_keeps_its_boundaries(form, jsonl, tokenizer):
    rng = random.Random(0)
    for _ in range(20):
        lengths = [rng.randint(2, 5) for _ in range(rng.randint(1, 4))]
        left, right, ids = rng.randint(0, 2), rng.randint(0, 2), list(range(5, 5 + sum(lengths)))
        padded = [0] * left + ids + [0] * right
        record = {"input_ids": padded, "attention_mask": [int(x > 0) for x in padded], "k": padded}
        record[form] = BOUNDARIES[form](lengths, left, right)
        rows = list(load_samples(jsonl(record), tokenizer, keep_columns=["k"]))
        batch = PackingCollator()(rows)
        assert batch["seq_info"].lengths == tuple(lengths)
        assert batch["input_ids"][0].tolist() == ids == [x for row in rows for x in row["k"]]


def test_lengths_that_do_not_add_up_are_refused(jsonl, tokenizer):
    with pytest.raises(ValueError, match=r"line 1: seq_lengths .* 3 tokens"):
        load_samples(jsonl({"input_ids": [5, 6, 7], "seq_lengths": [2, 2]}), tokenizer)


@pytest.mark.parametrize("positions", [[0, 1, 7], [5, 6, 7]])
def test_positions_that_a_row_would_lose_are_refused(positions, jsonl, tokenizer):
    with pytest.raises(ValueError, match="line 1: position_ids"):
        load_samples(jsonl({"input_ids": [5, 6, 7], "position_ids": positions}), tokenizer)


def test_a_call_is_learnt_though_the_text_before_it_is_switched_off():
    calls = [{"role": "tool_call", "content": json.dumps(call)} for call in (F, G)]
    text, called = to_messages([turn("assistant") | {"content": "so", "loss": False}, *calls], "m")
    assert switch_of(text) is False and "tool_calls" not in text
    assert switch_of(called) is None and len(called["tool_calls"]) == 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (QUESTION | {"context": "P", "choices": ["X"]}, "--columns input=choices"),
        (QUESTION | {"response": "Worked out."}, "--columns answer=response"),
        ({"messages": chat("a", "b", "c"), "response": "Four."}, "response is not part"),
        ({"messages": chat("a", "b"), "reasoning_content": "Hm."}, "reasoning_content is not part"),
        ({"messages": [chat("a")[0], chat("a", "b")[1] | {"label": 0}]}, "label is 0"),
    ],
)
def test_nothing_beside_a_sample_vanishes_or_is_mapped_over(record, message, jsonl, tokenizer):
    with pytest.raises(ValueError, match=message):
        load_samples(jsonl(record), tokenizer)


def test_a_text_that_ends_with_the_end_token_and_a_line_break_ends_once(jsonl, tokenizer):
    rows = load_samples(jsonl({"text": "Hi.<|im_end|>\n"}), tokenizer)
    assert learnt(rows, tokenizer) == ["Hi.<|im_end|>"]


def test_a_tool_may_return_an_empty_list():
    assert to_messages([{"role": "tool", "content": []}], "messages")[0]["content"] == "[]"
