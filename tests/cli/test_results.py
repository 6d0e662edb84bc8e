"""The model that a run leaves is the one that it trained, in its base's own folder."""

import json
import os
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import normalizers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

from hf_attn.checks.tiny import random_model, shrink
from hf_attn.cli.main import main
from hf_attn.models.parts import auto_class
from hf_attn.runs import adapters, base_model, saving, weights
from hf_attn.runs.config import RunConfig
from hf_attn.runs.merge import check_mergeable
from tests.cli.support import contents, write
from tests.helpers import tiny_config
from tests.short_runs import assert_same_weights, load
from tools.sweep.job import KINDS, check_job

IDS = torch.arange(3, 30)[None]
MERGE = "merge --model out --output_dir merged".split()


@pytest.fixture
def save_base(tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(family="llama", dtype=torch.float32, shard="1GB", **changes):
        config = tiny_config(
            family, **{"max_position_embeddings": 256, "eos_token_id": 2} | changes
        )
        random_model(config, "eager").to(dtype).save_pretrained("base", max_shard_size=shard)
        tokenizer.save_pretrained("base")

    return save


def tensors(folder):
    return {k: x for file in Path(folder).glob("*.safetensors") for k, x in load_file(file).items()}


def rewrite(file, change):
    save_file(change(load_file(file)), file, {"format": "pt"})


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def assert_same_logits(found, expected):
    torch.testing.assert_close(logits(found), logits(expected), rtol=1e-4, atol=1e-4)


def adapter_by_peft(settings, model=None, size=0.05):
    adapted = get_peft_model(model or load(Path("base").absolute(), dtype=torch.float32), settings)
    for weight in adapted.parameters():
        weight.data += size * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained("out")
    return adapted


def kept_share(base, saved, exact):
    """How much of the exact change the saved weights have."""
    wanted, found = (
        torch.cat([(x[key].double() - base[key].double()).flatten() for key in base])
        for x in (exact, saved)
    )
    return (found @ wanted / (wanted @ wanted)).item()


@pytest.mark.parametrize("name", KINDS)
def test_the_whole_job_on_each_kind_of_model(name):
    assert check_job(name) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_the_mean_and_leaves_exact_values_alone(dtype):
    exact = torch.tensor([0.0, 1.0, -1.0, 3e-3, -200.0]).to(dtype).float()
    step = exact.abs().clamp(min=1e-3) * torch.finfo(dtype).eps
    for nudge in (-0.1, 0.0, 0.1):
        wanted = exact + nudge * step
        rounded = weights.round_stochastically(wanted.expand(20_000, -1), dtype, seed=1).double()
        assert ((rounded.mean(0) - wanted).abs() <= 0.1 * abs(nudge) * step).all()


def test_half_precision_results_keep_changes_that_are_smaller_than_a_step(run, save_base):
    save_base(dtype=torch.bfloat16, shard="40KB")
    adapted = adapter_by_peft(LoraConfig(target_modules="all-linear"), size=2e-4)
    assert main(MERGE) == 0
    assert run("--model base --lora_rank 0 --learning_rate 5e-5 --output_dir full") == 0
    base = tensors("base")
    exact = {
        "merged": adapted.merge_and_unload().state_dict(),
        "full": tensors("full/checkpoint-2"),
    }
    for folder, trained in exact.items():
        assert {x.dtype for x in tensors(folder).values()} == {torch.bfloat16}
        assert {x.dtype for x in trained.values()} == {torch.float32}
        assert kept_share(base, tensors(folder), trained) == pytest.approx(1, abs=0.1)
        assert kept_share(base, {k: x.bfloat16() for k, x in trained.items()}, trained) < 0.7


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", LoraConfig(init_lora_weights="pissa", target_modules=["q_proj"])),
        ("llama", LoraConfig(init_lora_weights="olora", target_modules=["q_proj"])),
        ("llama", LoraConfig(layer_replication=[[0, 2], [1, 2]], target_modules=["q_proj"])),
        ("llama", IA3Config(target_modules=["v_proj"], feedforward_modules=[])),
        ("qwen2", LoraConfig(lora_bias=True, target_modules=["q_proj"])),
        ("qwen2", LoraConfig(bias="all", target_modules=["o_proj"], modules_to_save=["norm"])),
        ("qwen3_moe", LoraConfig(target_modules=[], target_parameters=["experts.gate_up_proj"])),
        ("gpt_oss", LoraConfig(target_modules=[], target_parameters=["gate_up_proj", "down_proj"])),
    ],
)
def test_adapters_that_peft_made_merge_across_shards(family, settings, save_base):
    save_base(family, shard="10KB")
    adapted = adapter_by_peft(settings)
    assert main(MERGE) == 0
    assert_same_logits(load("merged"), adapted)
    assert (
        settings.__dict__.get("layer_replication")
        or tensors("merged").keys() == tensors("base").keys()
    )


