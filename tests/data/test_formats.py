"""Other tools' formats give the samples of the plain one, and their switches are followed."""

import json
import random
from contextlib import nullcontext
from itertools import accumulate

import datasets
import pytest

from hf_attn import PackingCollator
from hf_attn.data.load import iter_samples, load_pairs, load_samples
from hf_attn.data.messages import switch_of, to_messages
from tests.data.test_data_targets import CHATML, QWEN3, chat, runs, styled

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
    plain, other = iter_samples(jsonl(OPENAI, CONVERSATIONS[name]), tokenizer)
    assert tokenizer.decode(other["input_ids"]) == tokenizer.apply_chat_template(
        OPENAI["messages"], OPENAI["tools"], tokenize=False
    )
    assert other["labels"] == plain["labels"]
    assert runs(other["labels"], tokenizer)[1] == "hm|a<|im_end|>"


def test_a_turn_of_geminis_needs_no_role(jsonl, tokenizer):
    turns = CONVERSATIONS["Gemini"]["contents"]
    bare = [each if each["role"] == "model" else {"parts": each["parts"]} for each in turns]
    path = jsonl({"contents": turns}, {"contents": bare})
    first, second = iter_samples(path, styled(tokenizer, TELLTALE))
    assert first | {"where": ""} == second | {"where": ""}


def test_parts_are_read_from_arrow_which_gives_each_the_keys_of_all(tokenizer):
    tokenizer, rows = styled(tokenizer, TELLTALE), [CONVERSATIONS["Gemini"]]
    (row,) = iter_samples(datasets.Dataset.from_list(rows), tokenizer)
    expected = tokenizer.apply_chat_template(OPENAI["messages"], OPENAI["tools"])
    assert row["input_ids"] == expected["input_ids"]


