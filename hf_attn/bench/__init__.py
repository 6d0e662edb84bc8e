"""Benchmarks. Each reports ratios between contenders measured side by side."""
