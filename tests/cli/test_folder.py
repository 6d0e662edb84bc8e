"""A run never loses work: neither its own, nor another run's, nor the user's files."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock, Timeout
from huggingface_hub import HfApi
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from safetensors.torch import load_file

from hf_attn import PackedTrainer
from hf_attn.cli.main import main
from hf_attn.runs import result
from tests.cli.support import contents

RESUME = ["--resume_from_checkpoint", "last"]
OUT = Path("out")


def test_a_run_holds_its_folder_and_a_second_one_is_refused(run, monkeypatch, capsys):
    lock, stock = FileLock(OUT / f"{result.TEMPORARY}lock", blocking=False), PackedTrainer.evaluate

    def evaluate(self, *others):  # which comes before the training, and after the saving
        with pytest.raises(Timeout):
            lock.acquire()
        return stock(self, *others)

    monkeypatch.setattr(PackedTrainer, "evaluate", evaluate)
    assert run("--max_steps 1") == 0
    with lock:
        before = contents(OUT)
        assert run("--overwrite") == main(["train", "out/settings.yaml", *RESUME]) == 2
        assert contents(OUT) == before
    assert capsys.readouterr().err.count("out is in use by another run") == 2


def test_merge_keeps_out_of_a_folder_that_is_in_use_or_not_empty(model_folder, tmp_path, capsys):
    command = ["merge", "--model", model_folder, "--output_dir", str(tmp_path)]
    with FileLock(tmp_path / f"{result.TEMPORARY}lock"):
        assert main(command) == 2 and "in use" in capsys.readouterr().err
    (tmp_path / "notes.txt").touch()
    assert main(command) == 2 and "is not empty" in capsys.readouterr().err


def test_overwrite_removes_all_of_the_earlier_run_and_nothing_else(run, tmp_path):
    assert run("--max_steps 3 --merge --output_dir out") == 0
    assert run("--max_steps 1 --lora_rank 0 --output_dir fresh") == 0
    shutil.copytree(OUT / "checkpoint-3", OUT / "checkpoint-best")
    names = "merged/all.jsonl model_v1.safetensors model.safetensors.bak checkpoint-3/notes.txt"
    (OUT / "loss.png").unlink()
    for name in [*names.split(), "README.md", "loss.png", "vocab.json", "merged/tokenizer.model"]:
        with (OUT / name).open("a") as file:
            file.write("mine")
    mine = {k: v for k, v in contents(OUT).items() if v.endswith(b"mine") or "best" in str(k)}
    assert run("--max_steps 1 --lora_rank 0 --overwrite --save_total_limit 1") == 0
    assert mine.items() <= contents(OUT).items()
    assert contents(OUT).keys() == contents(Path("fresh")).keys() | mine.keys()


def test_overwrite_refuses_to_remove_its_own_inputs_or_anothers_model(run, model_folder, capsys):
    assert run("--max_steps 1") == 0
    before = contents(OUT)
    for flags in ("--adapter out", "--chat_template out/tokenizer.json"):
        assert run(f"--overwrite {flags}") == 2
        assert f"this run's {flags.split()[0]}" in capsys.readouterr().err
    assert contents(OUT) == before
    shutil.copytree(model_folder, "theirs")
    Path("notes").mkdir()
    Path("notes/settings.yaml").write_text("theme: dark")
    for folder in ("theirs", "notes"):
        before = contents(Path(folder))
        assert run(f"--overwrite --output_dir {folder}") == 2 and contents(Path(folder)) == before
        assert "was not written by a run" in capsys.readouterr().err


def test_the_limit_keeps_the_last_checkpoints_and_the_best(run):
    assert run("--max_steps 4 --save_steps 1 --save_total_limit 2") == 0
    assert sorted(x.name for x in OUT.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]
    best = "--holdout 2 --eval_steps 1 --load_best_model_at_end --greater_is_better true"
    assert run(f"--max_steps 3 --save_steps 1 --save_total_limit 1 --overwrite {best}") == 0
    assert sorted(x.name for x in OUT.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]


@pytest.mark.parametrize("flags", ["--save_steps 1 --save_total_limit 1", "--save_steps 500"])
def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_a_checkpoint(flags, run, capsys):
    assert run(f"--max_steps 8 --learning_rate 1e25 {flags}") == 1
    assert re.search(r"step \d is NaN or infinite.*data.jsonl, line \d", capsys.readouterr().err)
    [checkpoint] = OUT.rglob("*.safetensors")
    assert checkpoint.parent != OUT
    assert all(weight.isfinite().all() for weight in load_file(checkpoint).values())


def test_a_last_step_that_breaks_the_model_fails_the_run(run, capsys):
    assert run("--max_steps 1 --learning_rate 1e30 --optim sgd --lora_rank 0") == 1
    assert "after step 1, the last, is NaN" in capsys.readouterr().err


def test_a_merged_model_that_is_left_behind_is_named(run, capsys):
    assert run("--max_steps 1 --merge") == 0 and "earlier model" not in capsys.readouterr().err
    assert run("--max_steps 2 --resume_from_checkpoint last --merge false") == 0
    assert "out/merged holds an earlier model" in capsys.readouterr().err


def test_a_finished_run_trains_no_further(run):
    assert run("--lr_scheduler_type constant --max_steps 3") == 0
    before = contents(OUT)
    (OUT / "adapter_model.safetensors").unlink()
    assert main(["train", "out/settings.yaml", *RESUME]) == 0
    after, weights = contents(OUT), Path("adapter_model.safetensors")
    assert after.keys() == before.keys() and after[weights] == before[weights]


def test_a_copied_or_moved_run_goes_on_where_it_now_is(run, capsys):
    assert run("--save_steps 1") == 0
    original = contents(OUT)
    shutil.copytree(OUT, "copy")
    shutil.rmtree("copy/checkpoint-2")
    assert main(["train", "copy/settings.yaml", "--overwrite"]) == 2
    assert "which one to overwrite" in capsys.readouterr().err
    assert main(["train", "copy/settings.yaml", *RESUME]) == 0
    assert Path("copy/checkpoint-2").exists() and contents(OUT) == original
    OUT.rename("moved")
    resume = ["--resume_from_checkpoint", "moved/checkpoint-1"]
    assert main(["train", "moved/settings.yaml", *resume]) == 0 and not OUT.exists()


def test_a_result_without_checkpoints_is_not_trained_anew(run, capsys):
    assert run("--save_strategy no") == 0
    assert main(["train", "out/settings.yaml", *RESUME]) == 2
    assert "no whole checkpoint" in capsys.readouterr().err


def test_a_kill_or_a_full_disk_while_saving_leaves_a_run_that_resumes(given, tmp_path):
    flags = "--max_steps 3 --save_steps 1 --save_total_limit 1 --lora_dropout 0.1".split()
    script = [sys.executable, "-m", "tests.cli.crashes", "3", "0", tmp_path / "broken_run"]
    ended = subprocess.run([*script, *given, *flags], capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr
    assert re.findall(r"ended with (\S+),", ended.stdout) == ["-9", "1", "-25"]


def test_a_kill_at_any_point_of_publishing_leaves_the_old_result_or_the_new(tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def publish(folder, files):
        with result.locked(folder), result.publishing(folder, result.Result()) as staging:
            for name, text in files.items():
                (staging / name).parent.mkdir(exist_ok=True)
                (staging / name).write_text(text)

    def fatal(action, calls_left):
        def act(*given, **named):
            if next(calls_left, None) is None:
                raise Killed
            return action(*given, **named)

        return act

    def held(folder):
        files = contents(folder).items()
        return {str(k): v.decode() for k, v in files if "hf_attn_" not in str(k)}

    old = {"config.json": "old", "a.safetensors": "old", "b.safetensors": "old", "same": "x"}
    new = {"config.json": "new", "a.safetensors": "new", "inner/c": "new", "same": "x"}
    outcomes = []
    for calls in range(11):
        publish(folder := tmp_path / str(calls), old)
        calls_left = iter(range(calls))
        with monkeypatch.context() as doomed, pytest.raises(Killed):
            for name in ("rename", "replace", "unlink"):
                doomed.setattr(Path, name, fatal(getattr(Path, name), calls_left))
            publish(folder, new)
            raise Killed
        assert "config.json" not in held(folder) or held(folder) in (old, new)
        with result.locked(folder):
            outcomes.append(held(folder))
        assert len(result.Result.read(folder).unchanged_files(folder)) == 4
    assert outcomes == [old] + [new] * 10


def test_a_failed_overwrite_keeps_the_earlier_result_and_its_settings(run):
    assert run("--max_steps 1 --merge --save_strategy no") == 0
    before = contents(OUT)
    assert run("--overwrite --max_steps 8 --learning_rate 1e25 --save_strategy no") == 1
    after = contents(OUT)
    assert after[Path("settings.earlier.yaml")] == before.pop(Path("settings.yaml"))
    assert [name for name in before if after[name] != before[name]] == [Path(result.RECORD)]
    assert run("--overwrite --max_steps 1") == 0
    assert not (OUT / "settings.earlier.yaml").exists() and not (OUT / "merged").exists()


def test_no_run_touches_a_users_model_or_what_a_link_leads_to(run, capsys):
    assert run("--max_steps 1 --merge") == 0
    (OUT / "merged").rename("published")
    (OUT / "merged").symlink_to("../published")
    published = contents(Path("published"))
    assert run("--max_steps 1 --overwrite --merge") == 2 and run("--max_steps 1 --overwrite") == 0
    assert contents(Path("published")) == published
    (OUT / "merged").unlink()
    assert main("merge --model out --output_dir out/merged".split()) == 0
    before = contents(OUT)
    assert main(["train", "out/settings.yaml", *RESUME, "--merge"]) == 2 and contents(OUT) == before
    assert capsys.readouterr().err.count("is in the way") == 2


def test_a_resume_keeps_the_flags_that_it_is_not_given_again(given, run, capsys):
    flags = "--tokens_per_step 150 --num_train_epochs 1 --max_grad_norm 0.1 --save_steps 1".split()
    assert main(["train", "lora", *given, *flags]) == 0
    unbroken = contents(OUT)
    for place in OUT.glob("checkpoint-[2-9]"):
        shutil.rmtree(place)
    assert main(["train", "lora", *given, *RESUME]) == 0
    weights = Path("adapter_model.safetensors")
    assert contents(OUT).keys() == unbroken.keys() and contents(OUT)[weights] == unbroken[weights]
    assert main(["train", "full", *given, *RESUME]) == 2
    assert "lora_rank was 16 and is now 0" in capsys.readouterr().err


@pytest.mark.parametrize("remote_card", [None, "Written by the user."])
def test_a_push_holds_the_result_and_nothing_private(remote_card, run, monkeypatch, tmp_path):
    uploads, deleted, tokens = {}, [], set()
    remote = ["model.safetensors", "training_args.bin", "tokenizer.json", "notes.md"]

    def create_commit(api, *, operations, **_):
        tokens.add(api.token)
        deleted.extend(x.path_in_repo for x in operations if not hasattr(x, "as_file"))
        for operation in (x for x in operations if hasattr(x, "as_file")):
            with operation.as_file() as file:
                uploads[operation.path_in_repo] = file.read()

    def download(*_, **__):
        if remote_card is None:
            raise EntryNotFoundError("README.md")
        Path("remote.md").write_text(remote_card)
        return "remote.md"

    monkeypatch.setattr(HfApi, "create_repo", lambda _, name, **__: SimpleNamespace(repo_id=name))
    monkeypatch.setattr(HfApi, "create_commit", create_commit)
    monkeypatch.setattr(HfApi, "hf_hub_download", download)
    monkeypatch.setattr(HfApi, "list_repo_files", lambda *_, **__: remote)
    OUT.mkdir()
    (OUT / "customers.jsonl").write_text("private")
    assert run("--max_steps 1 --overwrite --push_to_hub --hub_token made_up") == 0
    assert tokens == {"made_up"} and b"made_up" not in b"".join(contents(OUT).values())
    assert uploads.keys() - {"README.md", "loss.png"} == {
        *("adapter_config.json", "adapter_model.safetensors", "generation_config.json"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    assert deleted == ["model.safetensors", "training_args.bin"]
    assert ("README.md" in uploads) == (remote_card is None)
    assert str(tmp_path.parent).encode() not in b"".join(uploads.values())


def test_a_failure_after_the_last_step_leaves_the_trained_weights(run, monkeypatch):
    monkeypatch.setattr("hf_attn.runs.saving.predict", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run("--max_steps 1 --save_strategy no")
    [kept] = OUT.rglob("*.safetensors")
    assert kept.parent.name.startswith("unverified-") and load_file(kept)


def test_a_resume_obeys_a_new_length_and_refuses_what_it_could_not_obey(run, capsys):
    assert run("--max_steps 1 --output_dir a") == run("--max_steps 2 --output_dir b") == 0
    assert run("--max_steps 1 --adapter a --holdout 2") == 0
    resume = ["train", "out/settings.yaml", *RESUME]
    for flags in ("--adapter b", "--early_stopping_patience 1"):
        assert main([*resume, *flags.split()]) == 2 and "cannot resume" in capsys.readouterr().err
    assert main([*resume, "--num_train_epochs", "2"]) == 0 and (OUT / "checkpoint-4").exists()


def test_a_hub_that_cannot_be_reached_is_a_short_error(run, monkeypatch, capsys):
    def create_repo(*_, **__):
        raise HfHubHTTPError.__bases__[0]("no connection")

    monkeypatch.setattr(HfApi, "create_repo", create_repo)
    assert run("--push_to_hub") == 2 and "cannot push to out" in capsys.readouterr().err
