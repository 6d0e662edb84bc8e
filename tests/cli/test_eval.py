"""Judging a model by its own answers, and on preference pairs."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import trl
from peft import PeftModel
from transformers import AutoTokenizer

from hf_attn.cli.main import main
from hf_attn.data.chat.template import CALL, CALLED, QUESTION, ChatTemplate
from hf_attn.data.load import load_pairs
from hf_attn.runs.measuring import calls_in
from tests.cli.support import LOSSES, parsed, with_data, write
from tests.short_runs import load


@pytest.fixture
def report(capsys):
    def run(flags):
        capsys.readouterr()
        assert main(f"eval --json {flags}".split()) == 0
        return json.loads(capsys.readouterr().out)

    return run


def chat(*turns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": x} for n, x in enumerate(turns)]}


def test_answers_in_a_batch_are_those_of_each_prompt_alone(run, report, tokenizer):
    assert run("--lora_rank 0 --max_steps 25 --learning_rate 0.02 --save_strategy no") == 0
    model, prompts, expected = load("out"), ["say 1", "a much longer prompt", "say 2"], []
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template(
            chat(prompt)["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        new = model.generate(**inputs, max_new_tokens=10)[0, inputs.input_ids.shape[1] :]
        expected.append(tokenizer.decode(new))
    answers = [text.removesuffix("<|im_end|>") for text in expected]
    rows = [chat(prompts[0], answers[0]), chat(prompts[1], answers[1]), chat(prompts[2], "no")]
    flags = f"--model out --data {write(Path('t.jsonl'), rows)} --generate --max_new_tokens 10"
    found = report(f"{flags} --answers a.jsonl")
    lines = [json.loads(line) for line in Path("a.jsonl").read_text().splitlines()]
    assert [line["answer"] for line in lines] == answers and lines[2]["reference"] == "no"
    assert lines[0]["prompt"].endswith("say 1<|im_end|>\n<|im_start|>assistant\n")
    stopped = sum(a != b for a, b in zip(answers, expected, strict=True)) / 3
    assert (found["exact_match"], found["stopped"]) == pytest.approx((2 / 3, stopped))
    assert 0 < stopped < 1 and report(f"{flags} --max_tokens 60 --answers a.jsonl")["answers"] == 3
    write(Path("t.jsonl"), [chat("a", "b", "c", "d")])
    assert [report(f"{flags} {x}")["answers"] for x in ("", "--train_on last")] == [2, 1]
    for mistake in ("--answers t.jsonl", "--train_on all"):
        assert main(f"eval {flags} {mistake}".split()) == 2
    assert json.loads(Path("t.jsonl").read_text()) == chat("a", "b", "c", "d")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "llama3_1", "gptoss", "glm4moe"])
def test_tool_calls_are_compared_by_their_names_and_arguments(name, model_folder):
    code = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    template = ChatTemplate(AutoTokenizer.from_pretrained(model_folder, chat_template=code), {})

    def calls(function, **arguments):
        called = CALLED | {"function": {"name": function, "arguments": arguments}}
        text = template.trial(QUESTION, CALL | {"tool_calls": [called]})
        return calls_in(text.partition(QUESTION["content"])[2], template)

    wanted = calls("tide", port="Oban", day="Monday")
    assert len(wanted) == 1 and calls("tide", day="Monday", port="Oban") == wanted
    assert calls("tide", port="Monday", day="Oban") != wanted != calls("tide", port="Oban")
    assert calls("wind", port="Oban", day="Monday") != wanted
    assert calls_in("The tide at Oban is at {six}.", template) == []
    assert calls_in('{"name": "Ann", "input": "a", "label": "ham"}', template) == []


def test_generate_shows_the_tools(run, model_folder, tokenizer, capsys):
    Path("tools.json").write_text('[{"name": "tide", "parameters": {}}]', "utf-16")
    line = f"generate --model {model_folder} --prompt q --tools tools.json"
    assert main(line.split()) == 2 and "shows no tools" in capsys.readouterr().err
    shown = "{% if tools %}{{ raise_exception(tools[0].function.name) }}{% endif %}"
    Path("t.jinja").write_text(shown + tokenizer.chat_template)
    assert main(f"{line} --chat_template t.jinja".split()) == 2
    assert "(tide)" in capsys.readouterr().err


def test_pairs_are_ranked_against_the_runs_reference(run, report, model_folder, tokenizer):
    rows = [{"prompt": f"say {n}", "chosen": "a" * n, "rejected": "b"} for n in range(1, 5)]
    pairs = load_pairs(write(Path("pairs.jsonl"), rows), tokenizer)

    @torch.no_grad()
    def leads(adapter=None):
        model = load(model_folder, attn_implementation="eager")
        model = PeftModel.from_pretrained(model, adapter) if adapter else model

        def logprob(row, side):
            ids, labels = (torch.tensor(row[f"{side}_{x}"]) for x in ("input_ids", "labels"))
            logits = model(ids[None]).logits[0, :-1]
            return -torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum")

        return torch.stack([logprob(x, "chosen") - logprob(x, "rejected") for x in pairs])

    assert run("--output_dir sft --max_steps 2") == 0
    line = "train dpo --adapter sft --data pairs.jsonl --output_dir dpo --dpo_beta 0.5 --merge"
    assert main(f"{line} --learning_rate 1e-3".split()) == 0
    tuned, start = leads("dpo"), leads("sft")
    for folder, margins in {
        "sft": 0.1 * (start - leads()),
        "dpo": 0.5 * (tuned - start),
        "dpo/merged": 0.5 * (tuned - start),
    }.items():
        found = report(f"--model {folder} --data pairs.jsonl")
        assert found["reward_margin"] == pytest.approx(margins.mean().item(), abs=1e-4)
        assert found["reward_accuracy"] == (margins > 0).float().mean()
    assert report(f"--model {model_folder} --data pairs.jsonl")["reference"] is None
    assert "perplexity" in report("--model dpo --data data.jsonl")
    assert "perplexity" in report(
        "--model dpo --data pairs.jsonl --columns completion=chosen rejected="
    )
    assert run("--output_dir sft --max_steps 1 --overwrite") == 0
    assert main("eval --model dpo --data pairs.jsonl".split()) == 2
    line = f"train dpo --model {model_folder} --data pairs.jsonl --output_dir new --learning_rate 0"
    assert main([*line.split(), "--add_tokens", *(f"<{n}>" for n in range(40)), "bb", "aa"]) == 0
    assert report("--model new --data pairs.jsonl")["reward_margin"] == pytest.approx(0, abs=1e-3)


def test_a_run_lends_its_settings_only_where_they_hold(given, run, report, capsys):
    rows = "".join(f"say {n},{'no' * n}\n" for n in range(1, 9))
    Path("old.csv").write_text(f"q,a\n{rows}", "utf-16-le")
    Path("new.csv").write_text("q,a\nsay,no\n")
    flags = "--encoding utf-16-le --columns prompt=q completion=a --streaming --holdout 2"
    assert main(["train", *with_data(given, "old.csv"), *flags.split(), "--max_steps", "1"]) == 0
    loss = float(re.search(LOSSES, capsys.readouterr().out)[4])
    assert report("--model out --data old.csv --holdout 2")["loss"] == pytest.approx(loss, abs=1e-4)
    assert report("--model out --data new.csv")["samples"] == 1
    line = "eval --model out --data data.jsonl".split()
    assert main(line) == 2 and "was taken from the run" in capsys.readouterr().err
    assert main([*line, "--columns", ""]) == 0


def test_early_stopping_alone_evaluates_often_enough_to_stop():
    _, args = parsed("lora --holdout 2 --early_stopping_patience 2".split())
    assert (args.eval_strategy, args.eval_steps, args.save_steps) == ("steps", 1 / 16, 0.5)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 0, "stop_strings": ["QXZJ"]},
        {
            "do_sample": True,
            "top_k": -1,
            "num_return_sequences": 2,
            "return_dict_in_generate": True,
        },
    ],
)
def test_a_model_answers_whatever_its_generation_config_was_written_for(
    settings, run, report, model_folder
):
    shutil.copytree(model_folder, "base")
    tokenizer = AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens([f"<spare{number}>" for number in range(28)])
    tokenizer.add_special_tokens({"pad_token": "<has no embedding>"})
    tokenizer.save_pretrained("base")
    stops = {"eos_token_id": list(range(3, 30))}  # Answers end at different times.
    Path("base/generation_config.json").write_text(json.dumps(settings | stops))
    assert main("generate --model base --prompt q --max_new_tokens 2".split()) == 0
    assert report("--model base --data data.jsonl --generate --max_new_tokens 9")["stopped"] > 0
