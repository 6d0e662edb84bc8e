# Train every weight. With AdamW that takes 16 bytes a parameter: see fsdp for larger models.
#   hf-attn train full --model M --data D --output_dir O
lora_rank: 0

tokens_per_step: 16384
share_prefixes: true
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.03  # a share of all steps
num_train_epochs: 2
save_total_limit: 2
