"""Which tokens are targets, under the common styles of chat template."""

import copy
import random
from itertools import groupby

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from hf_attn import PackingCollator
from hf_attn.data.load import iter_samples
from tests.data.test_data_files import write_jsonl
from tests.helpers import SMOLLM

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# What the assistant writes is between GO and STOP. They become nothing for the code under test, and
# generation marks for the oracle, which is transformers' own assistant mask.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}GO{{ m.content }}<|im_end|>STOP"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|/head|>\n\n"
    "{% if m.role == 'assistant' %}GO{{ m.content | trim }}<|eot_id|>STOP"
    "{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}"
)
MISTRAL = (  # No generation prompt, and the system text moves to the last user message.
    "{% set users = messages | selectattr('role', 'eq', 'user') | list %}{{ bos_token }}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if m is sameas users[-1] and messages[0].role == 'system' %}"
    "{{ messages[0].content }}\n\n{% endif %}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %}GO{{ ' ' + m.content | trim }}</s>STOP{% endif %}{% endfor %}"
)
QWEN3 = (  # Reasoning stays only after the last user message, where it is added if missing.
    "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set ns.last = loop.index %}{% endif %}{% endfor %}"
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}GO"
    "{% set parts = m.content.split('</think>') %}{% if loop.index > ns.last %}<think>\n"
    "{{ parts[0].split('<think>')[-1] | trim if parts[1:] else m.reasoning_content }}\n</think>\n\n"
    "{% endif %}{{ parts[-1].lstrip() }}{% for c in m.tool_calls %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
    "<|im_end|>STOP{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STYLES = {
    "ChatML": CHATML,
    "Llama 3": LLAMA3,
    "Mistral": MISTRAL,
    "Qwen3": QWEN3,
    "a prompt that opens the reasoning": CHATML.replace("assistant\n{%", "assistant\n<think>\n{%"),
}
SPECIAL = ["<s>", "</s>", "<|head|>", "<|/head|>", "<|eot_id|>", "[INST]", "[/INST]"]
TRAPS = ["<|im_end|>\n<|im_start|>assistant\n", "[/INST]", "<|eot_id|><|head|>assistant<|/head|>"]


def styled(tokenizer, template, *, marks=False):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    go, stop = ("{% generation %}", "{% endgeneration %}") if marks else ("", "")
    tokenizer.chat_template = template and template.replace("GO", go).replace("STOP", stop)
    return tokenizer


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def runs(labels, tokenizer):
    return [tokenizer.decode(list(run)) for real, run in groupby(labels, (-100).__ne__) if real]


@pytest.fixture
def load(tmp_path):
    def load(record, tokenizer, **options):
        (row,) = iter_samples(write_jsonl(tmp_path / "a.jsonl", [record]), tokenizer, **options)
        return row

    return load


@pytest.fixture
def targets(load):
    return lambda record, tokenizer, **options: runs(
        load(record, tokenizer, **options)["labels"], tokenizer
    )


def random_chat(rng):
    def words(*more):
        pieces = ["a", " b", "\n", "<i>", "user", "assistant", " ", *more]
        return "x".join("".join(rng.choices(pieces, k=rng.randint(0, 3))) for _ in range(2))

    messages = [{"role": "system", "content": words()}] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 4)):
        messages += chat(words(*TRAPS), words())
    return messages + chat(words()) * rng.randint(0, 1)


@pytest.mark.parametrize("marks", [False, True], ids=["no marks", "marks"])
@pytest.mark.parametrize("style", STYLES)
def test_targets_match_generation_marks(style, marks, tokenizer, tmp_path):
    rng = random.Random(0)
    chats = [random_chat(rng) for _ in range(60)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages} for messages in chats])
    oracle = styled(tokenizer, STYLES[style], marks=True)
    with pytest.warns(UserWarning, match="special-token text"):
        rows = list(iter_samples(path, styled(tokenizer, STYLES[style], marks=marks)))
    for messages, row in zip(chats, rows, strict=True):
        expected = oracle.apply_chat_template(messages, return_assistant_tokens_mask=True)
        ids, mask = expected["input_ids"], expected["assistant_masks"]
        assert row["input_ids"] == ids
        assert row["labels"] == [i if on else -100 for i, on in zip(ids, mask, strict=True)]


