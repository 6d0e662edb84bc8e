"""A loss of one's own: supervised tuning in which each sample has a weight.

python examples/own_loss.py [MODEL] [OUTPUT_DIR]
"""

import sys

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_attn

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
output_dir = sys.argv[2] if len(sys.argv) > 2 else "runs/own_loss"

tokenizer = AutoTokenizer.from_pretrained(name)
weights = {"Paris is the capital of France.": 1.0, "Paris is quite a big town.": 0.2}
rows = [{"input_ids": tokenizer.encode(text), "weight": weights[text]} for text in weights]


def weighted(logprobs: Tensor, columns: dict[str, Tensor]) -> Tensor:
    return -logprobs * columns["weight"]


model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
arguments = hf_attn.PackedTrainingArguments(
    output_dir,
    keep_columns=["weight"],
    max_steps=4,
    save_strategy="no",
    use_cpu=not torch.accelerator.is_available(),
)
trainer = hf_attn.PackedTrainer(model, arguments, train_dataset=rows, token_loss=weighted)
print(f"mean weighted loss: {trainer.train().training_loss:.3f}")
