# Teach a small chat model to write docstrings, from Python's own standard library.
# About three minutes on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: stdlib-docstrings
output_dir: runs/quickstart

max_samples: 216
holdout: 24

per_device_train_batch_size: 6
learning_rate: 1.0e-3
logging_steps: 8
