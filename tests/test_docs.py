"""The manual is true: its links lead somewhere, its code runs, and it names real flags."""

import doctest
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from accelerate.state import AcceleratorState

import hf_attn
from hf_attn.cli.flags import FlagParser
from hf_attn.cli.main import main
from tests.helpers import SMOLLM
from tests.images import support as images
from tests.release import surface

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
AFTER_THE_TUTORIAL = DOCS / "results.md"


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


@pytest.fixture(scope="module")
def parser():
    return FlagParser("train")


@pytest.fixture
def clone(model_folder, tmp_path, monkeypatch):
    """Work in a folder with the examples' data, where SmolLM2's name is a tiny model's folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hf_attn.runs.hub._plot", lambda *given: given[-1].touch())
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(model_folder, SMOLLM)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def run_python(page):
    names = {}
    for code in blocks(page, "python"):
        exec(compile(code, f"a block of {page.name}", "exec"), names)


def broken(targets):
    return [
        f"{file.name}#{anchor}"
        for file, anchor in targets
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def words_in_code(pages):
    spans = (span for page in pages for span in re.findall("`+([^`]*)`+", page.read_text()))
    return set(re.findall(r"[-\w]+", " ".join(spans)))


@each_page()
def test_links_and_their_anchors_resolve(page):
    assert broken(links(page)) == []


@each_page()
def test_a_name_that_links_to_a_module_is_defined_there(page):
    named = re.findall(r"\[`(\w+)`\]\(([^)]+\.py)\)", prose(page))
    defined = r"(?:def |class |^){}\b"
    sources = ((name, (page.parent / path).read_text()) for name, path in named)
    assert [name for name, text in sources if not re.search(defined.format(name), text, re.M)] == []


def test_the_pages_that_the_source_names_exist():
    folders = [ROOT / name for name in ("hf_attn", "patches", "recipes", "examples", "tools")]
    files = [file for x in folders for kind in ("*.py", "*.yaml") for file in x.rglob(kind)]
    files += [ROOT / name for name in ("hf_attn_help.py", "pyproject.toml", "Makefile")]
    source = "".join(file.read_text() for file in files)
    named = re.findall(r"\b(docs/[-\w]+\.md)#?([-\w]*)", source)
    assert named and broken((ROOT / path, anchor) for path, anchor in named) == []


def test_the_readme_lists_every_page():
    assert set(DOCS.glob("*.md")) <= {file for file, _ in links(ROOT / "README.md")}


@each_page([page for page in PAGES if blocks(page, "python") and page != AFTER_THE_TUTORIAL])
def test_python_blocks_run(page, clone):
    if page.name == "images.md":
        shutil.copytree(images.checkpoint(), "HuggingFaceTB/SmolVLM-256M-Instruct")
        images.write(".", images.CHATS[:1])
    run_python(page)


def test_the_tutorial_runs_and_prints_what_it_shows(clone, capsys):
    page = DOCS / "tutorial.md"
    for argv in commands(page):
        # The tiny model's tokens are characters, so as many steps would take several times longer.
        assert main([*argv, *["--max_steps", "4"] * (argv[0] == "train")]) == 0
    printed = capsys.readouterr().out
    shown = re.findall(r"^ *([a-z][a-z ]+): ", "".join(blocks(page, "text")), re.M)
    assert len(shown) > 5
    assert [label for label in shown if f"{label}: " not in printed] == []
    assert "[[ls -a<|im_end|>]]" in printed
    assert re.search(r"chosen, with.*?\[\[wc -l todo.*?rejected, with.*?\[\[python", printed, re.S)
    run_python(AFTER_THE_TUTORIAL)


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
    table = prose(DOCS / "cli.md").partition("## Keys of other tools")[2]
    ours = " ".join(line.split("|")[3] for line in table.splitlines() if line.startswith("|"))
    keys = set(re.findall(r"`(\w+)[^`]*`", ours))
    assert len(keys) > 10
    assert keys - parser.flags.keys() == set()


@pytest.mark.parametrize("command", surface.COMMANDS)
def test_every_flag_of_ours_is_in_the_manual(command):
    """A flag may stand there as the setting of `PackedTrainingArguments` that it is."""
    words = {word.removeprefix("--") for word in words_in_code(DOCS.glob("*.md"))}
    flags = {flag[2:].replace("-", "_") for flag in surface.flags(command) if flag[:2] == "--"}
    assert {flag.removeprefix("no_") for flag in flags - words} - words == set()


def test_the_members_that_were_released_are_in_the_reference():
    released = yaml.safe_load((ROOT / "tests/release/491dc98/surface.yaml").read_text())
    members = {member for members in released["members"].values() for member in members}
    assert members - words_in_code([DOCS / "api.md"]) == set()


@pytest.mark.parametrize("name", hf_attn.__all__)
def test_a_public_name_has_an_example_and_is_on_the_api_page(name):
    """pytest runs the examples themselves, as doctests."""
    assert doctest.DocTestParser().get_examples(getattr(hf_attn, name).__doc__)
    assert name in words_in_code([DOCS / "api.md"])