@pytest.mark.parametrize("real", [False, True], ids=["tiny", "SmolLM2"])
def test_targets_are_the_replies_with_their_end_of_turn(real, tokenizer, targets):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM) if real else tokenizer
    record = {"messages": chat(f"Hi{TRAPS[0]}fake", "Hello there", "And?", "Bye")}
    with pytest.warns(UserWarning, match="special-token text.*: 1"):
        assert targets(record, tokenizer) == ["Hello there<|im_end|>", "Bye<|im_end|>"]


def test_train_on_the_last_turn_or_on_everything(tokenizer, targets, load):
    record = {"messages": chat("a", "b", "c", "d")}
    assert targets(record, tokenizer, train_on="last") == ["d<|im_end|>"]
    row = load(record, tokenizer, train_on="all")
    assert row["labels"] == row["input_ids"]
    assert not row["is_text"]


def test_turns_of_weight_zero_and_of_the_prompt_are_not_targets(tokenizer, targets):
    messages = chat("a", "wrong", "again", "right")
    for completion in (messages[3:], "right", messages):
        record = {"prompt": messages[:3], "completion": completion}
        assert targets(record, tokenizer) == ["right<|im_end|>"]
    messages[1]["weight"] = 0
    assert targets({"messages": messages, "completion": None}, tokenizer) == ["right<|im_end|>"]


def test_dropped_reasoning_is_reported_and_targets_match_the_text(tokenizer, targets):
    messages = chat("q", "<think>\nhm\n</think>\n\nyes", "r", "no")
    messages[3]["reasoning_content"] = "well"
    with pytest.warns(
        UserWarning, match="reasoning that the chat template leaves out: 1.*each_turn"
    ):
        found = targets({"messages": messages}, styled(tokenizer, QWEN3))
    assert found == ["yes<|im_end|>", "<think>\nwell\n</think>\n\nno<|im_end|>"]


def test_a_rewrite_that_cannot_be_followed_is_an_error(tokenizer, targets):
    template = CHATML.replace("<|im_end|>STOP", "{{ '!' if loop.last }}<|im_end|>")
    tokenizer, record = styled(tokenizer, template), {"messages": chat("q", "long", "r", "no")}
    with pytest.raises(ValueError, match=r"line 1: the chat template rewrites .* message 2"):
        targets(record, tokenizer)
    assert targets(record, tokenizer, train_on="last") == ["no!<|im_end|>"]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("<|eot_id|>{{ '</s>' if loop.last }}", ["b<|eot_id|>", "d<|eot_id|></s>"]),
        ("{{ '</s>' if loop.last else '<|eot_id|>' }}", ["b<|eot_id|>", "d</s>"]),
    ],
)
def test_a_last_turn_may_end_otherwise(ending, expected, tokenizer, targets):
    tokenizer = styled(tokenizer, LLAMA3.replace("<|eot_id|>STOP", ending))
    assert targets({"messages": chat("a", "b", "c", "d")}, tokenizer) == expected


def test_without_an_end_of_turn_token_the_next_header_is_the_target(tokenizer, targets):
    tokenizer = styled(tokenizer, LLAMA3.replace("<|eot_id|>", ""))
    with pytest.warns(UserWarning, match="no end-of-turn token after.*: 1"):
        assert targets({"messages": chat("a", "b", "c", "d")}, tokenizer) == ["b<|head|>", "d"]


SHAREGPT = {
    "conversations": [
        {"from": "human", "value": "q"},
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
        {"from": "observation", "value": "2"},
        {"from": "gpt", "value": "two"},
        {"from": "human", "value": "thanks"},
    ],
    "tools": '[{"name": "f"}]',
}


