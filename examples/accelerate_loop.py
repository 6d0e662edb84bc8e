"""A plain accelerate loop over `PackedLoader`, with a checkpoint that any rank count resumes.

torchrun --nproc_per_node 2 examples/accelerate_loop.py [MODEL] [OUTPUT_DIR]
"""

import sys

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_attn

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
output_dir = sys.argv[2] if len(sys.argv) > 2 else "runs/accelerate_loop"

accelerator = Accelerator(cpu=not torch.accelerator.is_available())
texts = [f"Counting to {n}: " + ", ".join(map(str, range(1, n + 1))) for n in range(1, 17)]
data = AutoTokenizer.from_pretrained(name)(texts)["input_ids"]

model = hf_attn.patch(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
model, optimizer = accelerator.prepare(model, optimizer)
loader = hf_attn.PackedLoader(data, model, accelerator, tokens_per_step=256)
accelerator.register_for_checkpointing(loader)

for epoch in range(2):
    for step in loader:
        for batch, weight in step.accumulate(model):
            accelerator.backward(model(**batch).loss * weight)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"epoch {epoch}: {step.metadata}")
accelerator.save_state(output_dir)
