"""Targets are what the model would generate, under every chat template that TRL ships."""

import copy
import json
import re
from contextlib import suppress
from itertools import product

import pytest
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_attn.data.chat.template import ChatTemplate, stop_tokens
from hf_attn.data.load import load_samples
from tests.data.support import TRL_TEMPLATES, runs, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja"))
# The tokens at which each family stops generating. The longest prefix of a name decides.
STOPS = {
    "": "<|im_end|>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "diffusion_gemma": "<turn|> <|tool_response>",
    "gemma": "<end_of_turn>",
    "gemma4": "<turn|> <|tool_response>",
    "glm": "<|user|> <|observation|>",
    "gptoss": "<|return|> <|call|>",
    "idefics": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "llava": "</s> <\\s>",
    "mistral": "</s>",
    "muse": "<|eot|>",
    "olmo3": "<|im_end|> </s>",
    "phi3": "<|end|>",
    "phi4_mini": "<|end|>",
    "smolvlm": "<end_of_utterance>",
}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "T.", "parameters": SCHEMA}}
]
WORD = re.compile(r"[A-Z][a-z]+(\d+)_")  # It ends in the number of its message.


def conversation(plan):
    """s, u, a and t are the roles. c is a call, p two, b a call after text, and r has reasoning."""
    messages, waiting = [], []
    for n, step in enumerate(plan.split()):
        role = {"s": "system", "u": "user", "t": "tool"}.get(step, "assistant")
        message = {"role": role, "content": "" if step[0] in "cp" else f"Said{n}_"}
        if "r" in step:
            message["reasoning_content"] = message["thinking"] = f"Thought{n}_"
        if step[0] in "cpb":
            waiting = [f"call{n:04}{k}" for k in range(1 + (step[0] == "p"))]
            function = {"name": "tide", "arguments": {"port": f"Port{n}_"}}
            calls = [{"id": each, "type": "function", "function": function} for each in waiting]
            message["tool_calls"] = calls
        if step == "t":
            message |= {"name": "tide", "tool_call_id": waiting.pop(0)}
        messages.append(message)
    return messages


PLANS = [
    "u a u a",
    "s u a u a",
    "u ar u ar u",
    "u c t a u a",
    "s u p t t cr t c t ar",
    "u b t b t a u c",
]


@pytest.fixture(scope="module")
def under():
    """A tokenizer of one token a byte, under the template of a given name."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bpe = Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.decoder = decoders.ByteLevel()
    plain = PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>")

    def tokenizer(name):
        own = copy.copy(plain)
        own.chat_template = (TRL_TEMPLATES / f"{name}.jinja").read_text("utf-8")
        return own

    return tokenizer


def rendered(tokenizer, messages, tools, **options):
    """In the first form that the template takes: arguments as objects or JSON, or text in parts."""
    spelled = copy.deepcopy(messages)
    for call in (call for message in spelled for call in message.get("tool_calls", ())):
        call["function"] = {"name": "tide", "arguments": json.dumps(call["function"]["arguments"])}
    parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    question = next(m["content"] for m in messages if m["role"] == "user")
    for form in (messages, spelled, parts):
        with suppress(TemplateError, TypeError):
            text = tokenizer.apply_chat_template(form, tools=tools, tokenize=False, **options)
            if question in text and "{'port'" not in text:
                return text
    return None


def lacks_something(tokenizer, messages, tools):
    """Whether the template ignores the tools, or a message's words while that is the last one."""
    first = 1 + (messages[0]["role"] == "system")
    texts = [rendered(tokenizer, messages[:n], tools) for n in range(first, len(messages) + 1)]
    shown = "".join(text or "" for text in texts)
    is_lost = any(word[0] not in shown for word in WORD.finditer(str(messages)))
    is_parallel = any(len(message.get("tool_calls", ())) > 1 for message in messages)
    return is_lost or is_parallel or (tools and rendered(tokenizer, messages, None) == texts[-1])


