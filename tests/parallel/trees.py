"""Random samples whose prefixes are long enough to be worth carrying."""

import random


def deep_tree(seed, count=10):
    """Nested prefixes, twins and strangers. With so few words, unrelated branches end alike."""
    rng, samples = random.Random(seed), []
    for _ in range(count):
        stem = rng.choice([[], *samples * 4])
        stem = stem[: rng.choice([len(stem), 12, 12, rng.randint(0, len(stem))])]
        grown = rng.choice([0, 1, 3, 6]) if len(stem) > 1 else rng.choice([2, 14, 20])
        samples.append(stem + rng.choices(range(3, 7), k=grown))
    return samples
