"""Targets are what the model would generate, under every chat template that TRL ships."""

import copy
import json
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_attn.data.load import iter_samples
from hf_attn.data.template import ChatTemplate
from tests.data.test_data_files import write_jsonl
from tests.data.test_data_targets import runs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# The tokens at which each family stops generating. The longest prefix of a name decides.
STOPS = {
    "": "<|im_end|>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "diffusion_gemma": "<turn|> <|tool_response>",
    "gemma": "<end_of_turn>",
    "gemma4": "<turn|> <|tool_response>",
    "glm": "<|user|> <|observation|>",
    "gptoss": "<|end|> <|return|> <|call|>",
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
        own.chat_template = (FOLDER / f"{name}.jinja").read_text("utf-8")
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


@pytest.mark.parametrize("name", NAMES)
def test_a_target_is_what_the_model_generates_until_it_stops(name, under, tmp_path):
    tokenizer, checked = under(name), 0
    stops = tuple(STOPS[max(filter(name.startswith, STOPS), key=len)].split())
    for plan in PLANS:
        messages, tools = conversation(plan), TOOLS if "t" in plan else None
        if (text := rendered(tokenizer, messages, tools)) is None:
            continue
        path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "tools": tools}])
        (row,) = iter_samples(path, tokenizer)
        shown = {int(number) for number in WORD.findall(text)}
        replies = [n for n in sorted(shown) if messages[n]["role"] == "assistant"]
        targets = runs(row["labels"], tokenizer)
        added = stops if name.startswith("glm") else ()
        assert tokenizer.decode(row["input_ids"]) in [text + stop for stop in ("", *added)], plan
        assert [set(map(int, WORD.findall(x))) for x in targets] == [{n} for n in replies], plan
        for n, target in zip(replies, targets, strict=True):
            assert target.endswith(stops), (plan, target)
            prompt = rendered(tokenizer, messages[:n], tools, add_generation_prompt=True)
            if text.startswith(prompt):
                assert tokenizer.decode(row["input_ids"])[len(prompt) :].startswith(target), plan
            checked += 1
    assert checked >= 2


@pytest.mark.parametrize("name", [name for name in NAMES if "training" not in name])
def test_each_turn_follows_the_prompt_of_inference(name, under, tmp_path):
    tokenizer = under(name)
    stops = tuple(STOPS[max(filter(name.startswith, STOPS), key=len)].split())
    variables = {"enable_thinking": True, "thinking": True}
    plans = [conversation(plan) for plan in ("u ar u b t ar", "u ar u ar")]
    messages = next(each for each in plans if rendered(tokenizer, each, TOOLS))
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "tools": TOOLS}])
    rows = iter_samples(path, tokenizer, train_on="each_turn", chat_template_kwargs=variables)
    for n, row in zip(range(1, len(messages), 2), rows, strict=True):
        prompt = rendered(tokenizer, messages[:n], TOOLS, add_generation_prompt=True, **variables)
        (target,) = runs(row["labels"], tokenizer)
        start = next(place for place, label in enumerate(row["labels"]) if label != -100)
        assert tokenizer.decode(row["input_ids"][:start]) == prompt
        as_last = rendered(tokenizer, messages[: n + 1], TOOLS, **variables)
        own = [word[0] for word in WORD.finditer(as_last) if int(word[1]) == n]
        assert all(word in target for word in own)
        assert set(WORD.findall(target)) == {str(n)}
        assert target.endswith(stops)


@pytest.mark.parametrize("content", ["<think>\nHm.\n</think>\n\nYes.", "Yes."])
def test_each_turn_restores_the_reasoning_that_deepseek_never_shows(content, under, tmp_path):
    tokenizer, messages = under("deepseek_r1_distill"), conversation("u a")
    messages[1] |= {"content": content, "reasoning_content": "Hm." if content == "Yes." else None}
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    (row,) = iter_samples(path, tokenizer, train_on="each_turn")
    assert runs(row["labels"], tokenizer) == [f"Hm.\n</think>\n\nYes.{STOPS['deepseek']}"]


def test_reasoning_that_the_prompt_rules_out_is_kept_and_reported(under, tmp_path):
    tokenizer = under("qwen3_5_nothink")
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": conversation("u ar")}])
    with pytest.warns(UserWarning, match="leaves no room for: 1 .*enable_thinking"):
        (row,) = iter_samples(path, tokenizer, train_on="each_turn")
    assert runs(row["labels"], tokenizer) == ["Thought1_\n</think>\n\nSaid1_<|im_end|>"]


@pytest.mark.parametrize("name", ["qwen3", "gemma4_v10", "glm4moe", "llama3"])
@pytest.mark.parametrize("turn", ["u a", "cr t", "p t t", "b t a", "a", "u u a", "u s a"])
def test_the_messages_rendered_are_linear_in_the_turns(name, turn, under, tmp_path, monkeypatch):
    counted, render = [], ChatTemplate.render

    def counting(self, messages, *args, **kwargs):
        counted[-1] += len(messages)
        return render(self, messages, *args, **kwargs)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    for turns in (4, 40):
        counted.append(0)
        record = {"messages": conversation("u " + f"{turn} " * turns)}
        list(iter_samples(write_jsonl(tmp_path / "a.jsonl", [record]), under(name)))
    assert counted[1] < 13 * counted[0]
