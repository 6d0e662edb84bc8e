"""Records a release: what it offers, and three tiny training runs that it wrote.

Run it with that release on the path, and keep the folder that it writes:

    PYTHONPATH=RELEASE_CHECKOUT python tests/release/record.py tests/release/0.1.0

A recorded folder is never written again, because it stands for the files that users have.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from hf_attn.cli.main import main

WRITTEN_IN = Path("/tmp/hf_attn_release")  # the folder that the runs' files name
KEPT_CHECKPOINT = "checkpoint-2"  # part of the way through the first of two epochs
# Adam's usual epsilon would blow rounding in a near-zero gradient up to a full step.
FLAGS = (
    "--use_cpu --tokens_per_step 100 --num_train_epochs 2 --learning_rate 1e-2 --adam_epsilon 1e-3 "
    "--holdout 2 --save_steps 2 --save_total_limit 99 --logging_steps 1 --disable_tqdm true"
)
RUNS = {
    "lora": ("chats.jsonl", "--lora_rank 2"),
    "full": ("completions.jsonl", "--group_column topic"),
    "dpo": ("pairs.jsonl", "--lora_rank 2"),
}


def write_model(folder):
    special = ["<pad>", "<s>", "</s>"]
    pieces = [*special, *"abcdefghijklmnopqrstuvwxyz0123456789ĠĊ"]
    characters = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    characters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    characters.decoder = decoders.ByteLevel()
    characters.add_special_tokens(special)
    template = (
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )
    PreTrainedTokenizerFast(
        tokenizer_object=characters, pad_token="<pad>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(pieces),
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=256,
        initializer_range=0.2,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)


def write_data(folder):
    def turns(n):
        answer = " ".join(["yes"] * (n % 3 + 1))
        return [{"role": "user", "content": f"say {n}"}, {"role": "assistant", "content": answer}]

    files = {
        "chats.jsonl": [
            {"messages": turns(n) + (turns(n + 1) if n % 4 == 0 else [])} for n in range(12)
        ],
        "completions.jsonl": [
            {"prompt": f"say {n // 2}", "completion": "no" * (n % 4 + 1), "topic": n // 2}
            for n in range(16)
        ],
        "pairs.jsonl": [
            {"prompt": f"say {n}", "chosen": "yes" * (n % 3 + 1), "rejected": "no"}
            for n in range(10)
        ],
    }
    for name, rows in files.items():
        (folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def write_run(recipe, data, flags):
    """Trains to the end, and leaves an early checkpoint beside the final weights."""
    run = WRITTEN_IN / recipe
    paths = f"--model {WRITTEN_IN}/model --data {WRITTEN_IN}/{data} --output_dir {run}"
    assert main(["train", recipe, *f"{paths} {FLAGS} {flags}".split()]) == 0
    next(run.glob("*model.safetensors")).rename(WRITTEN_IN / f"{recipe}_final.safetensors")
    for path in run.iterdir():
        if path.is_file() and path.name != "settings.yaml":
            path.unlink()
        elif path.is_dir() and path.name != KEPT_CHECKPOINT:
            shutil.rmtree(path)
    (run / KEPT_CHECKPOINT / "README.md").unlink(missing_ok=True)  # peft's blank model card


if __name__ == "__main__":
    import surface  # the module beside this script, which the release does not have

    WRITTEN_IN.mkdir()
    described = yaml.safe_dump(surface.describe(), sort_keys=False, default_flow_style=None)
    (WRITTEN_IN / "surface.yaml").write_text(described)
    write_model(WRITTEN_IN / "model")
    write_data(WRITTEN_IN)
    for recipe, (data, flags) in RUNS.items():
        write_run(recipe, data, flags)
    shutil.move(WRITTEN_IN, sys.argv[1])
