# The full recipe with weights, gradients and optimizer sharded over the GPUs.
#   torchrun --nproc_per_node 8 -m hf_attn train fsdp --model M --data D --output_dir O
lora_rank: 0
shard: true

tokens_per_step: 65536
share_prefixes: true
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.03  # a share of all steps
num_train_epochs: 2
save_total_limit: 2

# Without this, each GPU keeps whole gradients between the forwards of a step.
accelerator_config: {gradient_accumulation_kwargs: {sync_each_batch: true}}
