"""Benchmarks. Each is a function of the `Setup` that yields tables of contenders side by side."""

# Each is imported only when it runs, since some need libraries that the others do without.
BENCHMARKS = {
    "attention": "operators:bench_attention",
    "training": "training_speed:bench_training",
    "prefixes": "training_speed:bench_prefixes",
    "planner": "many_ranks:bench_planner",
    "decoding": "model_calls:bench_decoding",
    "episodes": "training_speed:bench_episodes",
    "experts": "training_speed:bench_experts",
    "images": "training_speed:bench_images",
    "dpo": "training_speed:bench_dpo",
    "patch": "model_calls:bench_patch",
    "top_k": "model_calls:bench_top_k",
    "loss": "operators:bench_loss",
    "grids": "operators:bench_grids",
    "long": "many_ranks:bench_long",
    "loading": "data_loading:bench_loading",
}
USUAL_BENCHMARKS = ("attention", "training", "prefixes", "planner", "decoding")
