"""Teach a small model that sees to count shapes, and compare its answers on new pictures.

python examples/count_shapes.py [MODEL] [OUTPUT_DIR] [PICTURES]
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

from hf_attn.cli.main import main

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM-256M-Instruct"
folder = Path(sys.argv[2] if len(sys.argv) > 2 else "runs/count_shapes")
pictures = int(sys.argv[3]) if len(sys.argv) > 3 else 60
CELL, GRID = 128, 4
rng = random.Random(0)


def draw(file: Path) -> dict[str, int]:
    """Save a picture with shapes in some cells of a grid, and return how many of each it has."""
    counts = {"red circles": rng.randint(1, 4), "blue squares": rng.randint(1, 4)}
    shapes = [name for name, count in counts.items() for _ in range(count)]
    pen = ImageDraw.Draw(picture := Image.new("RGB", (CELL * GRID, CELL * GRID), "white"))
    for name, cell in zip(shapes, rng.sample(range(GRID**2), len(shapes)), strict=True):
        left, top = (CELL * place + rng.randint(8, 40) for place in divmod(cell, GRID))
        shape = pen.ellipse if name == "red circles" else pen.rectangle
        shape((left, top, left + 80, top + 80), fill=name.split()[0])
    picture.save(file)
    return counts


def write_questions(split: str, count: int) -> Path:
    """Two about each picture. Training computes the picture once for both."""
    (folder / split).mkdir(parents=True, exist_ok=True)
    with (file := folder / f"{split}.jsonl").open("w") as lines:
        for image in (f"{split}/{number}.png" for number in range(count)):
            for name, answer in draw(folder / image).items():
                row = {"image": image, "question": f"How many {name}?", "answer": f"{answer}."}
                print(json.dumps(row), file=lines)
    return file


def hf_attn(*words: object) -> None:
    """As `hf-attn` in a shell. One tile of 512 x 512 pixels is enough for these pictures."""
    if status := main([*map(str, words), "--max_pixels", str((CELL * GRID) ** 2)]):
        sys.exit(status)


def answers_of(name: object, file: Path) -> list[dict[str, str]]:
    flags = ["--generate", "--max_new_tokens", 12, "--answers", file]
    hf_attn("eval", "--model", name, "--data", test, *flags)
    return list(map(json.loads, file.read_text("utf-8").rstrip("\n").split("\n")))


train, test = write_questions("train", pictures), write_questions("test", -(-pictures // 6))
before = answers_of(model, folder / "before.jsonl")
flags = ["--num_train_epochs", 1, "--tokens_per_step", 350, "--learning_rate", 5e-4]
flags += ["--eval_data", test, "--output_dir", folder / "adapter", "--overwrite"]
hf_attn("train", "vision", "--model", model, "--data", train, *flags)
after = answers_of(folder / "adapter", folder / "after.jsonl")
for old, new in zip(before, after, strict=True):
    print(f"right: {old['reference']!r}  before: {old['answer']!r}  after: {new['answer']!r}")
