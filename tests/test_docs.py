"""The manual is true: its links lead somewhere, its code runs, and it names real flags."""

import ast
import doctest
import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import hf_attn
from hf_attn.cli.flags import FlagParser
from hf_attn.cli.main import main
from tests.helpers import SMOLLM
from tests.images import support as images
from tests.models import support
from tests.test_package import source_files

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
SELF_CONTAINED = ["api.md", "architecture.md", "experts.md", "grpo.md", "ways-in.md"]
AFTER_THE_TUTORIAL = ["tutorial.md", "serving.md"]
RUN_ELSEWHERE = ["README.md", *AFTER_THE_TUTORIAL]  # The README's run beside the examples.


def each_page(pages=PAGES):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def blocks(page, *languages):
    return [code for language, code in FENCE.findall(page.read_text()) if language in languages]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each link within the repository, as its file and its anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def commands(page):
    """The arguments of each `hf-attn` command in the page's shell blocks."""
    lines = "".join(blocks(page, "sh", "bash")).replace("\\\n", "")
    found = re.findall(r"(?:^hf-attn|-m hf_attn) (.*)", lines, re.M)
    return [shlex.split(line, comments=True) for line in found]


def column(page, number):
    """The code spans in one column of the page's tables."""
    rows = [line.split("|") for line in prose(page).splitlines() if line.startswith("|")]
    return [span for row in rows for span in re.findall("`(.*?)`", row[number])]


@pytest.fixture(scope="module")
def parser():
    return FlagParser("train")


@pytest.fixture
def clone(model_folder, tmp_path, monkeypatch):
    """Work in a folder with the examples' data, where SmolLM2's name is a tiny model's folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hf_attn.runs.card._plot", lambda *given: given[-1].touch())
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(model_folder, SMOLLM)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def reader_has():
    """The names and files that the short snippets take for granted."""
    shutil.copy("examples/valid.jsonl", "chats.jsonl")
    Path("faq.csv").write_text("q,a\nTea?,Yes.\n")
    Path("openai/gsm8k:main").mkdir(parents=True)  # in place of the Hub's
    Path("openai/gsm8k:main/test.jsonl").write_text(json.dumps({"question": "1", "answer": "2"}))
    model = hf_attn.patch(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM))
    rows = [{"input_ids": [5, 6, token], "advantage": 0.5} for token in (7, 8)]
    return {
        "hf_attn": hf_attn,
        "torch": torch,
        "model": model,
        "tokenizer": transformers.AutoTokenizer.from_pretrained(SMOLLM),
        "optimizer": torch.optim.SGD(model.parameters()),
        "data": rows,
        "rows": rows,
        "chosen": rows[0],
        "rejected": rows[1],
    }


def reader_of_grids_has():
    """A tiny Qwen-VL. Its real processor needs torchvision, so a chat is its parts' sizes."""

    def processed(chat, **_):
        return support.processed("qwen2_vl", chat)

    return {
        "name": support.load("qwen2_vl").name_or_path,
        "AutoModelForImageTextToText": transformers.AutoModelForImageTextToText,
        "AutoProcessor": SimpleNamespace(
            from_pretrained=lambda _: SimpleNamespace(apply_chat_template=processed)
        ),
        "chats": [[2, (4, 4), 3], [5, 2]],
    }


def reader_of_images_has():
    shutil.copytree(images.checkpoint(), "HuggingFaceTB/SmolVLM-256M-Instruct")
    images.write(".", images.CHATS[:1])
    return {"hf_attn": hf_attn}


def run_python(page, names):
    for code in blocks(page, "python"):
        if "accelerator" in code:  # New training arguments reset any earlier one.
            names["accelerator"] = Accelerator()
        exec(compile(code, f"a block of {page.name}", "exec"), names)


@each_page()
def test_links_and_their_anchors_resolve(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(DOCS.glob("*.md")) <= {file for file, _ in links(ROOT / "README.md")}


@each_page([x for x in PAGES if blocks(x, "python") and x.name not in RUN_ELSEWHERE])
def test_python_blocks_run(page, clone):
    names = {} if page.name in SELF_CONTAINED else reader_has()
    own = {"grids.md": reader_of_grids_has, "images.md": reader_of_images_has}
    run_python(page, names | own.get(page.name, dict)())


def test_the_tutorial_runs_and_prints_what_it_shows(clone, capsys):
    page = DOCS / "tutorial.md"
    for argv in commands(page):
        # The tiny model's tokens are characters, so as many steps would take several times longer.
        assert main([*argv, *["--max_steps", "4"] * (argv[0] == "train")]) == 0
    printed = capsys.readouterr().out
    shown = re.findall(r"^ *([a-z][a-z ]+): ", "".join(blocks(page, "text")), re.M)
    assert len(shown) > 10
    assert [label for label in shown if f"{label}: " not in printed] == []
    assert "[[ls -a<|im_end|>]]" in printed
    assert re.search(r"chosen, with.*?\[\[wc -l todo.*?rejected, with.*?\[\[python", printed, re.S)
    for name in AFTER_THE_TUTORIAL:
        run_python(DOCS / name, {})


@each_page([page for page in PAGES if commands(page)])
def test_commands_name_real_flags_and_recipes(page, parser):
    for command, *argv in commands(page):
        if command == "train" and not {"[RECIPE]", "...", "O/settings.yaml"} & set(argv):
            parser.read(argv)
        elif command == "train":
            assert {word[2:] for word in argv if word.startswith("--")} <= parser.flags.keys()


@each_page([page for page in PAGES if blocks(page, "yaml")])
def test_yaml_blocks_are_recipes(page, parser, tmp_path):
    for recipe in blocks(page, "yaml"):
        (tmp_path / "recipe.yaml").write_text(recipe)
        assert parser.read([str(tmp_path / "recipe.yaml")])[0].data


def test_the_keys_for_other_tools_users_are_ours(parser):
    keys = {span.partition(":")[0] for span in column(DOCS / "migrating.md", 3)}
    assert len(keys) > 20
    assert keys - parser.flags.keys() == set()


def test_the_quoted_errors_are_in_the_source():
    nodes = (node for _, file in source_files() for node in ast.walk(ast.parse(file.read_bytes())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = [part for message in column(DOCS / "errors.md", 1) for part in message.split("…")]
    assert len(quoted) > 20
    assert [part for part in quoted if part not in texts] == []


@pytest.mark.parametrize("name", hf_attn.__all__)
def test_a_public_name_has_an_example_and_is_on_the_api_page(name):
    """pytest runs the examples themselves, as doctests."""
    assert doctest.DocTestParser().get_examples(getattr(hf_attn, name).__doc__)
    assert re.search(rf"`{name}\b", (DOCS / "api.md").read_text())
