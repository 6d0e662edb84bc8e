# LoRA on all linear layers: the usual choice for chats and instructions.
#   hf-attn train lora --model M --data D --output_dir O
lora_rank: 16

tokens_per_step: 4096  # about 30 short chats
share_prefixes: true
learning_rate: 3.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.03  # a share of all steps
num_train_epochs: 2
