# LoRA over weights quantised to 4 bits, for the least memory. Needs hf-attn[qlora].
#   hf-attn train qlora --model M --data D --output_dir O
load_in_4bit: true
lora_rank: 16

tokens_per_step: 4096
share_prefixes: true
learning_rate: 3.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.03  # a share of all steps
num_train_epochs: 2
