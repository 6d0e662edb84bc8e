"""Tests that compile Inductor's real Triton kernels for a card, and interpret them.

python -m tests.pretend_gpu.real_kernels          # all tests, on four cards
python -m tests.pretend_gpu --sm 86 pytest tests/pretend_gpu/real_kernels -k quick
"""
