"""A stock Trainer with its usual padding collator, and one added line.

python examples/patch_with_trainer.py [MODEL] [OUTPUT_DIR]
"""

import sys

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

import hf_attn

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
output_dir = sys.argv[2] if len(sys.argv) > 2 else "runs/patch_with_trainer"

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
hf_attn.patch(model)  # the added line

rows = tokenizer(
    [f"{n} factorial is " + " * ".join(map(str, range(1, n + 1))) for n in range(1, 17)]
)
arguments = TrainingArguments(
    output_dir, num_train_epochs=1, per_device_train_batch_size=4, save_strategy="no"
)
data = [{"input_ids": ids, "labels": ids} for ids in rows["input_ids"]]
with hf_attn.observe(model) as forwards:  # optional: shows the real tokens of each forward
    Trainer(
        model, arguments, data_collator=DataCollatorForSeq2Seq(tokenizer), train_dataset=data
    ).train()
print(forwards[0])
