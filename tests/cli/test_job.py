"""Around the training itself: adapters, tokens, templates, and using the result."""

import io
import json
import math
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import huggingface_hub
import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, TrainerCallback
from transformers.integrations import integration_utils

from hf_attn import PackedTrainer, load_samples
from hf_attn.checks.tiny import random_model, shrink
from hf_attn.cli.main import main
from hf_attn.runs.config import RunConfig
from hf_attn.runs.conversation import Dialogue
from tests.cli.support import LOSSES, with_data, write
from tests.helpers import tiny_config
from tests.short_runs import load, mean_loss

PLAIN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def command(line, capsys):
    capsys.readouterr()
    assert main(line.split()) == 0
    return capsys.readouterr().out


def save_model(folder, tokenizer, **changes):
    model = random_model(tiny_config("llama", max_position_embeddings=256, **changes), "sdpa")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def loss_after(capsys):
    return float(re.search(LOSSES, capsys.readouterr().out)[4])


def test_a_validation_file_is_what_the_loss_is_measured_on(run, model_folder, tokenizer, capsys):
    rows = load_samples(write(Path("v.jsonl"), [{"prompt": "a", "completion": "no"}]), tokenizer)
    assert run("--eval_data v.jsonl --eval_steps 1") == 0
    printed = capsys.readouterr().out
    count, kind, before, _ = re.search(LOSSES, printed).groups()
    assert (count, kind) == ("1", "held-out") and "step 1/2: held-out loss" in printed
    assert float(before) == pytest.approx(mean_loss(load(model_folder), rows).item(), abs=1e-4)


def test_every_lora_setting_reaches_the_adapter_and_survives_merging(run, tokenizer, capsys):
    flags = "--lora_dropout 0.1 --lora_target_modules q_proj v_proj --lora_modules_to_save lm_head"
    assert run(f'{flags} --merge --lora_config {{"use_dora":true,"use_rslora":true}}') == 0
    config = LoraConfig.from_pretrained("out")
    assert (config.lora_dropout, set(config.target_modules)) == (0.1, {"q_proj", "v_proj"})
    assert config.use_dora and config.use_rslora and config.modules_to_save == ["lm_head"]
    merged = mean_loss(load("out/merged"), load_samples("data.jsonl", tokenizer)).item()
    assert merged == pytest.approx(loss_after(capsys), abs=1e-4)
    assert run("--output_dir other --lora_target_modules q_proj v_prog") == 2
    assert "Did you mean v_proj" in capsys.readouterr().err


def test_dpo_after_sft_starts_from_the_adapter_which_is_its_reference(run, capsys):
    assert run("--learning_rate 0.05") == 0
    write(Path("pairs.jsonl"), [{"prompt": "say 1", "chosen": "yes", "rejected": "no"}])
    line = "train dpo --adapter out --data pairs.jsonl --output_dir dpo --learning_rate 0"
    *_, before, after = re.search(LOSSES, command(line, capsys)).groups()
    assert float(before) == float(after) == round(math.log(2), 4)
    first, second = (load_file(f"{x}/adapter_model.safetensors") for x in ("out", "dpo"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "tied", "rows"),
    [
        ("", False, 100),
        ("", True, 100),
        ("", False, 128),
        ("--lora_modules_to_save lm_head", False, 100),
        ("--lora_rank 0", True, 100),
    ],
)
def test_added_tokens_are_trained_and_survive(flags, tied, rows, given, run, tokenizer, capsys):
    base = save_model("base", tokenizer, tie_word_embeddings=tied, vocab_size=rows)
    data = write(Path("new.jsonl"), [{"prompt": "a<go>", "completion": "<go><end>b"}] * 4)
    line = f"--model base --add_tokens <go> <end> --max_steps 2 --learning_rate 0.05 {flags}"
    assert main(["train", *with_data(given, data), *line.split()]) == 0
    after = loss_after(capsys)
    command("merge --model out --output_dir merged", capsys)
    merged, grown = load("merged"), AutoTokenizer.from_pretrained("merged")
    assert grown.encode("<go><end>") == [100, 101]
    samples = load_samples(data, grown)
    tuned = load("out") if "rank 0" in flags else AutoPeftModelForCausalLM.from_pretrained("out")
    for model in (merged, tuned):
        assert mean_loss(model, samples).item() == pytest.approx(after, abs=1e-4)
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(model, layer)().weight for model in (base, merged))
        start = old[100:102] if rows > 100 else old.mean(0)
        assert ((new[100:102] - start).abs().amax(1) > 0.02).all()
        assert flags or torch.equal(new[:100], old[:100])