@pytest.mark.parametrize(
    "record",
    [
        {"conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
        {"query": "c", "response": "d", "history": [["a", "b"]]},
    ],
)
def test_ms_swifts_short_forms_load(record, jsonl, tokenizer):
    (row,) = iter_samples(jsonl(record), tokenizer)
    assert row["input_ids"] == tokenizer.apply_chat_template(chat(*"abcd"))["input_ids"]


@pytest.mark.parametrize("part", [{"image": {"format": "png"}}, {"inlineData": {}}, "text", None])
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
    with pytest.warns(UserWarning, match="common start is the prompt: 1"):
        (row,) = load_pairs(path, tokenizer)
    assert runs(row["chosen_labels"], tokenizer) == [" grey.<|im_end|>"]
    base = styled(tokenizer, None)
    (row,) = load_pairs(jsonl({"chosen": f"{TRANSCRIPT}yes", "rejected": f"{TRANSCRIPT}yet"}), base)
    assert runs(row["rejected_labels"], base) == [" yet<|im_end|>"]


def test_transcripts_that_differ_early_are_named(jsonl, tokenizer):
    pair = {"chosen": f"{TRANSCRIPT}yes", "rejected": f"{TRANSCRIPT}no".replace(" b", " x")}
    with pytest.warns(UserWarning, match="differ before the last reply"):
        load_pairs(jsonl(pair), tokenizer)


def with_first_reply(**keys):
    messages = chat("a", "wrong", "again", "right")
    messages[1] |= keys
    return {"messages": messages}


@pytest.mark.parametrize("key", ["loss", "train", "Training", "weight", "loss_weight", "masked"])
def test_a_reply_is_learnt_as_its_switch_says(key, jsonl, tokenizer):
    values = [False, 0, 0.0, "false", "0", True, 1, 1.0, "True", "1"]
    rows = iter_samples(jsonl(*(with_first_reply(**{key: value}) for value in values)), tokenizer)
    learnt = ["wrong<|im_end|>" in runs(row["labels"], tokenizer) for row in rows]
    assert learnt == [key == "masked"] * 5 + [key != "masked"] * 5
    with pytest.raises(ValueError, match=f"message 2 of messages has the {key.lower()} 0.5"):
        load_samples(jsonl(with_first_reply(**{key: 0.5})), tokenizer)


@pytest.mark.parametrize(
    ("record", "options", "warning"),
    [
        (with_first_reply(train_detail=[{"train": False}]), {}, "key 'train_detail' is not used"),
        (with_first_reply(content=[{"text": "x", "loss": False}]), {}, "key 'content.loss'"),
        (with_first_reply(loss=False), {"train_on": "all"}, "switched off, but learnt"),
        ({"messages": [chat("a")[0] | {"train": True}, *YES[1:]]}, {}, "switched on, but"),
        ({"messages": YES, "label": True}, {}, "column 'label' is not used"),
        ({"messages": YES, "sample_weight": 0}, {}, "column 'sample_weight' is not used"),
        ({"messages": YES, "rejected_response": "no"}, {}, "column 'rejected_response'"),
        ({"messages": YES, "roles_to_train": ["user"]}, {}, "column 'roles_to_train'"),
        ({"messages": YES, "desirable": False}, {}, "column 'desirable'"),
        ({"input_ids": [5, 6, 7, 8], "input_pos": [0, 1, 0, 1]}, {}, "column 'input_pos'"),
        ({"text": "a b", "label": False}, {}, "column 'label' is not used"),
        ({"messages": YES}, {"chat_template_kwargs": {"think": 1}}, "'think' in chat_template_kw"),
    ],
)
def test_what_is_not_followed_is_named(record, options, warning, jsonl, tokenizer):
    with pytest.warns(UserWarning, match=warning):
        load_samples(jsonl(record), tokenizer, **options)


@pytest.mark.parametrize("verdict", [{"label": False}, {"Label": "FALSE"}, {"kto_tag": False}])
def test_an_undesirable_answer_is_refused_unless_its_verdict_is_kept(verdict, jsonl, tokenizer):
    path = jsonl({"prompt": "a", "completion": "Go away.", **verdict})
    with pytest.raises(ValueError, match=r"line 1: (label|kto_tag) is false"):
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
    (row,) = iter_samples(jsonl({"messages": [*chat("q"), reply]}), tokenizer)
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
        rows = list(iter_samples(jsonl(record), tokenizer, keep_columns=["k"]))
        batch = PackingCollator()(rows)
        assert batch["seq_info"].lengths == tuple(lengths)
        assert batch["input_ids"][0].tolist() == ids == [x for row in rows for x in row["k"]]


def test_lengths_that_do_not_add_up_are_refused(jsonl, tokenizer):
    with pytest.raises(ValueError, match=r"line 1: seq_lengths is \[2, 2\].* 3 tokens"):
        load_samples(jsonl({"input_ids": [5, 6, 7], "seq_lengths": [2, 2]}), tokenizer)


@pytest.mark.parametrize(
    ("names", "read"),
    [
        ("data test", "data"),
        ("a b dev-1 my_evaluation", "a b"),
        ("training_set testing_set", "training_set"),
        ("chats chatsTest", "chats"),
        ("latest contest", "contest latest"),
        ("test-0 test-1", "test-0 test-1"),
    ],
)
def test_a_folders_held_out_files_are_not_read_beside_others(names, read, jsonl, tokenizer):
    unread = set(names.split()) - set(read.split())
    for name in names.split():
        folder = jsonl({"text": name}, name=f"{name}.jsonl").parent
    with pytest.warns(UserWarning, match="not read") if unread else nullcontext():
        texts = tokenizer.decode(load_samples(folder, tokenizer)[:]["input_ids"])
    assert texts == [f"{name}<|im_end|>" for name in read.split()]


def test_held_out_files_are_never_read_together_unasked(jsonl, tmp_path, tokenizer):
    for name in ("test", "validation"):
        jsonl({"text": name}, name=f"{name}.jsonl")
    with pytest.raises(ValueError, match="Set split to one of: test, validation"):
        load_samples(tmp_path, tokenizer)
    with pytest.warns(UserWarning, match="named as held-out data.*validation.jsonl"):
        load_samples(tmp_path / "v*.jsonl", tokenizer)


def test_a_call_is_learnt_though_the_text_before_it_is_switched_off():
    calls = [{"role": "tool_call", "content": json.dumps(call)} for call in (F, G)]
    text, called = to_messages([turn("assistant") | {"content": "so", "loss": False}, *calls], "m")
    assert switch_of(text) is False and "tool_calls" not in text
    assert switch_of(called) is None and len(called["tool_calls"]) == 2
