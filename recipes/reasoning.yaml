# Conversations whose replies carry reasoning, for templates that drop it from earlier turns.
# Each reply is a sample of its own, and a conversation's samples share their history.
#   hf-attn train reasoning --model M --data chats.jsonl --output_dir O
train_on: each_turn
lora_rank: 16

tokens_per_step: 32768  # counting the history once for each reply
share_prefixes: true  # The history is computed once.
learning_rate: 2.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.03  # a share of all steps
num_train_epochs: 2