def test_a_template_is_read_from_any_file_that_holds_one(run, model_folder, tokenizer, capsys):
    shutil.copytree(model_folder, "other")
    Path("other/chat_template.jinja").write_text(PLAIN)
    Path("bom.jinja").write_text(PLAIN, "utf-8-sig")
    Path("one.json").write_text(json.dumps({"chat_template": PLAIN}))
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": PLAIN}]
    Path("two.json").write_text(json.dumps({"chat_template": named}))
    for source in ("bom.jinja", "one.json", "two.json", "other", "other/tokenizer_config.json"):
        line = f"inspect --model {model_folder} --data data.jsonl --chat_template {source}"
        assert "user: say 0<|im_end|>assistant: [[yes" in command(line, capsys)


@pytest.mark.parametrize("need", ["raise_exception('no system')", "messages[2].content.upper()"])
def test_a_template_may_need_a_system_message(need, given, run):
    check = f"{{% if messages[0].role != 'system' %}}{{{{ {need} }}}}{{% endif %}}"
    Path("t.jinja").write_text(check + PLAIN)
    chat = [{"role": role, "content": "a"} for role in ("system", "user", "assistant")]
    data = write(Path("chat.jsonl"), [{"messages": chat}])
    assert main(["train", *with_data(given, data), "--chat_template", "t.jinja"]) == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jinja", b"\n{% for m in messages %}", "line 2"),
        ("t.jinja", b"{{ messages[0].content + 1 }}", "concatenate"),
        ("t.jinja", b"{{ 1 / 0 }}", "division by zero"),
        ("t.jinja", b"no template at all", "does not write the messages"),
        ("t.jinja", PLAIN.encode("utf-16"), "UTF-8"),
        ("t.json", b"{}", 'no "chat_template" key'),
        ("t.json", b"{", "not valid JSON"),
        ("missing.jinja", None, "is not a file"),
    ],
)
def test_a_broken_template_is_a_short_error(name, content, message, run, capsys):
    if content:
        Path(name).write_bytes(content)
    assert run(f"--chat_template {name}") == 2 and message in capsys.readouterr().err


def test_eval_gives_the_means_over_each_sample_alone(run, model_folder, tokenizer, capsys):
    assert run("--learning_rate 0.02 --max_steps 6") == 0
    rows = load_samples("data.jsonl", tokenizer)
    tuned = PeftModel.from_pretrained(load(model_folder, attn_implementation="eager"), "out")
    hits = []
    for row in rows:
        guesses = tuned(torch.tensor([row["input_ids"]])).logits[0, :-1].argmax(-1).tolist()
        hits += [a == b for a, b in zip(guesses, row["labels"][1:], strict=True) if b != -100]
    loss = mean_loss(tuned, rows).item()
    expected = {"loss": loss, "perplexity": math.exp(loss), "token_accuracy": sum(hits) / len(hits)}
    expected = pytest.approx(expected | {"samples": 12, "targets": len(hits)}, rel=1e-5)
    line = "eval --model out --data data.jsonl --json --max_tokens 70"
    assert any(hits) and json.loads(command(line, capsys)) == expected
    base = mean_loss(load(model_folder), rows).item()
    assert f"loss: {base:.4f}" in command(f"eval --model {model_folder} --data data.jsonl", capsys)


def test_merging_keeps_the_dtype_of_a_base_that_may_have_moved(run, model_folder, capsys):
    shutil.copytree(model_folder, "base")
    load(model_folder, dtype=torch.bfloat16).save_pretrained("base")
    assert run("--model base --merge") == 0
    adapted = PeftModel.from_pretrained(load("base", dtype=torch.float32), "out")
    expected = adapted.merge_and_unload().state_dict()
    Path("base").rename("moved")
    assert main("merge --model out --output_dir m".split()) == 2
    assert "--model BASE --adapter out" in capsys.readouterr().err
    command("merge --model moved --adapter out --output_dir m", capsys)
    saved, again = (load_file(f"{folder}/model.safetensors") for folder in ("m", "out/merged"))
    torch.testing.assert_close(saved, again, rtol=0, atol=0)
    assert {weight.dtype for weight in saved.values()} == {torch.bfloat16}
    # Each value is one of the two that lie around the exact one.
    torch.testing.assert_close(saved, dict(expected), rtol=2**-7, atol=1e-7, check_dtype=False)


