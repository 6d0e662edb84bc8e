"""The examples run as they are written."""

import re
import runpy
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig

from tests.images.support import checkpoint

ROOT = Path(__file__).parents[1]
PRINTS = {
    "accelerate_loop": "epoch 1: DPMetadata",
    "count_shapes": r"right: '\d\.'  before: .*  after: ",
    "own_loss": r"mean weighted loss: [1-9]",
    "packed_trainer": r"[1-9]\d* tokens were shared",
}


@pytest.fixture
def model(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(model_folder, tmp_path / "model")
    AutoConfig.from_pretrained(folder, max_position_embeddings=1024).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_runs(example, model, monkeypatch, capsys):
    given = [checkpoint(), "out", "2"] if example.stem == "count_shapes" else [model, "out"]
    monkeypatch.setattr("sys.argv", [str(example), *given])
    runpy.run_path(str(example), run_name="__main__")
    assert re.search(PRINTS.get(example.stem, "EXTEND: 4 prefills"), capsys.readouterr().out)
