"""The commands load each weight in the type that suits the card."""

import json

import pytest
import torch

from hf_attn import PackedTrainer, load_samples
from hf_attn.cli.main import main
from tests.pretend_gpu.device import GPU, H100, T4
from tests.short_runs import load, mean_loss


@pytest.mark.parametrize(
    ("card", "half"), [(H100, torch.bfloat16), (T4, torch.float16)], ids=["H100", "T4"]
)
def test_only_trained_weights_are_in_fp32_and_the_result_can_be_used(
    card, half, model_folder, tokenizer, tmp_path, monkeypatch, capsys
):
    GPU.card, stock, types = card, PackedTrainer.train, set()

    def train(self, *others):
        types.update((weight.requires_grad, weight.dtype) for weight in self.model.parameters())
        return stock(self, *others)

    monkeypatch.setattr(PackedTrainer, "train", train)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d.jsonl").write_text(json.dumps({"prompt": "say", "completion": "yes yes"}))
    flags = "--lora_modules_to_save norm --add_tokens <|im_end|> --max_steps 2 --merge"
    assert main(f"train --model {model_folder} --data d.jsonl --output_dir o {flags}".split()) == 0
    assert types == {(False, half), (True, torch.float32)}
    assert main("generate --model o --prompt hi --max_new_tokens 2".split()) == 0
    capsys.readouterr()
    assert main("eval --model o --data d.jsonl --json".split()) == 0
    expected = mean_loss(load("o/merged"), load_samples("d.jsonl", tokenizer)).item()
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected, rel=2e-2)