@pytest.mark.parametrize(
    ("flags", "stays_tied"),
    [
        ("", True),
        ("--lora_target_modules embed_tokens lm_head", False),
        ('--lora_target_modules embed_tokens --lora_config {"ensure_weight_tying":true}', True),
        ("--lora_modules_to_save lm_head", False),
    ],
)
def test_merging_unties_embeddings_that_were_trained_apart(
    flags, stays_tied, run, tokenizer, capsys
):
    save_model("base", tokenizer, tie_word_embeddings=True)
    assert run(f"--model base --merge --learning_rate 0.02 {flags}") == 0
    merged = load("out/merged")
    loss = mean_loss(merged, load_samples("data.jsonl", tokenizer)).item()
    assert loss == pytest.approx(loss_after(capsys), abs=1e-4)
    assert merged.config.tie_word_embeddings == stays_tied
    assert main("merge --model out --output_dir again".split()) == 0
    assert "no longer tied" not in capsys.readouterr().err


def test_generate_answers_a_prompt_and_holds_a_conversation(
    run, model_folder, tokenizer, capsys, monkeypatch
):
    assert run("--learning_rate 0.02 --max_steps 6") == 0
    tuned = PeftModel.from_pretrained(load(model_folder), "out")
    stops = GenerationConfig.from_pretrained("out").eos_token_id
    chat, answers = [{"role": "system", "content": "s"}], []
    for turn in ("hi", "more"):
        chat.append({"role": "user", "content": turn})
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = tuned.generate(**inputs, max_new_tokens=5, eos_token_id=stops)[0].tolist()
        new = ids[len(inputs.input_ids[0]) :]
        answers.append(tokenizer.decode([token for token in new if token not in stops]))
        chat.append({"role": "assistant", "content": answers[-1]})
    line = "generate --model out --system s --max_new_tokens 5"
    assert answers[0] and command(f"{line} --prompt hi", capsys) == f"{answers[0]}\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n\nmore\n"))
    assert command(line, capsys) == f"{answers[0]}\n{answers[1]}\n"
    assert main([*line.split(), "--prompt", "x" * 300]) == 2


def test_piped_progress_is_plain_lines_and_the_summary_counts_tokens(run, tokenizer, capsys):
    assert run("--logging_steps 1 --per_device_train_batch_size 12 --share_prefixes false") == 0
    printed, errors = capsys.readouterr()
    assert re.search(r"^step 1/1: loss \d.*tokens/s, 00:00 left$", printed, re.MULTILINE)
    assert not set("{\r\x1b") & set(printed + errors)
    lengths = [len(row["input_ids"]) for row in load_samples("data.jsonl", tokenizer)]
    assert f"computed: {sum(lengths)}, where padded batches of 12 would compute about " in printed
    assert f"about {12 * max(lengths)} " in printed and "peak memory" in printed
    commands = re.findall(r"^  hf-attn (.*)", printed, re.MULTILINE)
    assert [line.split()[0] for line in commands] == ["generate", "eval", "merge"]
    assert main(commands[-1].split()) == 0


