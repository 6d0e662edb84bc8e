"""Flags, recipes and saved settings."""

import json
import random
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import yaml
from transformers import TrainingArguments

from hf_attn.cli.flags import FlagParser
from hf_attn.cli.main import main
from hf_attn.errors import InputError
from hf_attn.runs import recipes
from hf_attn.runs.config import DEFAULTS, OWN_FLAGS
from hf_attn_help import HELP
from tests.cli.support import parsed

PARSER = FlagParser("train")


def flags_of(argv):
    return DEFAULTS | PARSER.read(argv)[0].as_flags()


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def values(text, *flags, encoding="utf-8"):
        Path("recipe.yaml").write_text(text, encoding)
        return flags_of(["recipe.yaml", *flags])

    return values


def test_flags_override_a_recipe_which_overrides_the_defaults(tmp_path):
    recipe = tmp_path / "mine.yaml"
    text = "model: m\ndata: d\nlearning_rate: 3e-4\nsave_strategy: no\nseed: 1\ncolumns: {text: t}"
    recipe.write_text(text, "utf-16")
    run, arguments = parsed([str(recipe), "--seed", "2"])
    assert (run.model, run.lora_rank, run.columns) == ("m", 16, ["text=t"])
    assert (arguments.learning_rate, arguments.save_strategy, arguments.seed) == (3e-4, "no", 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "Did you mean learning_rate"),
        ("cutoff_len: 1\nxyz: 2", "'cutoff_len'. Here that is max_length.\n  'xyz'.\n--help_all"),
        ("packing: true", "'packing'. Nothing needs setting"),
        ("trust_remote_code: yes", "a file may not"),
        ("seed: 1\nseed: 2", "seed is set twice"),
        ("format: 2", "reads format 1"),
        ("seed: [1, 2]", "takes one value"),
        ("seed: 1,5", "recipe recipe.yaml: argument --seed: invalid int value: '1,5'"),
        ("- seed", "lines of `flag: value`"),
        ("seed:\n\t1", "not valid YAML"),
        ("model: a\xa0b  #\xa0c\nseed:\xa01\nsplit: x", r"line 2: 'seed:\xa01' has a non-breaking"),
        ("data:\n\xa0\xa0- a", "line 2"),
        ("output_dir: o\u200b\r\n", "line 1"),
        ("lora_config: &loop {k: *loop}", "beyond the limit"),
        pytest.param(f"lora_config: {'[' * 600}{']' * 600}", "beyond the limit", id="deep"),
        pytest.param(f"data: [&a {'x' * 9999}{', *a' * 999}]", "beyond the limit", id="aliases"),
        pytest.param("#" * 2**21, "beyond the limit", id="long"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(text, message, read):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text)


@pytest.mark.parametrize(
    "line",
    [
        *(f"output_dir {x}" for x in "1.10 010 2026_12_25 2026-12-25 12:30 no on 0x1F 1e3".split()),
        "split 2024",
        "run_name true",
        "seed 010",
        "warmup_steps 1e-2",
        "streaming yes",
        "columns prompt=q completion=1.10",
        "lora_target_modules q_proj v_proj",
        'lora_config {"rank_pattern":{"q_proj":4},"use_dora":true,"revision":"010"}',
    ],
)
def test_a_recipes_value_means_what_the_same_text_means_as_a_flag(line, read):
    name, *words = line.split()
    assert read(f"{name}: {' '.join(words)}") == flags_of([f"--{name}", *words])


def test_values_inside_mappings_and_lists(read):
    values = read(
        "lr_scheduler_kwargs: {min_lr: 1e-6, steps: 1_000}\n"
        "chat_template_kwargs: {think: off, day: 2026-12-25, id: 007, text: '1e-6', none: ~}\n"
        "data: [1.10, &b {path: 010, split: 2024, columns: {text: 1}, weight: 5e-1}]\n"
        "eval_data: {<<: *b, split: test}\n"
        "add_tokens: [-->, 007, a b]\n"
        "max_length: null\nstreaming: off\nsave_strategy: false\noutput_dir: ~/run"
    )
    source = {"path": "010", "split": "2024", "columns": {"text": "1"}, "weight": 0.5}
    assert json.loads(values["lr_scheduler_kwargs"]) == {"min_lr": 1e-6, "steps": 1000}
    expected = {
        "chat_template_kwargs": {
            "think": False,
            "day": "2026-12-25",
            "id": "007",
            "text": "1e-6",
            "none": None,
        },
        "data": ["1.10", source],
        "eval_data": [source | {"split": "test"}],
        "add_tokens": ["-->", "007", "a b"],
        "max_length": None,
        "streaming": False,
        "save_strategy": "no",
        "output_dir": str(Path.home() / "run"),
    }
    assert {name: values[name] for name in expected} == expected


