"""Benchmarks. Each reports ratios between contenders measured side by side."""

import pkgutil
from collections.abc import Iterator

from hf_attn.bench.measure import Table
from hf_attn.bench.setup import Setup

# Each is imported only when it runs, since `loading` needs libraries that the others do without.
USUAL_BENCHMARKS = {
    "attention": "operators:bench_attention",
    "training": "training_speed:bench_training",
    "prefixes": "training_speed:bench_prefixes",
    "planner": "many_ranks:bench_planner",
    "decoding": "model_calls:bench_decoding",
}
OTHER_BENCHMARKS = {
    "patch": "model_calls:bench_patch",
    "loss": "operators:bench_loss",
    "dpo": "training_speed:bench_dpo",
    "long": "many_ranks:bench_long",
    "grids": "operators:bench_grids",
    "loading": "data_loading:bench_loading",
    "top_k": "model_calls:bench_top_k",
    "experts": "experts:bench_experts",
    "images": "images:bench_images",
}
BENCHMARKS = USUAL_BENCHMARKS | OTHER_BENCHMARKS


def run_benchmark(name: str, setup: Setup) -> Iterator[Table]:
    """The tables of one benchmark, each as soon as it is measured."""
    yield from pkgutil.resolve_name(f"{__name__}.{BENCHMARKS[name]}")(setup)
