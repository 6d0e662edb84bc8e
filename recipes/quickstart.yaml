# Teach a small chat model to write docstrings, from Python's own standard library.
# It takes a few minutes at most on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: stdlib-docstrings
output_dir: runs/quickstart

max_samples: 216
holdout: 24

tokens_per_step: 800
share_prefixes: true
learning_rate: 1.0e-3
logging_steps: 8
