# Direct preference optimisation on rows of prompt, chosen and rejected.
# The reference is the same model with its adapter switched off.
#   hf-attn train dpo --model M --data pairs.jsonl --output_dir O
objective: dpo
dpo_beta: 0.1
lora_rank: 16

tokens_per_step: 8192  # counting both sides of each pair
share_prefixes: true  # A pair's prompt is computed once.
learning_rate: 5.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.1  # a share of all steps