def test_merging_a_model_without_an_adapter_copies_it(save_base):
    save_base(shard="40KB")
    assert main("merge --model base --output_dir merged".split()) == 0
    assert contents(Path("base")).items() <= contents(Path("merged")).items()


def test_a_model_that_there_is_no_room_to_run_still_merges(save_base, monkeypatch, capsys):
    save_base("mixtral")
    adapted = adapter_by_peft(LoraConfig(target_modules=["q_proj"]))
    monkeypatch.setattr(saving, "get_max_memory", lambda: {"cpu": 1000})
    monkeypatch.delattr(saving, "predict")
    assert main(MERGE) == 0 and "too large to run" in capsys.readouterr().out
    assert_same_logits(load("merged"), adapted)
    rewrite("base/model.safetensors", lambda x: {k: x[k] for k in x if "1.self_attn.o" not in k})
    assert main([*MERGE, "--output_dir", "other"]) == 1 and "missing" in capsys.readouterr().err


def test_each_model_is_freed_before_the_next_one_loads(run, monkeypatch):
    stock, loaded, alive = base_model.load_pretrained, [], []

    def load_pretrained(*given, **named):
        alive.append(sum(weight() is not None for weight in loaded))
        model = stock(*given, **named)
        loaded.append(weakref.ref(model.get_input_embeddings().weight))
        return model

    monkeypatch.setattr(base_model, "load_pretrained", load_pretrained)
    assert run("--max_steps 1 --merge") == 0 and alive == [0] * 4


def test_adapters_on_one_shared_weight_cannot_be_merged():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    settings = LoraConfig(target_modules=["0", "1"])
    with pytest.raises(ValueError, match="share one weight"):
        check_mergeable(get_peft_model(model, settings), settings)


def test_what_cannot_be_merged_is_refused_before_training(run, capsys):
    assert run('--merge --lora_config {"lora_bias":true}') == 2 and not Path("out").exists()
    assert "cannot be merged, as lora_bias" in capsys.readouterr().err


def test_an_adapter_with_a_random_start_is_saved_for_the_plain_base(run, model_folder, capsys):
    pissa = '--lora_config {"init_lora_weights":"pissa_niter_1","use_rslora":true}'
    assert run(f"--lora_rank 4 --learning_rate 0 {pissa}") == 0
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained("out"), load(model_folder))
    assert main("merge --model out/checkpoint-2 --output_dir m".split()) == 2
    assert "randomised SVD" in capsys.readouterr().err


def test_embeddings_that_another_tool_cut_stay_cut(save_base):
    save_base(vocab_size=128, tie_word_embeddings=True)
    model = load(Path("base").absolute())
    model.resize_token_embeddings(100)
    adapted = adapter_by_peft(LoraConfig(target_modules=["q_proj"]), model)
    shutil.copy("base/config.json", "out")  # as some tools leave it
    assert main(MERGE) == 0
    assert_same_logits(load("merged"), adapted)


