import datasets
import pytest

from tests.data.support import write_jsonl


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


@pytest.fixture
def jsonl(tmp_path):
    return lambda *rows, name="a.jsonl": write_jsonl(tmp_path / name, rows)