@pytest.mark.parametrize("name", NAMES)
def test_a_target_is_what_the_model_generates_until_it_stops(name, under, tmp_path):
    tokenizer, checked = under(name), 0
    stops = tuple(STOPS[max(filter(name.startswith, STOPS), key=len)].split())
    for plan in PLANS:
        messages, tools = conversation(plan), TOOLS if "t" in plan else None
        if (text := rendered(tokenizer, messages, tools)) is None:
            continue
        path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "tools": tools}])
        try:
            rows = load_samples(path, tokenizer).to_list()
        except ValueError as error:  # Only for what even the latest turn's text lacks.
            assert "leaves out" in str(error) and lacks_something(tokenizer, messages, tools), plan
            continue
        found = [(row, target) for row in rows for target in runs(row["labels"], tokenizer)]
        found.sort(key=lambda pair: int(WORD.search(pair[1])[1]))
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        for n, (row, target) in zip(replies, found, strict=True):
            assert set(WORD.findall(target)) == {str(n)}, plan
            assert all(word[0] in target for word in WORD.finditer(str(messages[n]))), plan
            assert target.endswith(stops) and target.endswith(tuple(stop_tokens(tokenizer))), plan
            prompt = rendered(tokenizer, messages[:n], tools, add_generation_prompt=True)
            if (seen := tokenizer.decode(row["input_ids"])).startswith(prompt):
                assert seen[len(prompt) :].startswith(target), plan
            if len(rows) == 1 and "r" not in plan and "s" not in plan:
                assert seen in [text + stop for stop in ("", *stops)], plan
            checked += 1
    assert checked >= 2


@pytest.mark.parametrize("name", [name for name in NAMES if "training" not in name])
def test_each_turn_follows_the_prompt_of_inference(name, under, tmp_path):
    tokenizer = under(name)
    stops = tuple(STOPS[max(filter(name.startswith, STOPS), key=len)].split())
    variables = {"enable_thinking": True, "thinking": True}
    plans = [conversation(plan) for plan in ("u ar u b t ar", "u ar u ar")]
    messages = next(each for each in plans if rendered(tokenizer, each, TOOLS))
    tools = TOOLS
    if lacks_something(tokenizer, messages, tools):
        messages, tools = conversation("u a u a"), None
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "tools": tools}])
    rows = load_samples(path, tokenizer, train_on="each_turn", chat_template_kwargs=variables)
    for n, row in zip(range(1, len(messages), 2), rows, strict=True):
        prompt = rendered(tokenizer, messages[:n], tools, add_generation_prompt=True, **variables)
        (target,) = runs(row["labels"], tokenizer)
        start = next(place for place, label in enumerate(row["labels"]) if label != -100)
        assert tokenizer.decode(row["input_ids"][:start]) == prompt
        as_last = rendered(tokenizer, messages[: n + 1], tools, **variables)
        own = [word[0] for word in WORD.finditer(as_last) if int(word[1]) == n]
        assert all(word in target for word in own)
        assert set(WORD.findall(target)) == {str(n)}
        assert target.endswith(stops)


@pytest.mark.parametrize("content", ["<think>\nHm.\n</think>\n\nYes.", "Yes."])
def test_each_turn_restores_the_reasoning_that_deepseek_never_shows(content, under, tmp_path):
    tokenizer, messages = under("deepseek_r1_distill"), conversation("u a")
    messages[1] |= {"content": content, "reasoning_content": "Hm." if content == "Yes." else None}
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    (row,) = load_samples(path, tokenizer, train_on="each_turn")
    assert runs(row["labels"], tokenizer) == [f"Hm.\n</think>\n\nYes.{STOPS['deepseek']}"]


def test_reasoning_that_the_prompt_rules_out_is_kept_and_reported(under, tmp_path):
    tokenizer = under("qwen3_5_nothink")
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": conversation("u ar")}])
    with pytest.warns(UserWarning, match="as if .* enable_thinking: 1"):
        (row,) = load_samples(path, tokenizer, train_on="each_turn")
    assert runs(row["labels"], tokenizer) == ["Thought1_\n</think>\n\nSaid1_<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        *product(["qwen3", "gemma4_v10", "glm4moe"], ["u a", "cr t", "p t t", "u u a", "u s a"]),
        *product(["qwen3"], ["b t a", "a"]),
    ],
)
def test_the_messages_rendered_are_linear_in_the_turns(name, turn, under, tmp_path, monkeypatch):
    counted, render = [], ChatTemplate.render

    def counting(self, messages, *args, **kwargs):
        counted[-1] += len(messages)
        return render(self, messages, *args, **kwargs)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    for turns in (4, 40):
        counted.append(0)
        record = {"messages": conversation("u " + f"{turn} " * turns)}
        list(load_samples(write_jsonl(tmp_path / "a.jsonl", [record]), under(name)))
    assert counted[1] < 13 * counted[0]