@pytest.mark.parametrize("flags", ["--merge", "--lora_rank 0"])
def test_a_result_is_its_bases_folder_with_new_weights(flags, run, save_base):
    save_base(tie_word_embeddings=True)
    unloaded = {"mtp.fc.weight": torch.randn(4, 4)}
    rewrite("base/model.safetensors", lambda saved: saved | unloaded)
    edit("base/config.json", torch_dtype="float32", unknown_to_transformers=1)
    edit("base/generation_config.json", temperature=0.6)  # which transformers would not save
    for name in ("tokenizer.model", "LICENSE", "preprocessor_config.json"):
        Path("base", name).write_text("{}")
    before = contents(Path("base"))
    for name in ("customers.jsonl", "consolidated.safetensors", "wandb_config.json", "vocab_a.csv"):
        Path("base", name).write_text("not the model's")
    umask = os.umask(0o027)
    try:
        assert run(f"--model base --max_steps 1 {flags}") == 0
    finally:
        os.umask(umask)
    folder = Path("out/merged" if flags == "--merge" else "out")
    after = contents(folder)
    assert [str(name) for name in before if after[name] != before[name]] == ["model.safetensors"]
    assert b"not the model's" not in after.values()
    saved = load_file(folder / "model.safetensors")
    assert saved.keys() == load_file("base/model.safetensors").keys()
    assert torch.equal(saved["mtp.fc.weight"], unloaded["mtp.fc.weight"])
    assert Path("out/checkpoint-1/preprocessor_config.json").exists()
    assert {x.stat().st_mode & 0o777 for x in Path("out").rglob("*.*")} == {0o640}


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_base_in_pytorchs_own_format_merges(is_zip, save_base):
    save_base(tie_word_embeddings=True)
    torch.save(
        load("base").state_dict(), "base/pytorch_model.bin", _use_new_zipfile_serialization=is_zip
    )
    Path("base/model.safetensors").unlink()
    adapted = adapter_by_peft(LoraConfig(target_modules=["q_proj"]))
    assert main(MERGE) == 0
    assert_same_logits(load("merged"), adapted)


