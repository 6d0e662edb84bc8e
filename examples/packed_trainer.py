"""`PackedTrainer` on a file. Under torchrun, any number of processes gives the same adapter.

python examples/packed_trainer.py [MODEL] [OUTPUT_DIR] [DATA]
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

import hf_attn

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
output_dir = sys.argv[2] if len(sys.argv) > 2 else "runs/packed_trainer"
source = sys.argv[3] if len(sys.argv) > 3 else "stdlib-docstrings"

set_seed(0)
data = hf_attn.load_samples(source, AutoTokenizer.from_pretrained(name))
base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear"))
arguments = hf_attn.PackedTrainingArguments(
    output_dir,
    tokens_per_step=1024,
    share_prefixes=True,
    overlong="drop",
    max_steps=4,
    learning_rate=1e-3,
    use_cpu=not torch.accelerator.is_available(),
)
trainer = hf_attn.PackedTrainer(model, arguments, train_dataset=data)
metrics = trainer.train().metrics
trainer.save_model()
print(f"{metrics['shared_tokens']} tokens were shared")
