"""Each command on chats with images."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import PeftModel
from safetensors.torch import load_file

from hf_attn.cli.main import main
from tests.images.support import (
    CHATS,
    alone,
    assert_stepped,
    chat,
    checkpoint,
    eager,
    loss_alone,
    processor_of,
    write,
)
from tests.short_runs import torchrun

SGD = "--optim sgd --learning_rate 1 --max_grad_norm 0 --warmup_steps 0 --tokens_per_step 99999"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        capsys.readouterr()
        assert main(line.split()) == status
        return capsys.readouterr()[bool(status)]

    return run


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_an_adapter_on_tower_and_decoder_merges_and_answers(family, command, tmp_path):
    base, data = checkpoint(family), write(tmp_path, CHATS)
    flags = "--max_steps 3 --learning_rate 1e-2 --train_vision --merge"
    command(f"train vision --model {base} --data {data} --output_dir o {flags}")
    learnt = [name for name, x in load_file("o/adapter_model.safetensors").items() if x.any()]
    assert any("vis" in name and "lora_B" in name for name in learnt)
    merged, processor = eager("o/merged"), transformers.AutoProcessor.from_pretrained("o/merged")
    loss = loss_alone(merged, processor, CHATS).item()
    assert loss < loss_alone(eager(base), processor, CHATS).item() - 0.1

    flags = "--json --generate --max_new_tokens 6 --answers answers.jsonl"
    assert json.loads(command(f"eval --model o --data {data} {flags}"))["loss"] == pytest.approx(
        loss, 1e-4
    )
    prompt = alone(processor, CHATS[1][:1], prompt=True)
    ids = merged.generate(**prompt, max_new_tokens=6, do_sample=False)[
        0, prompt.input_ids.shape[1] :
    ]
    expected = processor.decode(ids).partition("<|im_end|>")[0]
    assert json.loads((tmp_path / "answers.jsonl").read_text().split("\n")[1])["answer"] == expected
    flags = "--image b.png --prompt What? --temperature 0 --max_new_tokens 6"
    printed = re.sub(
        r"\\x(..)", lambda x: chr(int(x[1], 16)), command(f"generate --model o {flags}")
    )
    assert printed == f"{expected}\n"


def test_dpo_tells_pairs_apart_by_their_images(command, tmp_path):
    """Its reference is kept by content, and these two pairs differ only in their pictures."""
    records = [
        {"prompt": "What?", "chosen": "Yes.", "rejected": "No.", "image": f"{x}.png"} for x in "ab"
    ]
    base, data = checkpoint(), write(tmp_path, records)
    flags = f"--lora_rank 0 --max_steps 1 --max_tokens 30 {SGD}"
    command(f"train dpo --model {base} --data {data} --output_dir o {flags}")
    stock, margins = eager(base), []
    for part in (stock.model.vision_model, stock.model.connector):
        part.requires_grad_(False)
    for name in "ab":
        sides = []
        for answer in ("Yes.", "No."):
            messages = chat(f"{{{name}}}What?", answer)
            start = alone(processor_of(), messages[:1], prompt=True).input_ids.shape[1]
            inputs = alone(processor_of(), messages)
            logits, ids = stock(**inputs).logits[0, start - 1 : -1], inputs.input_ids[0, start:]
            sides.append(-F.cross_entropy(logits, ids, reduction="sum"))
        margins.append(sides[0] - sides[1])
    margins = torch.stack(margins)
    (-F.logsigmoid(0.1 * (margins - margins.detach())).mean()).backward()
    assert_stepped(eager("o").state_dict(), stock)


def test_a_run_resumes_exactly_but_not_on_other_pictures(command, tmp_path):
    data = write(tmp_path, CHATS)
    flags = "--max_steps 3 --save_steps 1 --tokens_per_step 150 --max_pixels 64"
    command(f"train vision --model {checkpoint()} --data {data} --output_dir o {flags}")
    whole = load_file("o/adapter_model.safetensors")
    assert not any("vision" in name for name in whole)
    resume = "train o/settings.yaml --resume_from_checkpoint o/checkpoint-1"
    command(resume)
    torch.testing.assert_close(load_file("o/adapter_model.safetensors"), whole)
    adapted = PeftModel.from_pretrained(eager(checkpoint()), "o")
    unbounded = loss_alone(adapted, processor_of(), CHATS).item()
    loss = json.loads(command(f"eval --model o --data {data} --json"))["loss"]
    assert loss != pytest.approx(unbounded, 1e-4)  # It keeps the run's bound.
    (tmp_path / "a.png").write_bytes((tmp_path / "b.png").read_bytes())
    assert "the data has changed" in command(resume, status=2)


def test_inspect_counts_a_shared_image_once(command, tmp_path):
    data = write(tmp_path, [CHATS[0], CHATS[3]])
    report = json.loads(command(f"inspect vision --model {checkpoint()} --data {data} --json"))
    first, second = (alone(processor_of(), x).input_ids[0].tolist() for x in (CHATS[0], CHATS[3]))
    assert report["tokens"] == len(first + second) and report["images"] == 1
    assert "<image>*4" in report["samples"][0]["spans"][0]["text"]
    common = next(n for n, token in enumerate(first) if token != second[n])
    assert report["plan"]["shared_tokens"] == common


def test_a_processor_is_needed_only_for_images(command, tmp_path, monkeypatch, model_folder):
    def lacking(*_, **__):
        raise ImportError("It requires the Torchvision library.")

    base = checkpoint()
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", lacking)
    command(f"inspect --model {base} --data {write(tmp_path, CHATS[2:3])}")
    data = write(tmp_path, CHATS)
    assert "hf-attn[vision]" in command(f"inspect --model {base} --data {data} --skip_bad_rows", 2)
    assert "reads only text" in command(f"inspect --model {model_folder} --data {data}", 2)
    assert "sees images" in command(f"generate --model {model_folder} --image a.png", 2)


def test_the_benchmark_agrees_with_trl(command):
    flags = "--rounds 1 --json"
    tables = json.loads(command(f"bench images --model {checkpoint()} {flags}"))["tables"]
    assert [len(table["rows"]) for table in tables] == [3, 3]


def test_sharded_ranks_take_the_exact_step_when_one_has_no_image(tmp_path):
    chats = [CHATS[0], CHATS[3], chat("Hello" * 30, "Hello.")]
    line = f"train --model {checkpoint('gemma3')} --data {write(tmp_path, chats)} {SGD} --shard"
    line += f" --lora_rank 0 --train_vision --max_steps 1 --use_cpu --output_dir {tmp_path}/o"
    ended = torchrun(2, "hf_attn", *line.split())
    assert ended.returncode == 0, ended.stderr[-4000:]
    stock = eager(checkpoint("gemma3"))
    loss_alone(stock, processor_of("gemma3"), chats).backward()
    assert_stepped(eager(tmp_path / "o").state_dict(), stock)