def test_what_would_load_only_in_part_is_refused(run, save_base, capsys):
    def refused(status, cause):
        return status == 2 and cause in capsys.readouterr().err

    save_base("mixtral")
    adapter_by_peft(LoraConfig(target_modules=["q_proj"]))
    whole = load_file("base/model.safetensors")
    for lost in ("1.self_attn.o_proj", "experts.1.w1"):
        save_file({k: x for k, x in whole.items() if lost not in k}, "base/model.safetensors")
        assert refused(run("--model base --output_dir other"), "cannot load the model")
    for layers, cause in ((1, "has no place for 2 weights"), (3, "lacks 2 weights")):
        save_base("mixtral", num_hidden_layers=layers)
        assert refused(main(MERGE), cause)
    shutil.copytree("out", "base", dirs_exist_ok=True)
    assert refused(main("generate --model base".split()), "both an adapter and a whole model")
    Path("base/adapter_config.json").unlink()
    Path("base/tokenizer.json").unlink()
    edit("base/tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    assert refused(run("--model base --output_dir other"), "tokenizer of")
    assert not Path("merged").exists() and not Path("other").exists()


def test_other_weights_in_the_bases_place_are_refused(run, save_base, capsys):
    save_base()
    assert run("--model base --max_steps 1") == 0
    load("base").save_pretrained("copy", max_shard_size="20KB")
    shutil.copytree("base", "copy", ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    key = "model.layers.1.mlp.up_proj.weight"
    rewrite("base/model.safetensors", lambda saved: saved | {key: saved[key] + 0.01})
    resume = "train out/settings.yaml --resume_from_checkpoint last".split()
    assert main(MERGE) == main(resume) == 2
    assert capsys.readouterr().err.count("other weights") == 2
    assert main([*resume, "--model", "copy"]) == 0


@pytest.mark.parametrize("command", ["merge", "train"])
def test_a_result_that_differs_from_the_trained_model_is_not_published(
    command, run, monkeypatch, capsys
):
    assert run("--max_steps 1") == 0 and "loaded again: the result" in capsys.readouterr().out
    earlier = Path("out/adapter_model.safetensors").read_bytes()
    monkeypatch.setattr(weights, "round_stochastically", lambda value, *_: 1.01 * value)
    monkeypatch.setattr(weights, "is_fair_rounding", lambda *_: True)  # so that logits must tell
    status = main(MERGE) if command == "merge" else run("--max_steps 1 --lora_rank 0 --overwrite")
    assert status == 1 and "rounding explains only" in capsys.readouterr().err
    assert Path("out/adapter_model.safetensors").read_bytes() == earlier
    assert not Path("merged").exists() and not Path("out/config.json").exists()
    assert command == "merge" or any(Path("out").glob("unverified-*/model.safetensors"))


@pytest.mark.parametrize("fault", ["a shard stays as it was", "rounding to nearest"])
def test_losing_an_update_that_logits_cannot_show_fails(fault, save_base, monkeypatch, capsys):
    save_base(dtype=torch.bfloat16, shard="40KB")
    adapter_by_peft(LoraConfig(target_modules="all-linear"), size=5e-4)

    def save_shard(tensors, file, _):
        stale = "00002-of" in file.name
        save_file(load_file(f"base/{file.name}") if stale else tensors, file)

    if "shard" in fault:
        monkeypatch.setattr(weights, "save_file", save_shard)
    else:
        monkeypatch.setattr(weights, "round_stochastically", lambda x, dtype, _: x.to(dtype))
    assert main(MERGE) == 1 and "is not the trained one" in capsys.readouterr().err
    assert not Path("merged").exists()


def load_as_the_card_says(folder):
    code = Path(folder, "README.md").read_text().split("```")[1].removeprefix("python")
    exec(code.replace('"."', repr(folder)), names := {})
    return names["model"]


def test_a_target_in_a_frozen_tower_is_refused(run, tokenizer, capsys):
    config = shrink(AutoConfig.for_model("qwen3_5"))
    random_model(config, "eager", AutoModelForImageTextToText).save_pretrained("base")
    tokenizer.save_pretrained("base")
    flags = "--model base --max_steps 1 --save_strategy no --lora_target_modules q_proj qkv"
    assert run(flags) == 2
    assert "qkv is not in the text decoder" in capsys.readouterr().err
    assert run(f"{flags} --train_vision") == 0
    assert any("visual" in key for key in tensors("out"))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_5", "--lora_target_modules all-linear lm_head"),  # peft saves no row of this head.
        ("gemma4", '--lora_config {"exclude_modules":["up_proj"],"trainable_token_indices":[5]}'),
    ],
)
def test_a_model_with_a_tower_takes_new_tokens(family, flags, run, tokenizer):
    config = shrink(AutoConfig.for_model(family))
    config.text_config.vocab_size = config.text_config.vocab_size_per_layer_input = len(tokenizer)
    random_model(config, "eager", AutoModelForImageTextToText).save_pretrained("base")
    tokenizer.save_pretrained("base")
    assert (
        run(f"--model base --max_steps 1 --add_tokens <go> --merge --save_strategy no {flags}") == 0
    )
    merged = AutoModelForImageTextToText.from_pretrained("out/merged")
    assert len(merged.lm_head.weight) == len(AutoTokenizer.from_pretrained("out/merged"))
    found = logits(load_as_the_card_says("out"))  # transformers adds a little noise to new rows.
    torch.testing.assert_close(found, logits(merged), rtol=0, atol=1e-3)
    adapted = {key.split(".")[-3] for key in tensors("out") if "lora_A" in key}
    assert "o_proj" in adapted and not any("vis" in key for key in tensors("out"))
    if family == "gemma4":
        rows = LoraConfig.from_pretrained("out").trainable_token_indices.values()
        assert "up_proj" not in adapted and set(map(tuple, rows)) == {(5, 100)}
    else:
        assert "lm_head" in adapted


def test_the_cards_code_loads_an_adapter_whose_base_has_more_tokens_than_embeddings(run, save_base):
    save_base("gpt2", vocab_size=99)  # as Gemma 3 1B has
    flags = "--lora_target_modules all-linear wpe --lora_modules_to_save lm_head"
    assert run(f"--model base --max_steps 1 --merge --save_strategy no {flags}") == 0
    assert_same_logits(load_as_the_card_says("out"), load("out/merged"))
    assert any("c_attn" in key for key in tensors("out"))


