"""The whole job on a tiny model: train, resume, merge, load in plain transformers and peft."""

import io
import json
import shutil
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from hf_attn.checks.conformance import relative_error
from hf_attn.cli.main import main
from tools.sweep.model_types import save_tiny_model

# Dense, tied with Conv1D, experts that are stored apart, recurrent with a tower, and renamed keys.
KINDS = ("llama", "gpt2", "mixtral", "qwen3_5+vision", "gemma3", "zamba")
WORDS = 100
SAMPLE = torch.arange(5, 25)[None]
TOLERANCE = 1e-3
# Adam's usual epsilon would blow rounding in a near-zero gradient up to a full step.
FLAGS = "--use_cpu --learning_rate 0.02 --adam_epsilon 1e-3 --max_steps 2 --save_steps 1"


class JobFailed(Exception):
    """A command failed, or its result is not the trained model."""


def check_job(name: str) -> str | None:
    """What went wrong for one of the sweep's model types, or None."""
    with TemporaryDirectory() as place:
        folder = Path(place)
        model_class = save_tiny_model(name, str(folder / "base"))
        _write_tokenizer_and_data(folder)
        try:
            _check_adapter(folder, model_class)
            _check_full(folder, model_class)
        except JobFailed as failure:
            return str(failure)
    return None


def _check_adapter(folder: Path, model_class: type[PreTrainedModel]) -> None:
    base, run, merged = (folder / name for name in ("base", "lora", "merged"))

    def adapted(adapter: Path) -> Tensor:
        return _logits(PeftModel.from_pretrained(model_class.from_pretrained(base), adapter))

    _run(f"train --model {base} --data {folder}/rows.jsonl --output_dir {run} {FLAGS}")
    trained = adapted(run / "checkpoint-2")
    if relative_error(_logits(model_class.from_pretrained(base)), trained) < 10 * TOLERANCE:
        raise JobFailed("in plain peft, the adapter changes nothing")
    shutil.rmtree(run / "checkpoint-2")
    (run / "adapter_model.safetensors").unlink()
    _run(f"train {run}/settings.yaml --resume_from_checkpoint last")
    _compare("the resumed adapter", adapted(run), trained)
    _run(f"merge --model {run} --output_dir {merged}")
    _compare("the merged model", _logits(model_class.from_pretrained(merged)), trained)
    _compare_keys(merged, base)


def _check_full(folder: Path, model_class: type[PreTrainedModel]) -> None:
    base, run = folder / "base", folder / "full"
    _run(
        f"train --model {base} --data {folder}/rows.jsonl --output_dir {run} {FLAGS} --lora_rank 0"
    )
    result, trained = (_logits(model_class.from_pretrained(x)) for x in (run, run / "checkpoint-2"))
    _compare("the full fine-tune", result, trained)
    _compare_keys(run, base)


def _write_tokenizer_and_data(folder: Path) -> None:
    words = Tokenizer(models.WordLevel({str(n): n for n in range(WORDS)}, unk_token="3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder / "base")
    rows = ({"input_ids": SAMPLE[0, start:].tolist()} for start in range(4))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))


def _run(command: str) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        if main(command.split()):
            raise JobFailed(errors.getvalue().strip().splitlines()[-1])


@torch.no_grad()
def _logits(model: Any) -> Tensor:
    logits: Tensor = model.eval()(input_ids=SAMPLE, use_cache=False).logits
    return logits


def _compare(what: str, found: Tensor, expected: Tensor) -> None:
    if not (difference := relative_error(found, expected)) < TOLERANCE:
        raise JobFailed(f"{what} is off by {difference:.0e}")


def _compare_keys(result: Path, base: Path) -> None:
    ours, theirs = (load_file(folder / "model.safetensors").keys() for folder in (result, base))
    if ours != theirs:
        raise JobFailed(f"{result.name} differs from its base in {min(ours ^ theirs)}")