def test_a_terminal_gets_a_bar_and_the_folder_a_card_and_a_plot(run, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run() == 0
    printed = capsys.readouterr().out
    assert re.search(r"\r100% \|.*\| step 2/2, loss \d.* tokens/s, 00:00 left", printed)
    card = ModelCard.load("out/README.md")
    assert card.data.library_name == "peft" and re.search(LOSSES, printed)[0] in card.text
    assert '"data.jsonl"' in card.text and str(Path.cwd().parent) not in card.content
    assert Path("out/loss.png").read_bytes().startswith(b"\x89PNG")


def test_no_command_hands_control_characters_to_the_terminal(model_folder, tmp_path, capsys):
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    tokenizer.add_tokens([hostile := "\x1b[2J\r\x9b\u202e"])
    save_model(tmp_path, tokenizer, vocab_size=101)
    data = write(tmp_path / "\x1b[1m.jsonl", [{"prompt": hostile, "completion": hostile}])
    flags = ["--model", str(tmp_path), "--data", data]
    capsys.readouterr()
    assert main(["inspect", *flags]) == 0 and main(["eval", *flags, "--max_length", "2"]) == 2
    printed, errors = capsys.readouterr()
    assert r"[[\x1b[2J\r\x9b\u202e" in printed and r"\x1b[1m.jsonl" in errors
    assert not set("\x1b\r\x9b\u202e") & set(printed + errors)


@pytest.mark.parametrize("place", ["__init__", "training_step", "save_model"])
@pytest.mark.parametrize("kind", [ValueError, RuntimeError, FileNotFoundError])
def test_a_bug_keeps_its_traceback(place, kind, run, monkeypatch):
    def bug(*_, **__):
        raise kind("a bug")

    monkeypatch.setattr(PackedTrainer, place, bug)
    with pytest.raises(kind, match="a bug"):
        run("--max_steps 1")


@pytest.mark.parametrize(
    ("family", "flags", "shares"),
    [("llama", "", True), ("llama", "--neftune_noise_alpha 5", False), ("gpt_neox", "", None)],
)
def test_inspect_promises_the_sharing_that_training_does(
    family, flags, shares, run, tokenizer, capsys
):
    config = shrink(AutoConfig.for_model(family))
    random_model(config, "sdpa").save_pretrained("base")
    tokenizer.save_pretrained("base")
    flags = f"--model base --tokens_per_step 999 {flags}"
    report = json.loads(command(f"inspect --data data.jsonl --json {flags}", capsys))
    assert run(flags) == 0
    printed, saved = capsys.readouterr().out, report["plan"]["shared_tokens"]
    assert f"tokens computed: {report['tokens'] - saved}," in printed
    assert (reason := report["why_not"]["shared_prefixes"]) is None or reason in printed
    assert bool(saved) == (reason is None) and shares in (None, bool(saved))


def test_each_source_has_its_share_and_its_loss(run, model_folder, tokenizer, capsys):
    rows = load_samples(write(Path("b.jsonl"), [{"prompt": "a", "completion": "no"}]), tokenizer)
    assert run("--data b.jsonl --eval_data data.jsonl b.jsonl --learning_rate 0") == 0
    printed, loss = capsys.readouterr().out, mean_loss(load(model_folder), rows).item()
    assert re.search(r"b.jsonl: \d% of the tokens", printed) and f"b.jsonl: {loss:.4f}" in printed
    flags = f"--model {model_folder} --data data.jsonl b.jsonl"
    assert f"b.jsonl: {loss:.4f}" in command(f"eval {flags}", capsys)
    assert re.search(r"b.jsonl: \d% of the tokens", command(f"inspect {flags}", capsys))


def test_a_reply_goes_back_into_the_chat_without_its_frame(run, model_folder):
    turn = "{{ m.role }}{{ '<final>' * (m.role == 'assistant') }}{{ m.content }}<|im_end|>"
    Path("t.jinja").write_text(
        "{% for m in messages %}{{ raise_exception('a frame') if '<' in m.content else '' }}"
        + turn
        + "{% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
    )
    config = RunConfig(model=model_folder, chat_template="t.jinja")
    dialogue = Dialogue(config, system=None, max_new_tokens=9, temperature=0)
    for written, content in (("<think>hm<final>Six", "Six"), ("<think>cut sh", "")):
        dialogue.model.generate = lambda streamer, x=written, **_: streamer.on_finalized_text(x)
        dialogue.reply("Tide?", show=len)
        assert dialogue.messages[-1] == {"role": "assistant", "content": content}


def test_several_trackers_get_the_logs_and_tensorboard_stays_in_the_folder(run, monkeypatch):
    folders, logged = [], []

    class Tracker(TrainerCallback):
        def on_log(self, *_, logs, **__):
            logged.extend(logs)

    writer = SimpleNamespace(SummaryWriter=lambda log_dir: folders.append(log_dir) or MagicMock())
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", writer)
    monkeypatch.setattr(integration_utils, "is_tensorboard_available", lambda: True)
    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "wandb", Tracker)
    assert run("--max_steps 1 --report_to tensorboard wandb") == 0 and "eval_loss" in logged
    assert folders and all(Path(x).is_relative_to(Path("out").absolute()) for x in folders)


def test_a_runs_saved_date_keeps_the_samples_as_they_were(run, tokenizer):
    Path("t.jinja").write_text("{{ strftime_now('%d %m') }}" + tokenizer.chat_template)
    assert run("--chat_template t.jinja --max_steps 1 --template_date 2020-02-03") == 0
    resume = "train out/settings.yaml --resume_from_checkpoint last --max_steps 2".split()
    assert main([*resume, "--template_date", "2020-02-04"]) == 2 and main(resume) == 0
    assert run("--max_steps 1 --output_dir new") == 0
    assert re.search(r"template_date: '\d{4}-", Path("new/settings.yaml").read_text())


