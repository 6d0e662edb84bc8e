import pytest

from hf_attn.cli.main import main
from tests.cli.support import write


@pytest.fixture
def given(tmp_path, model_folder):
    """The flags of a short run."""
    rows = [
        {"prompt": f"say {n}", "completion": "yes " * (n % 3 + 1), "topic": n // 3}
        for n in range(12)
    ]
    paths = ["--data", write(tmp_path / "data.jsonl", rows), "--output_dir", str(tmp_path / "out")]
    return ["--model", model_folder, *paths, "--learning_rate", "5e-3", "--use_cpu"]


@pytest.fixture
def run(given, tmp_path, monkeypatch):
    """`run("--merge")` trains on data.jsonl into out, in the current folder, and gives the code."""
    monkeypatch.chdir(tmp_path)
    return lambda flags="": main(["train", *given, *flags.split()])