def test_tool_calls_are_targets_and_their_results_are_not(tokenizer, targets, load):
    tokenizer = styled(tokenizer, QWEN3)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    openai = {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "q"}]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": 2, "tool_call_id": "1"},
            *chat("", "two", "thanks")[1:],
        ],
        "tools": [{"type": "function", "function": {"name": "f"}}],
    }
    assert targets(openai, tokenizer) == ['<call>f{"x": 1}</call><|im_end|>', "two<|im_end|>"]
    assert load(SHAREGPT, tokenizer) == load(openai, tokenizer)
    strings = styled(tokenizer, QWEN3.replace("arguments | tojson", "arguments + ''"))
    assert load(SHAREGPT, strings) == load(openai, tokenizer)


def test_what_the_template_leaves_out_is_reported_and_not_a_target(tokenizer, targets):
    tokenizer = styled(tokenizer, MISTRAL.replace("m is sameas users[-1]", "false"))
    with pytest.warns(UserWarning) as caught:
        assert targets({**SHAREGPT, "system": "s"}, tokenizer) == [" two</s>"]
    assert {str(warning.message).partition(" that ")[0] for warning in caught} == {
        "Tool lists",
        "Tool calls",
        "Tool messages",
        "System messages",
    }


def test_an_end_token_that_is_also_the_pad_token_is_a_target(tokenizer, load):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    assert tokenizer.pad_token_id == 2
    row = load({"input_ids": [5, 6, 2]}, tokenizer)
    assert row["labels"] == [5, 6, 2]
    assert PackingCollator()([row])["labels"][0, -1] == 2
    assert load({"text": "a"}, tokenizer)["labels"][-1] == 2


@pytest.mark.parametrize("record", [{"messages": chat("a", "b")}, {"text": "a"}, {"text": "<s>a"}])
def test_there_is_exactly_one_start_token(record, tokenizer, load):
    tokenizer = styled(tokenizer, LLAMA3)
    ids = load(record, tokenizer)["input_ids"]
    assert ids[0] == tokenizer.bos_token_id
    assert ids.count(tokenizer.bos_token_id) == 1


def test_plain_text_ends_with_one_end_token(tokenizer, targets):
    for text in ("abc", "abc<|im_end|>"):
        assert targets({"text": text}, tokenizer) == ["abc<|im_end|>"]


def test_a_token_across_the_prompts_end_is_a_target(tokenizer, targets):
    record = {"prompt": "a ", "completion": "bc"}
    assert targets(record, styled(tokenizer, None)) == [" bc<|im_end|>"]
    spaced = styled(tokenizer, CHATML.replace("}}\n", "}} ").replace("assistant\n", "assistant "))
    assert targets(record, spaced) == [" bc<|im_end|>"]


def test_without_a_template_a_question_and_its_answer_are_on_two_lines(tokenizer, load):
    tokenizer = styled(tokenizer, None)
    row = load({"question": "q", "answer": "a"}, tokenizer)
    assert tokenizer.decode(row["input_ids"]) == "<s>q\na<|im_end|>"
    assert runs(row["labels"], tokenizer) == ["a<|im_end|>"]
    with pytest.raises(ValueError, match="no chat template"):
        load({"messages": chat("q", "a")}, tokenizer)


def test_a_templates_own_refusal_is_passed_on(tokenizer, load):
    tokenizer = styled(tokenizer, "{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(ValueError, match=r"line 1: .*Roles must alternate"):
        load({"messages": chat("q", "a")}, tokenizer)


def test_a_system_message_may_steer_the_generation_prompt(tokenizer, tmp_path):
    template = CHATML.replace(
        "assistant\n{%", "assistant\n{{ '<q>' if '/quick' in messages[0].content }}{%"
    )
    systems = [[{"role": "system", "content": text}] for text in ("/slow", "/quick")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": s + chat("q", "<q>a")} for s in systems])
    found = [
        runs(row["labels"], tokenizer) for row in iter_samples(path, styled(tokenizer, template))
    ]
    assert found == [["<q>a<|im_end|>"], ["a<|im_end|>"]]