def test_repeats_on_the_command_line_add_up_and_replace_the_recipes_list(read):
    flags = ["--data", "b", "c", "--data", '{"path": "d", "weight": 2}']
    values = read("data: [a]\neval_data: my file", *flags)
    assert values["data"] == ["b", "c", {"path": "d", "weight": 2}]
    assert values["eval_data"] == ["my file"]


@pytest.mark.parametrize("recipe", recipes.built_in())
def test_saved_settings_give_the_same_run(recipe, given, read):
    config, _ = PARSER.read([recipe, *given, "--report_to", "none"])
    text = recipes.as_settings(config.as_flags())
    assert yaml.safe_load(text)["format"] == 1
    assert read(text) == DEFAULTS | config.as_flags()


def test_any_text_survives_being_saved(read):
    rng = random.Random(0)
    pieces = [*"01e.-_:#{[ ~'\"\n\x1bé", "no", "null", "true"]
    for _ in range(100):
        a, b, c = ("".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(3))
        saved = {"run_name": a, "add_tokens": [b], "chat_template_kwargs": {"x": c, "y": 1e-6}}
        values = read(recipes.as_settings(saved))
        assert {name: values[name] for name in saved} == saved


def test_saved_settings_find_their_files_from_anywhere_and_hold_no_secret(read, tmp_path):
    Path("a.txt").touch()
    text = "data: ['*.txt', {path: a.txt}, some/name]\neval_data: a.txt\nhub_token: secret"
    values = read(text, "--push_to_hub")
    saved = yaml.safe_load(recipes.as_settings({name: values[name] for name in OWN_FLAGS}))
    assert saved["data"] == [f"{tmp_path}/*.txt", {"path": f"{tmp_path}/a.txt"}, "some/name"]
    assert saved["eval_data"] == f"{tmp_path}/a.txt" and "hub_token" not in saved


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--dataloader_num_workers 4", "dataloader_num_workers"),
        ("--do_predict", "do_predict"),
        ("--do_eval", "do_eval"),
        ("--bf16_full_eval", "bf16_full_eval"),
        ("lora --gradient_accumulation_steps 4", "gradient_accumulation_steps"),
        ("--train_sampling_strategy group_by_length", "train_sampling_strategy"),
        ("--lora_rank 0 --lora_dropout 0.1", "lora_dropout"),
    ],
)
def test_a_flag_that_does_nothing_is_named_and_has_no_effect(flags, name):
    with pytest.warns(UserWarning, match=f"--{name} does nothing") as warned:
        values = flags_of(flags.split())
    assert len(warned) == 1 and values[name] == DEFAULTS[name]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("recipe", recipes.built_in())
def test_no_recipe_holds_a_flag_that_does_nothing(recipe):
    stated = yaml.safe_load(recipes.built_in()[recipe].read_text())
    assert stated.keys() <= PARSER.read([recipe])[0].as_flags().keys()


def test_other_tools_keys_are_not_ours_and_lead_to_ours():
    theirs = [*" ".join(recipes.OTHER_TOOLS.values()).split(), *recipes.NOT_NEEDED]
    assert recipes.OTHER_TOOLS.keys() <= PARSER.flags.keys()
    assert set(theirs).isdisjoint(OWN_FLAGS) and len(set(theirs)) == len(theirs)


def test_the_short_help_names_our_flags_and_recipes_and_no_others():
    stock = {setting.name for setting in fields(TrainingArguments)}
    named = set(re.findall(r"--(\w+)", HELP["train"])) - {"help_all"}
    assert PARSER.flags.keys() - stock - {"keep_columns"} <= named <= PARSER.flags.keys()
    assert f"{', '.join(recipes.built_in())}." in HELP["train"]


@pytest.mark.parametrize("command", HELP)
def test_the_full_help_has_all_that_the_short_one_names(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help_all"])
    listed = set(re.findall(r"--\w+", capsys.readouterr().out))
    assert set(re.findall(r"--\w+", HELP[command])) <= listed
    assert ("--adam_beta1" in listed) == (command in ("train", "inspect"))


def test_help_imports_neither_torch_nor_transformers():
    script = "import hf_attn_help; hf_attn_help.main(['train', '--help'])"
    command = [sys.executable, "-X", "importtime", "-c", script]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ended.stdout == HELP["train"] and "hf_attn_help" in ended.stderr
    assert not re.search(r"\| +(torch|transformers)\b", ended.stderr)