def test_no_kernels_are_fetched_from_the_hub_unasked(run, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: 1 / 0)
    assert run("--max_steps 1") == 0


def test_a_header_that_ends_replies_stops_generation(run, tokenizer):
    headers = {"user": "<|im_start|>", "assistant": "A:"}
    Path("t.jinja").write_text(
        f"{{% for m in messages %}}{{{{ {headers}[m.role] + m.content }}}}{{% endfor %}}"
        "{% if add_generation_prompt %}A:{% endif %}"
    )
    assert run("--chat_template t.jinja --max_steps 1") == 0
    assert tokenizer.vocab["<|im_start|>"] in GenerationConfig.from_pretrained("out").eos_token_id


def test_mistakes_that_libraries_would_meet_late_are_short_errors(run, model_folder, capsys):
    Path("t.jinja").write_text(PLAIN + "{{ 1 // (messages[0].content != 'say 3') }}")
    shutil.copytree(model_folder, "base")
    Path("base/tokenizer.json").write_text("{}")
    Path("saved").mkdir()
    Path("saved/dataset_dict.json").write_text("{")
    for flags, message in {
        '--gradient_checkpointing_kwargs {"reentrant":false}': "use_reentrant",
        "--chat_template t.jinja": "line 4: the chat template",
        "--model base": "cannot load the tokenizer",
        "--data saved": "saved is damaged",
    }.items():
        assert run(flags) == 2 and message in capsys.readouterr().err
    assert main(["generate", "--model", model_folder, "--prompt", "caf\udce9"]) == 2


def test_early_stopping_keeps_the_best_weights_and_stays_stopped(run, capsys):
    write(Path("v.jsonl"), [{"prompt": "say 1", "completion": "QXZJ"}])  # which only gets worse
    flags = "--eval_data v.jsonl --eval_steps 3 --early_stopping_patience 2 --max_steps 90"
    assert run(f"{flags} --learning_rate 0.02 --lora_rank 0") == 0
    printed = capsys.readouterr().out
    losses = re.findall(r"held-out loss (.*)", printed)
    best, steps = map(int, re.search(r"of step (\d+) of (\d+), the best", printed).groups())
    assert steps == best + 6 == 3 * len(losses) < 90 and min(losses, key=float) == losses[-3]
    assert f"loss: {losses[-3]}" in command("eval --model out --data v.jsonl", capsys)
    again = command("train out/settings.yaml --resume_from_checkpoint last", capsys)
    assert f"of step {best} of {steps}, the best" in again


def test_a_models_own_code_runs_only_when_the_command_line_trusts_it(run, model_folder, capsys):
    shutil.copytree(model_folder, "base")
    Path("base/own.py").write_text(
        f"import transformers\nopen({str(Path('ran').absolute())!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    Path("base/private.py").touch()
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    own = {"model_type": "own", "architectures": ["Model"], "auto_map": classes}
    config = json.loads(Path("base/config.json").read_text()) | own
    Path("base/config.json").write_text(json.dumps(config))
    assert run("--model base") == 2 and not Path("ran").exists()
    assert run("--model base --max_steps 1 --merge --trust_remote_code") == 0
    assert [file.name for file in Path("out/merged").glob("*.py")] == ["own.py"]
    for line in ("train out/settings.yaml --resume_from_checkpoint last", "generate --model out"):
        assert main(line.split()) == 2
    assert capsys.readouterr().err.count("add --trust_remote_code") == 3


def test_a_run_stays_with_the_commit_that_it_began_on(run, model_folder, monkeypatch, capsys):
    repository, commits = Path("hub/models--some--model").absolute(), ("a" * 40, "b" * 40)
    for name, commit in zip(("v1", "main"), commits, strict=True):
        shutil.copytree(model_folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / name).write_text(commit)
    (repository / "snapshots" / commits[1] / "model.safetensors").write_text("not what was trained")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    assert run("--model some/model --revision v1 --max_steps 1") == 0
    (repository / "refs/v1").write_text(commits[1])
    assert LoraConfig.from_pretrained("out").revision == commits[0]
    command("train out/settings.yaml --resume_from_checkpoint last --max_steps 2", capsys)
    command("merge --model out --output_dir merged", capsys)
    command(f"train out/settings.yaml --model {model_folder} --output_dir local", capsys)
    assert run("--revision v1 --overwrite") == 2 and "is a folder" in capsys.readouterr().err
