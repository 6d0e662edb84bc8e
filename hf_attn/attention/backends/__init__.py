"""One module a backend. Each lists its kernels, and each kernel says what it cannot do."""
