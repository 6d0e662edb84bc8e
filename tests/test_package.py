"""Rules for the source as a whole."""

import ast
from collections import defaultdict
from pathlib import Path

from setuptools.config.pyprojecttoml import load_file

ROOT = Path(__file__).parents[1]
SETUPTOOLS = load_file(ROOT / "pyproject.toml")["tool"]["setuptools"]


def source_files():
    """Each Python file that belongs in the wheel, with the name of its package."""
    for package, folder in SETUPTOOLS["package-dir"].items():
        for file in (ROOT / folder).rglob("*.py"):
            yield ".".join([package, *file.parent.relative_to(ROOT / folder).parts]), file


def test_the_wheel_lists_every_folder_of_source():
    assert {package for package, _ in source_files()} == set(SETUPTOOLS["packages"])


def test_no_two_classes_share_a_name():
    defined_in = defaultdict(list)
    for _, file in source_files():
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                defined_in[node.name].append(str(file.relative_to(ROOT)))
    assert "SeqInfo" in defined_in
    assert {name: files for name, files in defined_in.items() if len(files) > 1} == {}
