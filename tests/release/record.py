"""Records tiny training runs of a release, and what that release offers.

Run it with the release on the path, and keep the folder that it writes:

    PYTHONPATH=RELEASE_CHECKOUT python tests/release/record.py tests/release/NAME

A recorded folder is never written again, because it stands for the files that users have.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from hf_attn.cli.main import main

WRITTEN_IN = Path("/tmp/hf_attn_release")  # the folder that the runs' files name
KEPT_CHECKPOINT = "checkpoint-2"  # part of the way through the first of two epochs
# Adam's usual epsilon would blow rounding in a near-zero gradient up to a full step.
FLAGS = (
    "--use_cpu --tokens_per_step 100 --num_train_epochs 2 --learning_rate 1e-2 --adam_epsilon 1e-3 "
    "--save_steps 2 --save_total_limit 99 --logging_steps 1 --disable_tqdm true"
)
RUNS = {
    "holdout": "lora --model llama --data repeats.jsonl chats.jsonl --holdout 6 --lora_rank 2",
    "experts": "lora --model mixtral --data chats.jsonl --lora_rank 2",
    "tower_lora": "lora --model qwen3_5 --data chats.jsonl --lora_rank 2",
    "tower_full": "full --model qwen3_5 --data chats.jsonl",
    # Its reference is an adapter, so its checkpoints hold the reference's log-probabilities.
    "dpo": "dpo --model llama --adapter sft --data pairs.jsonl",
}
FINISHED = "lora --model llama --data chats.jsonl --lora_rank 2 --max_steps 2 --merge"  # as `sft`
SPECIAL = ["<pad>", "<s>", "</s>"]
PIECES = [*SPECIAL, *"abcdefghijklmnopqrstuvwxyz0123456789ĠĊ"]
SIZES = {
    "vocab_size": len(PIECES),
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 1.0,
        "mrope_section": [2, 1, 1],
    },
}
TOWER = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 16,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
MODELS = {
    "llama": (AutoModelForCausalLM, SIZES),
    "mixtral": (AutoModelForCausalLM, SIZES | {"num_local_experts": 4}),
    "qwen3_5": (
        AutoModelForImageTextToText,
        {"text_config": SIZES | HYBRID, "vision_config": TOWER},
    ),
}


def write_model(family):
    characters = Tokenizer(models.BPE({piece: n for n, piece in enumerate(PIECES)}, []))
    characters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    characters.decoder = decoders.ByteLevel()
    characters.add_special_tokens(SPECIAL)
    template = (
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )
    PreTrainedTokenizerFast(
        tokenizer_object=characters, pad_token="<pad>", eos_token="</s>", chat_template=template
    ).save_pretrained(family)
    auto, settings = MODELS[family]
    torch.manual_seed(0)
    auto.from_config(AutoConfig.for_model(family, **settings)).save_pretrained(family)


def write_data():
    def turns(n):
        answer = " ".join(["yes"] * (n % 3 + 1))
        return [{"role": "user", "content": f"say {n}"}, {"role": "assistant", "content": answer}]

    files = {
        "chats.jsonl": [
            {"messages": turns(n) + (turns(n + 1) if n % 4 == 0 else [])} for n in range(12)
        ],
        "repeats.jsonl": [{"messages": turns(n % 4 + 1)} for n in range(12)],
        "pairs.jsonl": [
            {"prompt": f"say {n}", "chosen": "yes" * (n % 3 + 1), "rejected": "no"}
            for n in range(10)
        ],
    }
    for name, rows in files.items():
        Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def train(name, flags):
    recipe, *own = flags.split()
    assert (
        main(["train", recipe, *FLAGS.split(), *own, "--output_dir", str(WRITTEN_IN / name)]) == 0
    )
    for blank_card in Path(name).glob("*/README.md"):
        blank_card.unlink()


def keep_an_early_checkpoint(run):
    """Leaves the run as a kill would, and its final weights beside it."""
    next(run.glob("*model.safetensors")).rename(f"{run}_final.safetensors")
    for path in run.iterdir():
        if path.is_file() and path.name != "settings.yaml":
            path.unlink()
        elif path.is_dir() and path.name != KEPT_CHECKPOINT:
            shutil.rmtree(path)


if __name__ == "__main__":
    import contextlib

    import surface  # the module beside this script, which the release does not have

    WRITTEN_IN.mkdir()
    with contextlib.chdir(WRITTEN_IN):
        described = yaml.safe_dump(surface.describe(), sort_keys=False, default_flow_style=None)
        Path("surface.yaml").write_text(described)
        for family in MODELS:
            write_model(family)
        write_data()
        train("sft", FINISHED)
        Path("sft/loss.png").unlink(missing_ok=True)
        for name, flags in RUNS.items():
            train(name, flags)
            keep_an_early_checkpoint(Path(name))
    shutil.move(WRITTEN_IN, sys.argv[1])
