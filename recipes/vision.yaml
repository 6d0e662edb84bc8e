# LoRA on chats with images. The vision tower stays frozen, unless you add --train_vision.
#   hf-attn train vision --model M --data D --output_dir O
lora_rank: 16

tokens_per_step: 8192  # about 8 chats, as an image takes hundreds of tokens
share_prefixes: true  # Questions about one image in a step share its tokens and the tower's pass.
learning_rate: 2.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.03  # a share of all steps
num_train_epochs: 2
