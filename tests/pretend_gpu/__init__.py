"""A pretend CUDA device for a CPU-only build of torch.

Its tensors say `cuda` and hold real values in host memory. Device checks, CUDA autocast, autograd
and the choice of attention kernel therefore take their real branches. It counts launches, uploads,
waits and bytes, and it runs out of memory. It runs no CUDA kernel and no NCCL, and it measures no
time. Inductor can plan kernels for it (see `inductor.py`). With `--sm`, it generates real Triton
kernels for that card, which are compiled and then interpreted (see `triton_driver.py`).

It must be installed before torch is imported, so it takes a process of its own, and g++:

    python -m tests.pretend_gpu pytest tests/pretend_gpu/cases
    python -m tests.pretend_gpu hf_attn train lora --model M --data D --output_dir O
    python -m tests.pretend_gpu script.py
    python -m tests.pretend_gpu --sm 86 script.py

Code in that process steers it through `tests.pretend_gpu.device.GPU`.
"""
