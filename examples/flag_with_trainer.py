"""Packed fine-tuning with a stock Trainer: one flag and one collator.

python examples/flag_with_trainer.py [MODEL] [OUTPUT_DIR]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import hf_attn

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
output_dir = sys.argv[2] if len(sys.argv) > 2 else "runs/flag_with_trainer"

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(
    name, attn_implementation="hf_attn", dtype=torch.float32
)
texts = ["Counting down: " + ", ".join(map(str, range(n, 0, -1))) + "." for n in range(1, 17)]

trainer = Trainer(
    model=model,
    args=TrainingArguments(
        output_dir, num_train_epochs=1, per_device_train_batch_size=4, save_strategy="no"
    ),
    train_dataset=[tokenizer(text) for text in texts],
    data_collator=hf_attn.PackingCollator(),
)
with hf_attn.observe(model) as forwards:  # optional: shows that packing is active
    trainer.train()
print(forwards[0])
