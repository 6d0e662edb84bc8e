# Continue pretraining on plain text. Documents never attend to each other.
#   hf-attn train pretrain --model M --data "corpus/*.txt" --output_dir O
lora_rank: 0
train_on: all
overlong: split  # A document longer than the context, or than max_length, is cut into pieces.

tokens_per_step: 65536
share_prefixes: true
learning_rate: 5.0e-5
weight_decay: 0.1
adam_beta2: 0.95
lr_scheduler_type: cosine
warmup_steps: 0.03  # a share of all steps
save_total_limit: 2
