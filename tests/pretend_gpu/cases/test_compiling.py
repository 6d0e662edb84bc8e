"""When a run compiles by itself."""

import json

import pytest
import torch

from hf_attn.cli.main import main
from hf_attn.training import compile as compiling
from tests.pretend_gpu.cases.test_long_samples import large_model
from tests.pretend_gpu.device import GPU, H100, T4
from tests.short_runs import arguments


@pytest.mark.parametrize(
    ("card", "device", "tokens", "expected"),
    [
        (H100, "cuda", 10**9, True),
        (H100, "cuda", 10**8, False),
        (T4, "cuda", 10**8, True),
        (H100, "cpu", 10**12, False),
    ],
)
def test_only_a_long_run_on_a_gpu_repays_it(card, device, tokens, expected):
    with GPU.without_computing():
        model = large_model(1)
    GPU.card = card
    assert compiling.is_worth_compiling(model, tokens, torch.device(device)) == expected


@pytest.mark.parametrize(
    ("seconds_to_repay", "flags", "expected"),
    [(0, [], True), (0, ["--torch_compile", "false"], False), (400, [], False)],
)
def test_the_flag_decides_and_otherwise_the_length_of_the_run(
    seconds_to_repay, flags, expected, model_folder, tmp_path, monkeypatch
):
    def failing(*_):
        raise RuntimeError("the pretend GPU has no Triton")

    torch.compiler.reset()
    monkeypatch.setattr(compiling, "SECONDS_TO_REPAY", seconds_to_repay)
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda x: x if callable(x) else failing)
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "say", "completion": "yes"}))
    paths = f"--model {model_folder} --data {tmp_path}/data.jsonl --output_dir {tmp_path}/out"
    told = []
    monkeypatch.setattr(compiling.warnings, "warn", lambda text, *_, **__: told.append(str(text)))
    assert main(["train", "lora", *paths.split(), *flags]) == 0
    assert any("compiling failed" in text for text in told) == expected


def test_compiling_leaves_fp32_products_exact(tmp_path):
    args = arguments(tmp_path, use_cpu=False, torch_compile=True)
    assert args.tf32 is False and torch.backends.cuda.matmul.fp32_precision != "tf32"
