"""Real text that needs no download: functions of the standard library, and their docstrings."""

import ast
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path

from hf_attn.data.records import Record

NAME = "stdlib-docstrings"
LONGEST_PROMPT, LONGEST_DOCSTRING = 294, 200  # characters


def docstring_records(*_: object) -> Iterator[Record]:
    seen = set()  # A twin of a training sample must not land among the held-out ones.
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with tokenize.open(path) as file:
            tree = ast.parse(file.read())
        for node in ast.walk(tree):
            if not isinstance(node, ast.FunctionDef) or len(node.body) < 2:
                continue
            docstring = ast.get_docstring(node)
            if not docstring or len(docstring) > LONGEST_DOCSTRING or docstring in seen:
                continue
            node.body = node.body[1:]
            prompt = f"Write this function's docstring.\n\n{ast.unparse(node)}"
            if len(prompt) <= LONGEST_PROMPT and docstring not in prompt:
                seen.add(docstring)
                fields = {"prompt": prompt, "completion": docstring}
                yield Record(f"{path}, line {node.lineno}", fields)
