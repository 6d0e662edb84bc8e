# LoRA on the attention and on every expert of a mixture. The routers stay as they are.
#   hf-attn train moe --model M --data D --output_dir O
# On one small GPU, add --load_in_4bit. To spread the experts over several:
#   torchrun --nproc_per_node 8 -m hf_attn train moe --expert_parallel 8 --model M ...
lora_rank: 32  # shared among the experts that a token passes

tokens_per_step: 16384  # more than for a dense model, as each expert sees only a part of them
share_prefixes: true
learning_rate: 3.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.03  # a share of all steps
num_train_epochs: 2
