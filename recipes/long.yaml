# LoRA on samples of tens to hundreds of thousands of tokens.
#   hf-attn train long --model M --data D --output_dir O
#   torchrun --nproc_per_node 8 -m hf_attn train long --model M --data D --output_dir O
lora_rank: 16

# A sample that still does not fit its GPU runs in tiles, with its layers' inputs in host memory.
gradient_checkpointing: true
context_parallel: true  # With several processes, a long sample is cut over them.

tokens_per_step: 131072
learning_rate: 2.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.03  # a share of all steps
num_train_epochs: 2