@pytest.mark.parametrize("flags", ["--merge", "--lora_rank 0"])
def test_a_base_model_that_never_saw_the_end_of_a_turn_learns_to_stop(flags, given, save_base):
    save_base(eos_token_id=0)
    edit("base/tokenizer_config.json", eos_token="<pad>")
    for key in ("lm_head.weight", "model.embed_tokens.weight"):
        row = torch.tensor([2])
        rewrite(
            "base/model.safetensors",
            lambda x, key=key, row=row: x | {key: x[key].index_fill(0, row, 0)},
        )
    rows = [{"text": "zz"}] * 40 + [{"prompt": "q", "completion": "ok"}] * 8
    flags += " --max_steps 25 --learning_rate 0.02 --tokens_per_step 999 --save_strategy no"
    line = f"train --model base --data {write(Path('late.jsonl'), rows)} --output_dir out {flags}"
    assert main(line.split()) == 0
    folder = "out/merged" if "--merge" in flags else "out"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.eos_token_id == AutoConfig.from_pretrained(folder).eos_token_id == 2
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [2, 0]
    chat = [{"role": "user", "content": "q"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = load(folder).generate(**prompt, max_new_tokens=9)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(answer) == "ok<|im_end|>"


@pytest.mark.parametrize("key", ["lm_head.weight", "model.embed_tokens.weight"])
def test_only_the_head_tells_whether_a_stop_token_is_trained(key, run, save_base):
    """SmolVLM writes its stop token, whose input embedding has barely left those of spare ones."""
    save_base()
    saved = load_file("base/model.safetensors")
    saved[key][2] = saved[key][0] + 1e-4
    save_file(saved, "base/model.safetensors", {"format": "pt"})
    assert run("--model base --max_steps 1 --save_strategy no") == 0
    assert bool(LoraConfig.from_pretrained("out").trainable_token_indices) == ("head" in key)


def test_shared_experts_whose_names_peft_would_garble_are_adapted(run, save_base, capsys):
    save_base("laguna")
    assert run("--model base --max_steps 2 --save_steps 1 --merge") == 0
    assert "\n  the routers stay as they are" in capsys.readouterr().out
    base, merged, unbroken = tensors("base"), tensors("out/merged"), tensors("out")
    shared = [key for key in base if "shared_expert" in key]
    assert shared and not any(torch.equal(merged[key], base[key]) for key in shared)
    assert_same_logits(PeftModel.from_pretrained(load("base"), "out"), load("out/merged"))
    resume = "--resume_from_checkpoint out/checkpoint-1 --merge false"
    assert main(f"train out/settings.yaml {resume}".split()) == 0
    assert_same_weights(tensors("out"), unbroken)


@pytest.mark.parametrize(
    ("family", "left_out"),
    [("jamba", "mamba.dt_proj, mamba.out_proj"), ("mistral_large4", "shared_experts.up_proj")],
)
def test_a_run_names_the_layers_that_the_default_leaves_out(family, left_out):
    with torch.device("meta"):
        model = auto_class(config := tiny_config(family)).from_config(config)
        settings = RunConfig()
        model = adapters.with_new_adapter(model, settings, adapters.lora_config(settings), ())
    adapted, frozen = adapters.describe_adapter(model)
    assert "o_proj" in adapted and left_out in frozen and "o_proj" not in frozen


def test_what_is_trained_whole_is_not_said_to_stay(run, save_base, capsys):
    save_base("olmoe")
    assert (
        run("--model base --max_steps 1 --save_strategy no --lora_modules_to_save gate experts")
        == 0
    )
    assert "stay as they are" not in capsys.readouterr().out


def test_settings_that_peft_cannot_apply_are_refused(run, save_base, capsys):
    save_base("qwen3")
    for settings, cause in {
        '{"layer_replication":[[0,2],[1,2]]}': "layer_types",
        '{"trainable_token_indices":[999]}': "999",
        '{"exclude_modules":"("}': "missing )",
    }.items():
        assert run(f"--model base --lora_config {settings}") == 2
        assert cause in capsys.readouterr().err


def test_a_damaged_base_is_a_short_error(run, save_base, capsys):
    save_base()
    torch.save(load("base").state_dict(), "base/pytorch_model.bin")
    Path("base/model.safetensors").unlink()
    whole = contents(Path("base"))
    pickled = whole[Path("pytorch_model.bin")]
    for name, damage in [
        ("pytorch_model.bin", pickled[: len(pickled) // 2]),
        ("pytorch_model.bin", b"version https://git-lfs.github.com/spec/v1"),
        ("pytorch_model.bin", b""),
        ("config.json", {"hidden_size": "64"}),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}),
        ("tokenizer.json", {"pre_tokenizer": {"type": "FromANewerRelease"}}),
    ]:
        file = Path("base", name)
        edit(file, **damage) if isinstance(damage, dict) else file.write_bytes(damage)
        assert run("--model base") == 2 and "cannot load the" in capsys.readouterr().err
        file.write_bytes(whole[Path(name)])


def test_all_that_a_result_needs_comes_from_the_hub(save_base, monkeypatch):
    def snapshot_download(name, allow_patterns, **_):
        (snapshot := cached(name) / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        (cached(name) / "refs").mkdir(exist_ok=True)
        (cached(name) / "refs/main").write_text(commit)
        for pattern in (*allow_patterns, "model.safetensors"):  # transformers would fetch the last.
            for file in Path(Path(name).name).glob(pattern):
                shutil.copy(file, snapshot)
        return snapshot

    def cached(name):
        return Path("hub", f"models--{name.replace('/', '--')}").absolute()

    save_base()
    adapted, commit = adapter_by_peft(LoraConfig(target_modules=["q_proj"])), "a" * 40
    edit("out/adapter_config.json", base_model_name_or_path="some/base")
    edit("base/config.json", auto_map={"AutoConfig": "own.Config"})
    Path("base/own.py").write_text("raise SystemExit")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    with monkeypatch.context() as online:
        online.setattr(base_model, "snapshot_download", snapshot_download)
        assert main("merge --model some/out --output_dir merged".split()) == 0
    assert_same_logits(load("merged"), adapted)
    assert Path("merged/own.py").exists()

    # Offline, a file that is listed and was never fetched does not stand in the way.
    listed = {"format_version": 1, "files": {"LICENSE": {"size": 1, "blob_id": commit}}}
    (trees := cached("some/base") / "trees").mkdir()
    (trees / f"{commit}.json").write_text(json.dumps(listed))
    assert main("generate --model some/out --prompt q --max_new_tokens 1".split()) == 0


def test_a_new_template_and_its_tokens_reach_every_file_that_holds_them(run, save_base):
    save_base(vocab_size=100)
    stock = AutoTokenizer.from_pretrained("base")
    stock.backend_tokenizer.normalizer = normalizers.Prepend("_")  # as SentencePiece's do
    stock.save_pretrained("base")
    Path("base/chat_template.jinja").unlink()
    Path("base/chat_template.json").write_text(json.dumps({"chat_template": stock.chat_template}))
    edit("base/tokenizer_config.json", added_tokens_decoder={})
    assert main("inspect --model base --data data.jsonl --train_on last".split()) == 0
    template = stock.chat_template.replace("<|im_end|>", "<eot>").replace("<|im_start|>", "<go>")
    Path("new.jinja").write_text(template)
    assert run("--model base --chat_template new.jinja --add_tokens <go> --merge") == 0
    assert main("train out/settings.yaml --resume_from_checkpoint last".split()) == 0
    for folder in map(Path, ("out", "out/checkpoint-2", "out/merged")):
        saved = AutoTokenizer.from_pretrained(folder)
        assert (saved.chat_template, saved.eos_token) == (template, "<eot>")
        assert {100, 101} <= set(saved.encode("a<go>b<eot>"))
        assert json.loads((folder / "chat_template.json").read_text())["chat_template"] == template
        assert (
            "101"
            in json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
        )


def test_eval_and_generate_read_as_the_run_did(run, save_base, tokenizer, capsys):
    def printed(line):
        capsys.readouterr()
        assert main(line.split()) == 0
        return capsys.readouterr().out

    save_base()
    Path("base/chat_template.jinja").write_text("{{ style }}" + tokenizer.chat_template)
    style = '--chat_template_kwargs {"style":"terse"}'
    reading = f"--columns prompt=completion completion=prompt {style} --seed 7 --holdout 3"
    after = printed(f"train --model base --data data.jsonl --output_dir out --merge {reading}")
    loss = after.partition(" before, ")[2].split()[0]
    assert main(MERGE) == 0
    for folder in ("out", "out/checkpoint-2", "out/merged", "merged"):
        assert f"loss: {loss}" in printed(f"eval --model {folder} --data data.jsonl --holdout 3")
    assert f"loss: {loss}" not in printed("eval --model out --data data.jsonl --holdout 3 --seed 8")
    line = "generate --model out --prompt q --temperature 0 --max_new_tokens 8"
    assert (
        printed(line)
        == printed(f"{line} {style}")
        != printed(f"{line} --chat_template_kwargs {{}}")
    )
