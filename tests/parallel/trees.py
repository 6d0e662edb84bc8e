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


def tree_of_pairs(seed, count=6):
    """Pairs whose prompts form a tree. Answers are short or long, and some begin alike."""
    rng, rows = random.Random(seed), []
    for prompt in deep_tree(seed, count):
        chosen = rng.choices(range(3, 7), k=rng.choice([1, 3, 25]))
        rejected = chosen[: rng.choice([0, 0, 2])] + rng.choices(range(3, 7), k=rng.choice([1, 18]))
        rows.append({})
        for side, answer in (("chosen", chosen), ("rejected", rejected)):
            rows[-1][f"{side}_input_ids"] = prompt + answer
            rows[-1][f"{side}_labels"] = [-100] * len(prompt) + answer
    return rows


def episode(turns, seed=0, prompt=9, asked=5, reasoned=4, answered=2):
    """A sample for each turn. Its history holds the earlier answers, without their reasoning."""
    rng, rows = random.Random(seed), []
    history = rng.choices(range(5, 100), k=prompt)
    for _ in range(turns):
        history = history + rng.choices(range(5, 100), k=asked)
        answer = [4, *rng.choices(range(5, 100), k=answered - 1)]
        reply = [3, *rng.choices(range(5, 100), k=reasoned - 1), *answer]
        rows.append({"input_ids": history + reply, "labels": [-100] * len(history) + reply})
        history = history + answer
    return rows


def distinct_tokens(samples):
    return len({tuple(ids[:stop]) for ids in samples for stop in range(1, len(ids) + 1)})
