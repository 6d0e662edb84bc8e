import gc
import os

import pytest
import torch

collect_ignore = ["training/ranks.py", "patches/two_ranks.py"]  # scripts for several ranks

# Workers fill the cores already, and a product's rounding would depend on how threads divide it.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

# Each of these takes minutes. Begun last, it would leave the other worker idle for that long.
SLOW_FILES = ("test_cases.py", "test_ranks.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """accelerate collects garbage in every run, which would walk all that was ever imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def clean_state(monkeypatch):
    monkeypatch.delenv("HF_ATTN_BACKEND", raising=False)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quick_runs(request, monkeypatch):
    """Drawing the loss takes longer than a tiny run, and so does waiting for the disk."""
    from hf_attn.runs import hub

    monkeypatch.setattr("os.fsync", lambda _: None)
    if "plot" not in request.node.name:
        monkeypatch.setattr(hub, "_plot", lambda *given: given[-1].write_text(hub.SIGNATURE))


@pytest.fixture
def gpu(monkeypatch):
    """`gpu((8, 0))` makes the CPU pass for such a GPU, with stand-ins for its CUDA kernels."""
    from hf_attn.attention import selection
    from hf_attn.attention.backends import common
    from tests import stand_ins

    def pretend(capability=(9, 0)):
        stand_ins.install(monkeypatch, capability)
        selection.choose.cache_clear()
        common.load.cache_clear()
        return stand_ins.CALLS

    yield pretend
    selection.choose.cache_clear()
    common.load.cache_clear()


@pytest.fixture(scope="session")
def tokenizer():
    """A byte-level tokenizer for the tiny models, with ChatML and no generation marks."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = ["<pad>", "<|im_start|>", "<|im_end|>"]
    pieces = [*special, *map(chr, range(33, 127)), "Ġ", "Ċ", "Ġb"]
    bpe = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("Ġ", "b")]))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    bpe.add_special_tokens(special)
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, pad_token="<pad>", eos_token="<|im_end|>", chat_template=template
    )


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    """A tiny Llama on disk, with its tokenizer."""
    from hf_attn.checks.tiny import random_model
    from tests.helpers import tiny_config

    folder = tmp_path_factory.mktemp("model")
    random_model(tiny_config("llama", max_position_embeddings=256), "sdpa").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def train(model_folder, tmp_path):
    """Runs a `PackedTrainer` on the tiny Llama, and returns it."""
    from hf_attn import PackedTrainer
    from tests.short_runs import arguments, dataset, load

    def run(data=None, model=None, resume=None, callbacks=None, **changes):
        model = load(model_folder) if model is None else model
        data = dataset() if data is None else data
        trainer = PackedTrainer(
            model, arguments(tmp_path, **changes), None, data, callbacks=callbacks
        )
        trainer.train(resume)
        return trainer

    return run
